/* The FUSE handlers. Their user data is a struct server.
 *
 * The kernel checks permissions, keeps the locks, and clears setuid but for what set_ids.h
 * does. A reply fails only once the connection is gone, and then server_close() takes back what it
 * would have handed out. */
#ifndef FS_FUSE_OPS_H
#define FS_FUSE_OPS_H

#include "fs/fuse/server.h"

/* Names and attributes change only through the kernel, or are invalidated when they do not. */
#define OPS_CACHE_SECONDS 86400.0

/* Each fills in its part of the table. */
void ops_add_connection(struct fuse_lowlevel_ops *ops);
void ops_add_names(struct fuse_lowlevel_ops *ops);
void ops_add_attributes(struct fuse_lowlevel_ops *ops);
void ops_add_files(struct fuse_lowlevel_ops *ops);
void ops_add_fallocate(struct fuse_lowlevel_ops *ops);
void ops_add_ioctl(struct fuse_lowlevel_ops *ops);

/* Returns 0 if the caller is root, or whoever mounted. */
int ops_check_owner(fuse_req_t req);

/* Answer COMMIT_IOCTL, WRITABLE_IOCTL and FITRIM. */
void ops_reply_commit(fuse_req_t req, const void *in);
void ops_reply_writable(fuse_req_t req);
void ops_reply_trim(fuse_req_t req, const void *in);

/* Answer those of admin_ioctl.h. */
void ops_reply_device(fuse_req_t req, unsigned command, const void *in);
void ops_reply_change(fuse_req_t req, unsigned command, const void *in);

/* Gives the kernel a handle on a regular file. Returns -ENOMEM or 0. */
int ops_open_file(fuse_req_t req, uint64_t ino, struct fuse_file_info *fi);

static inline struct handle *handle_of(const struct fuse_file_info *fi)
{
	return (struct handle *)(uintptr_t)fi->fh;
}

#endif
