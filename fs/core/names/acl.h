/* POSIX ACLs, in the encoding of Linux's extended attributes. The kernel enforces them.
 *
 * An access ACL is stored only if it has a mask; otherwise the mode says it all. Its entries for
 * the owner, the mask and others are the mode's nine bits, and are filled in from the mode on each
 * read. So a chmod changes only the inode, and the two can't disagree. */
#ifndef FS_CORE_NAMES_ACL_H
#define FS_CORE_NAMES_ACL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define ACL_ACCESS_NAME "system.posix_acl_access"
#define ACL_DEFAULT_NAME "system.posix_acl_default"

/* They fill 4 KiB, the most that FUSE carries on every page size. */
#define ACL_MAX_ENTRIES 511

enum acl_kind {
	ACL_KIND_NONE,
	ACL_KIND_ACCESS,
	ACL_KIND_DEFAULT,
};

struct acl {
	size_t len_bytes; /* of the encoding, which starts at `version`; 0 if there is no ACL */
	uint32_t version;
	struct acl_entry {
		uint16_t tag;
		uint16_t permissions;
		uint32_t id;
	} entries[ACL_MAX_ENTRIES];
};

/* The kind of ACL that the attribute of this name holds. */
enum acl_kind acl_kind_of(const char *name, size_t name_bytes);

/* Returns 0, -E2BIG, or -EINVAL if `value` is not a valid ACL. */
int acl_parse(const void *value, size_t len_bytes, struct acl *out);

/* Whether it says more than a mode can. */
bool acl_has_mask(const struct acl *acl);

/* Whether an inode of this mode may have it stored. */
bool acl_suits(const struct acl *acl, enum acl_kind kind, mode_t mode);

/* The nine permission bits that stand for it, and the reverse. */
mode_t acl_get_mode(const struct acl *acl);
void acl_set_mode(struct acl *acl, mode_t mode);

#endif
