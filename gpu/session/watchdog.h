/* The timeout of a host thread that waits for a channel's commands. */
#ifndef GPU_SESSION_WATCHDOG_H
#define GPU_SESSION_WATCHDOG_H

#include <errno.h>

#include "gpu/error.h"
#include "gpu/session/channel.h"

/* Zeroed, it starts at its first check. */
struct watchdog {
	uint64_t progress_ns;
};

/* Returns an error once there is no point in waiting longer. */
static inline int watchdog_check(struct watchdog *dog, const struct channel *channel,
				 bool progressed, uint32_t timeout_ms)
{
	uint64_t time_ns = now_ns();

	if (progressed || !dog->progress_ns)
		dog->progress_ns = time_ns;
	if (channel_was_reset(channel))
		return fail(-ECONNRESET, "the SSD was reset");
	if (!channel->session->ops->is_alive(channel->session))
		return fail(-ENOTCONN, "the volume's daemon has gone");
	if (channel->failed)
		return fail(-ECONNRESET, "another call gave up on the queue");
	if (time_ns - dog->progress_ns > timeout_ms * NS_PER_MS)
		return fail(-ETIMEDOUT, "the controller answered nothing for %u ms", timeout_ms);
	return 0;
}

#endif
