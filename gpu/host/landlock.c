/* Linux has no call that tells. But it limits a thread's layers of rules, so a new thread counts
 * how many more it can take. Those end with that thread. */
#include "gpu/host/landlock.h"

#include <errno.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpu/annex.h"

#define MAX_LAYERS 16
#define MAX_LAYERS_BEFORE_5_19 64

/* Returns 1 if the thread had a layer, 0 if not, or -errno. */
static int count_layers(void *unused)
{
	const struct landlock_ruleset_attr rules = { .handled_access_fs =
							     LANDLOCK_ACCESS_FS_EXECUTE };
	int fd = (int)syscall(SYS_landlock_create_ruleset, &rules, sizeof(rules), 0);
	int nadded = 0;

	(void)unused;
	if (fd < 0)
		return errno == ENOSYS || errno == EOPNOTSUPP ? 0 : -errno;
	while (nadded <= MAX_LAYERS_BEFORE_5_19 && !syscall(SYS_landlock_restrict_self, fd, 0))
		nadded++;
	close(fd);
	return nadded != MAX_LAYERS && nadded != MAX_LAYERS_BEFORE_5_19;
}

bool landlock_confines_thread(void)
{
	return prctl(PR_GET_NO_NEW_PRIVS, 0UL, 0UL, 0UL, 0UL) == 1 && prctl(PR_GET_SECCOMP) <= 0 &&
	       annex_call_on_new_thread(count_layers, NULL);
}
