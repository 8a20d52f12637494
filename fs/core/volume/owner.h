/* One writer at a time, among hosts that share only the devices. See docs/internals/format.md.
 *
 * Everyone starts as a reader, and a writer then claims the volume. Either holds it for a term,
 * which a look at the owner record renews. */
#ifndef FS_CORE_VOLUME_OWNER_H
#define FS_CORE_VOLUME_OWNER_H

#include "fs/core/volume/volume.h"

/* Zero is the default for each. */
struct owner_options {
	bool take_over; /* an owner of whom nothing can be known is taken for dead */
	uint32_t beat_ms;
	/* Runs once, on a thread of the owner's and with no lock, if another takes the volume. */
	void (*lost)(void *ctx);
	void *ctx;
};

/* Does label_match(), and gives -EBUSY if a writer lives; it may take seconds to be sure. Makes
 * vol->owner, for owner_free(). */
int owner_open(struct volume *vol, struct block_dev *const *devs, size_t ndevs, bool writable,
	       const struct owner_options *options, struct diag *diag);

/* Becomes the writer, unless it is already. -EBUSY if another has been since owner_open(). The
 * claim is durable after the next flush. */
int owner_claim(struct owner *owner, struct diag *diag);

/* Whether the last mount may have given out inode numbers that no commit knows of. What is set is
 * written by the next owner_claim() or owner_release(). */
bool owner_inodes_out(const struct owner *owner);
void owner_set_inodes_out(struct owner *owner, bool out);

/* Has a reader look for a new writer all the time, and not only in owner_check(). */
int owner_follow(struct owner *owner, struct diag *diag);

/* Fills in whom the device's own record names. */
void owner_identify(struct block_dev *dev, struct fs_device_info *out);

/* Gives a new volume a record that is released. */
int owner_create(struct volume *vol);

/* The rest take NULL too. */

/* Call it before I/O, and before serving from a cache. -EIO if the volume is no longer ours. It
 * reads the device only if the term has run out. Any thread may call it. */
int owner_check(struct owner *owner);

/* If it has claimed the volume, tells the next writer that it need not wait, and flushes. */
void owner_release(struct owner *owner);

/* Without a release, it leaves the devices as a crash would. */
void owner_free(struct owner *owner);

#endif
