/* Who this process is, as an owner record says it, and what can be known of another's. */
#ifndef FS_CORE_VOLUME_HOST_H
#define FS_CORE_VOLUME_HOST_H

#include "fs/core/format.h"

/* Fills in all that names this process and `dev`, and the presence that it would have there. */
void host_describe(const struct block_dev *dev, struct disk_owner *out);
enum owner_presence host_presence(const struct block_dev *dev);

/* The number of a kernel block device that is open for writing, and so held by O_EXCL; or 0. */
uint64_t host_claimed_device(const struct block_dev *dev);

/* Whether an image may be open for someone else too: a loop device, a guest, or a file server. */
bool host_image_has_others(const struct block_dev *dev);

/* Whether the process is known to have ended, with no look at the device. */
bool host_saw_it_end(const struct disk_owner *self, const struct disk_owner *other);

/* In the order of how much is left to do. */
enum verdict {
	VERDICT_GONE,
	VERDICT_A_COPY,  /* it had another file, unless that only seems so from here */
	VERDICT_WATCH,   /* if it lives, its record will change */
	VERDICT_UNKNOWN, /* it locked a file that we reach by some other way */
};

/* For a caller that has locked the device which `self` describes. */
enum verdict host_judge(const struct disk_owner *self, const struct disk_owner *other);

#endif
