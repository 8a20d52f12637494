/* Preloaded, it changes what the library hears from the attach ioctl: GNV_TEST_ATTACH_VERSION in
 * place of the daemon's version, or the error GNV_TEST_ATTACH_ERRNO. A daemon of another
 * version also has other counters, and so does not know the ioctl that lists them.
 *
 * The process sends itself GNV_TEST_DOOR_SIGNAL when it is first given a door. */
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver/proto/attach_ioctl.h"
#include "driver/proto/stats_ioctl.h"

static void signal_at_door(const struct connect_call *call)
{
	const char *number = getenv("GNV_TEST_DOOR_SIGNAL");
	static int ndoors;

	if (number && *call->door && !ndoors++)
		raise((int)strtol(number, NULL, 10));
}

__attribute__((visibility("default"))) int ioctl(int fd, unsigned long request, ...)
{
	const char *version = getenv("GNV_TEST_ATTACH_VERSION");
	const char *error = getenv("GNV_TEST_ATTACH_ERRNO");
	struct attach_reply *reply;
	va_list args;
	int result;

	va_start(args, request);
	reply = va_arg(args, void *);
	va_end(args);
	if (request == ATTACH_IOCTL && error) {
		errno = (int)strtol(error, NULL, 10);
		return -1;
	}
	if (request == STATS_PAGE_IOCTL && version) {
		errno = ENOTTY;
		return -1;
	}
	result = (int)syscall(SYS_ioctl, fd, request, reply);
	if (request == ATTACH_IOCTL && version && !result)
		reply->version = (uint32_t)strtoul(version, NULL, 10);
	if (request == CONNECT_IOCTL && !result)
		signal_at_door((const void *)reply);
	return result;
}
