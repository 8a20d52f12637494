/* Checks POSIX ACLs, and converts between them and modes. */
#include "fs/core/names/acl.h"

#include <errno.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <string.h>
#include <sys/stat.h>

#define NAMED_TAGS (ACL_USER | ACL_GROUP)
#define BASE_TAGS (ACL_USER_OBJ | ACL_GROUP_OBJ | ACL_OTHER)

_Static_assert(sizeof(struct acl_entry) == sizeof(struct posix_acl_xattr_entry), "the encoding");

static bool is_name(const char *name, size_t name_bytes, const char *wanted)
{
	return name_bytes == strlen(wanted) && memcmp(name, wanted, name_bytes) == 0;
}

enum acl_kind acl_kind_of(const char *name, size_t name_bytes)
{
	if (is_name(name, name_bytes, ACL_ACCESS_NAME))
		return ACL_KIND_ACCESS;
	return is_name(name, name_bytes, ACL_DEFAULT_NAME) ? ACL_KIND_DEFAULT : ACL_KIND_NONE;
}

static size_t count_entries(const struct acl *acl)
{
	return acl->len_bytes / sizeof(struct acl_entry);
}

/* Each tag is one bit, and they must rise. Only those that name someone may repeat. */
static bool entries_are_valid(const struct acl *acl)
{
	unsigned seen = 0, last = 0;

	for (size_t i = 0; i < count_entries(acl); i++) {
		const struct acl_entry *entry = &acl->entries[i];
		bool named = entry->tag & NAMED_TAGS;

		if (__builtin_popcount(entry->tag) != 1 || entry->tag > ACL_OTHER ||
		    entry->tag < last || (entry->tag == last && !named) ||
		    entry->permissions > S_IRWXO || (named && entry->id == UINT32_MAX))
			return false;
		last = entry->tag;
		seen |= last;
	}
	return (seen & BASE_TAGS) == BASE_TAGS && (seen & ACL_MASK || !(seen & NAMED_TAGS));
}

int acl_parse(const void *value, size_t len_bytes, struct acl *out)
{
	if (len_bytes > sizeof(out->version) + sizeof(out->entries))
		return -E2BIG;
	if (len_bytes % sizeof(struct acl_entry) != sizeof(out->version))
		return -EINVAL;
	out->len_bytes = len_bytes;
	memcpy((char *)out + offsetof(struct acl, version), value, len_bytes);
	return out->version == POSIX_ACL_XATTR_VERSION && entries_are_valid(out) ? 0 : -EINVAL;
}

bool acl_has_mask(const struct acl *acl)
{
	return count_entries(acl) > 3;
}

bool acl_suits(const struct acl *acl, enum acl_kind kind, mode_t mode)
{
	return kind == ACL_KIND_DEFAULT ? S_ISDIR(mode) : !S_ISLNK(mode) && acl_has_mask(acl);
}

/* The owner's entry is first, and others' is last. Before it is the mask, or else the group's. */
mode_t acl_get_mode(const struct acl *acl)
{
	const struct acl_entry *end = acl->entries + count_entries(acl);

	return (mode_t)(acl->entries[0].permissions << 6 | end[-2].permissions << 3 |
			end[-1].permissions);
}

void acl_set_mode(struct acl *acl, mode_t mode)
{
	struct acl_entry *end = acl->entries + count_entries(acl);

	acl->entries[0].permissions = mode >> 6 & S_IRWXO;
	end[-2].permissions = mode >> 3 & S_IRWXO;
	end[-1].permissions = mode & S_IRWXO;
}
