/* The command line of mount.gpunvme. */
#ifndef FS_FUSE_OPTIONS_H
#define FS_FUSE_OPTIONS_H

#include "fs/core/fs.h"

struct options {
	const char *devices[FS_MAX_DEVICES];
	size_t ndevices;
	size_t nsource_devices; /* not from device=; mount -a knows its own line by these */
	const char *mount_point;

	bool help;
	bool version;
	bool foreground;
	bool fake;   /* check everything, and mount nothing */
	bool sloppy; /* pass over unknown mount options */
	bool verbose;
	const char *namespace; /* to mount in; or NULL */

	bool remount;
	bool read_only;
	bool allow_other;
	bool no_direct;
	bool no_discard;
	bool suid;
	bool dev;
	bool no_exec;
	bool no_symfollow;
	bool sync;
	bool dirsync;
	bool debug;
	uint32_t commit_ms;
	uint64_t cache_bytes;
	bool commit_given, cache_given, discard_given, suid_given, dev_given; /* either way */
	const char *key_file;                                                 /* or NULL */
	gid_t direct_group;      /* (gid_t)-1 for none */
	const char *contexts[4]; /* SELinux's options, whole, for the kernel; each may be NULL */
};

extern const char options_help[];

/* `out` points into `argv`, which is cut up in place. */
int options_parse(int argc, char **argv, struct options *out, struct diag *diag);

#endif
