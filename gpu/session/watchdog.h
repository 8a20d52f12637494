/* The timeout of a host thread that waits for a channel's commands. */
#ifndef GPU_SESSION_WATCHDOG_H
#define GPU_SESSION_WATCHDOG_H

#include <errno.h>

#include "gpu/error.h"
#include "gpu/session/channel.h"

#define WATCHDOG_CHECK_NS (10 * NS_PER_MS) /* check at least this often */

/* Zeroed, it starts at its first check. */
struct watchdog {
	uint64_t checked_ns;
	uint64_t waited_ns; /* since the last progress */
	uint64_t nap_ns;    /* if the thread has chosen to sleep so long since the last check */
};

/* For a thread that another will wake, and that rises only to keep its own time. There may be
 * thousands of those. */
static inline uint64_t watchdog_nap_ns(uint32_t timeout_ms)
{
	return MIN(MAX(timeout_ms * NS_PER_MS / 16, WATCHDOG_CHECK_NS), 2 * NS_PER_S);
}

static inline bool watchdog_has_expired(struct watchdog *dog, bool progressed, uint32_t timeout_ms)
{
	uint64_t time_ns = now_ns(), timeout_ns = timeout_ms * NS_PER_MS;

	/* A long gap between checks means that the process was stopped, and on `local` the
	 * controller with it. So no gap counts for more than a small part of the timeout. */
	if (progressed || !dog->checked_ns)
		dog->waited_ns = 0;
	else
		dog->waited_ns += MIN(time_ns - dog->checked_ns,
				      MIN(4 * WATCHDOG_CHECK_NS + dog->nap_ns, timeout_ns / 8));
	dog->checked_ns = time_ns;
	return dog->waited_ns > timeout_ns;
}

/* Returns an error once there is no point in waiting longer. */
static inline int watchdog_check(struct watchdog *dog, const struct channel *channel,
				 bool progressed, uint32_t timeout_ms)
{
	bool expired = watchdog_has_expired(dog, progressed, timeout_ms);

	if (channel_was_reset(channel))
		return fail(-ECONNRESET, "the SSD was reset");
	if (!channel->session->ops->is_alive(channel->session))
		return fail(-ENOTCONN, "the volume's daemon has gone");
	if (channel->failed)
		return fail(-ECONNRESET, "another call gave up on the queue");
	if (expired)
		return fail(-ETIMEDOUT, "the controller answered nothing for %u ms", timeout_ms);
	return 0;
}

#endif
