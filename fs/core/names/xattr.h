/* How a new inode gets its directory's default ACL. */
#ifndef FS_CORE_NAMES_XATTR_H
#define FS_CORE_NAMES_XATTR_H

#include "fs/core/names/acl.h"
#include "fs/core/names/inode.h"

/* Leaves `out` empty if the directory has none. */
int xattr_load_default_acl(struct fs *fs, const struct inode *dir, struct acl *out);

/* Part of the step that makes `inode`, which has no attributes yet. The caller stores the inode. */
int xattr_inherit_acl(struct fs *fs, struct inode *inode, const struct acl *acl);

#endif
