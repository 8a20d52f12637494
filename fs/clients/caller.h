/* Who made a FUSE request. A user ID of 0 says little, since any container's root has it. */
#ifndef FS_CLIENTS_CALLER_H
#define FS_CLIENTS_CALLER_H

#include <linux/capability.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

struct caller {
	uid_t uid;             /* for files */
	uid_t euid;            /* what its sockets show; another after setfsuid() */
	pid_t pid;             /* of the process; 0 if the daemon cannot see it */
	uint64_t capabilities; /* effective in the daemon's user namespace */
};

/* Call it before answering the request, whose `tid` and `uid` these are. The kernel keeps that
 * thread waiting until then, even if it is killed, so its ID cannot pass to another and it cannot
 * gain privileges by exec. A caller that cannot be examined has no capabilities. Fails only when
 * the daemon is out of descriptors or memory. */
int caller_identify(pid_t tid, uid_t uid, struct caller *out);

static inline bool caller_has(const struct caller *caller, unsigned capability)
{
	return caller->capabilities >> capability & 1;
}

/* Whether it could read the volume's devices anyway: it has CAP_SYS_ADMIN, or it is the mount's
 * owner and that is not root. */
bool caller_owns_volume(const struct caller *caller);

/* What a caller is to one file. */
struct standing {
	bool known; /* if not, it has no capabilities and only the request's group */
	bool in_group;
	uint64_t over_all;   /* its capabilities in the daemon's user namespace */
	uint64_t over_owner; /* those, or its own namespace's if that maps the file's owner */
	uint64_t over_file;  /* likewise, if it maps the file's group too */
};

/* As caller_identify(). `gid` is the request's. */
int caller_standing(pid_t tid, gid_t gid, const struct stat *file, struct standing *out);

#endif
