/* Read leases: snapshots of a file's extents, for those who read its blocks themselves. */
#ifndef FS_CORE_DATA_LEASE_H
#define FS_CORE_DATA_LEASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct block_dev;
struct block_queue;
struct fs;
struct fs_key;

/* A run of written blocks. What no extent covers reads as zeros. */
struct lease_extent {
	uint64_t file_block;
	uint64_t block; /* in the volume's address space */
	uint64_t nblocks;
};

/* Immutable. Until lease_put(), the inode lives, and neither these blocks nor their checksums are
 * written or reused. In the file's last block, the bytes past `size_bytes` are zeros. */
struct lease {
	uint64_t ino;
	uint64_t size_bytes; /* of the whole file */
	uint64_t nextents;
	const struct lease_extent *extents; /* sorted; cut to the blocks that it covers */
	uint64_t first_block, end_block; /* those; the end is UINT64_MAX if they reach the file's */
};

/* Called at most once, when a block that the lease covers changes, or the size if it reaches the
 * end, and before that change is acknowledged; perhaps before the lease has been returned, and
 * never after lease_put() has. It runs under the file system's locks: it must not block or call
 * back in. */
typedef void lease_stale_fn(void *ctx);

struct lease_wish {
	uint64_t off_bytes;
	uint64_t len_bytes; /* may pass the end of the file, or UINT64_MAX. With 0, it is a watch */
	uint64_t from_bytes, to_bytes; /* it grows as far as these, if that costs few extents */
	lease_stale_fn *stale;         /* may be NULL. A watch hears of every change */
	void *ctx;
	struct lease *lease; /* out; NULL if the last one before it covers this wish too */
};

/* Snapshots ranges of a regular file at one moment, with every write acknowledged so far. It takes
 * all or none: -EMFILE if those before the last have over `most_extents`. All these calls are
 * thread-safe. */
int lease_take_many(struct fs *fs, uint64_t ino, struct lease_wish *wishes, size_t count,
		    uint64_t most_extents);

/* The same for one range, which does not grow. */
int lease_take(struct fs *fs, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
	       lease_stale_fn *stale, void *ctx, struct lease **out);

/* Gives a watch on the regular file of that name, if it is plain that the user may open it for
 * reading: the owner's bits allow that and it is the owner, or everyone's do and there is no ACL.
 * The same goes for searching the directory. If not, -EACCES. *referenced says whether the file has
 * references, and so may be in a kernel's cache of names. */
int lease_find(struct fs *fs, uint64_t dir, const char *name, uint32_t uid, struct lease **out,
	       bool *referenced);

void lease_put(struct fs *fs, struct lease *lease);

/* Gives the plain crc32c() of each block of `run`, which lies within one of the lease's extents. */
int lease_checksums(struct fs *fs, const struct lease *lease, const struct lease_extent *run,
		    uint32_t *crcs);

/* Has the checksums of these volume blocks read on `queue` if they are not cached, so that they can
 * arrive with the data. While they are coming, the calls here would read them a second time. */
void lease_prefetch(struct fs *fs, struct block_queue *queue, uint64_t block, uint64_t nblocks);
bool lease_checksums_are_coming(struct fs *fs, const struct block_queue *queue, uint64_t block,
				uint64_t nblocks);

/* Checks the blocks of `run`, as read into `buf`. A mismatch is -EIO, and a line in the log that
 * names the file. While the checksums are cached it waits for no I/O, a commit's included. */
int lease_verify(struct fs *fs, const struct lease *lease, const struct lease_extent *run,
		 const void *buf);

/* Call it before writing to leased blocks. -EIO if another host has taken the volume. */
int lease_may_write(struct fs *fs);

/* NULL, unless the blocks on the devices are encrypted. Checksums are of those; see key.h. */
const struct fs_key *lease_key(const struct fs *fs);

/* Where file data lives. With s = (block - first_block) / stripe_blocks, a block is on member
 * s % nmembers, at block member_first_block + s / nmembers * stripe_blocks +
 * (block - first_block) % stripe_blocks. Constant while the volume is open. */
struct lease_layout {
	uint64_t first_block;
	uint64_t member_first_block;
	uint32_t stripe_blocks; /* a power of two */
	uint32_t nmembers;
	struct block_dev *const *members;
};

const struct lease_layout *lease_layout(const struct fs *fs);

/* Finds `block` by that rule. Returns how many blocks from there on are adjacent on the member. */
uint64_t lease_locate(const struct lease_layout *layout, uint64_t block, struct block_dev **dev,
		      uint64_t *off_bytes);

#endif
