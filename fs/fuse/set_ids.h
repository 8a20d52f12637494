/* The part of clearing setuid and setgid that the kernel leaves to the daemon.
 *
 * Linux clears a setgid bit that has no group-execute bit beside it only for a caller outside the
 * file's group. FUSE never does that, and libfuse passes on no hint, so the daemon looks the caller
 * up. Only files with one of the two bits cost a look. */
#ifndef FS_FUSE_SET_IDS_H
#define FS_FUSE_SET_IDS_H

#include "fs/fuse/server.h"

/* For a SETATTR with these FUSE `fields`. Returns FS_DROP_SETGID, 0 or -errno. */
int set_ids_for_setattr(fuse_req_t req, uint64_t ino, const struct stat *to, int fields);

/* For setting an access ACL. Returns FS_XATTR_DROP_SETGID, 0 or -errno. */
int set_ids_for_acl(fuse_req_t req, uint64_t ino);

/* Clears the bits and the file's capabilities, for a write before which the kernel has not. */
int set_ids_before_write(fuse_req_t req, uint64_t ino);

#endif
