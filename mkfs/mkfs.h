/* Making a volume from the names that a user gave. */
#ifndef MKFS_MKFS_H
#define MKFS_MKFS_H

#include "fs/core/fs.h"

struct mkfs_request {
	const char *const *members;
	size_t nmembers;
	const char *meta;      /* NULL for none */
	const char *label;     /* NULL for none */
	uint64_t size_bytes;   /* of each member, and of a new metadata image; 0 for their own */
	uint64_t stripe_bytes; /* 0 for the default */
	bool force;            /* overwrite a file system or a partition table */
	bool no_discard;

	/* For an encrypted volume. It is called at most once, after all that can refuse, and before
	 * anything is changed. The key stays its own. */
	int (*get_key)(void *ctx, const struct fs_key **key, struct diag *diag);
	void *ctx;
};

/* Short of a device error, a failure leaves no new file and changes no existing one. */
int mkfs_make(const struct mkfs_request *request, struct fs_info *info, struct diag *diag);

#endif
