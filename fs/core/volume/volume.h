/* A volume's devices: labels, the commit record, the address space, and I/O by block number. */
#ifndef FS_CORE_VOLUME_VOLUME_H
#define FS_CORE_VOLUME_VOLUME_H

#include <stdatomic.h>

#include "fs/core/data/lease.h"
#include "fs/core/format.h"
#include "fs/core/fs.h"
#include "fs/core/space/runs.h"
#include "fs/core/volume/key.h"

/* The memory that the caches share. Each charges what it holds, and the tree yields to the rest. */
struct budget {
	uint64_t limit_bytes;
	_Atomic uint64_t used_bytes;
	/* Frees what one cache holds beyond its share, before the tree yields. May be NULL. */
	void (*repay)(void *borrower);
	void *borrower;
	/* Room that the borrower asks the tree to make, once. */
	_Atomic uint64_t wanted_bytes;
};

/* Constant once open, but for `record` (guarded by fs->lock) and the atomics. */
struct volume {
	unsigned ndevs;
	struct block_dev *devs[FS_MAX_DEVICES]; /* the members in order, then the metadata device */
	atomic_bool unflushed[FS_MAX_DEVICES];
	struct disk_label label;    /* that of the device with the records */
	struct disk_record *record; /* the last durable one, in a buffer from record_alloc() */
	const struct fs_key *key;   /* NULL unless the volume is encrypted */

	struct lease_layout layout;
	uint64_t end_block;
	uint64_t ngroups;
	unsigned nareas;
	struct run areas[MAX_AREAS];

	struct budget budget;
	fs_log_fn *log;
	void *log_ctx;
};

/* ---- label.c ---- */

static inline bool label_is_encrypted(const struct disk_label *label)
{
	return label->incompat & INCOMPAT_ENCRYPTION;
}

/* Returns how many of the device's copies are the label that it chose, or -errno. */
int label_read(struct block_dev *dev, struct disk_label *out, struct diag *diag);

/* Whether both copies are sound, and one is older: a change of key was cut short. */
bool label_is_half_changed(struct block_dev *dev);

/* Seals `label`, and makes one copy durable before it touches the other. */
int label_write(struct block_dev *dev, struct disk_label *label);
void label_describe(const struct disk_label *label, struct fs_info *info);

/* Checks that `devs` are one whole volume that we can use, and fills in `devs` and `label`. */
int label_match(struct volume *vol, struct block_dev *const *devs, size_t ndevs, bool writable,
		struct diag *diag);

void seal_set(struct disk_seal *seal, const char *magic, size_t total_bytes);
bool seal_holds(const struct disk_seal *seal, size_t total_bytes);

/* ---- record.c ---- */

/* RECORD_BLOCKS of zeros, for free(). */
struct disk_record *record_alloc(void);
size_t record_bytes(const struct disk_record *record);

/* Decrypts the first `len_bytes` of what was read from the slot of `generation`. */
int record_decrypt(const struct volume *vol, uint64_t generation, struct disk_record *record,
		   size_t len_bytes);

/* Checks vol->key. Finds the newest valid record, puts it in vol->record, and sets the geometry
 * from it. */
int record_load(struct volume *vol, struct diag *diag);

/* Flushes what has been written, then writes both copies of `record` and flushes those. */
int record_store(struct volume *vol, struct disk_record *record);

/* Counts the copies of labels and of vol->record that are damaged. With `heal`, rewrites them. */
int header_check(struct volume *vol, bool heal);

/* ---- volume.c ---- */

/* Derives the address space from vol->label and `record`. -EUCLEAN if they make no sense. */
int volume_set_geometry(struct volume *vol, const struct disk_record *record);

/* The device that holds the commit records. */
struct block_dev *volume_primary(const struct volume *vol);

/* Where nodes may be, or file data. Without a metadata device the two are the same. */
struct run volume_zone(const struct volume *vol, bool meta);

/* Whether `run` is not empty, is inside that zone, and misses the tables. */
bool volume_holds(const struct volume *vol, struct run run, bool meta);

uint64_t volume_table(const struct volume *vol, uint64_t group);

/* The page of the checksum table that has a block's entry. */
uint64_t volume_csum_block(const struct volume *vol, uint64_t block);

__attribute__((format(printf, 2, 3))) void volume_log(const struct volume *vol, const char *format,
						      ...);

/* Encrypts or decrypts, in place, metadata that belongs at `run`. On a volume that is not encrypted
 * it does nothing. Checksums are of what is on disk. */
int volume_crypt(const struct volume *vol, enum cipher_direction direction, struct run run,
		 void *buf);

/* ---- io.c ---- */

/* Requests that are to run together. It points into itself, so it must not be copied. */
struct io_batch {
	struct volume *vol;
	struct block_req *reqs;
	size_t count;
	size_t capacity;
	int error; /* from io_add() */
	struct block_req first[4];
};

void io_init(struct io_batch *batch, struct volume *vol);
void io_add(struct io_batch *batch, enum block_op op, struct run run, const void *buf);
void io_free(struct io_batch *batch);

/* Runs the batch and frees it. A failure is logged, and is -EIO, -ENOSPC or -ENOMEM. */
int io_run(struct io_batch *batch);

/* Adds the requests of a batch that has no error to a queue. `done` runs for each. */
void io_start(struct io_batch *batch, struct block_queue *queue, void (*done)(struct block_req *),
	      void *ctx);

/* The result of io_run(), for a batch whose requests a queue has run. */
int io_result(struct io_batch *batch);

int volume_io(struct volume *vol, enum block_op op, struct run run, const void *buf);

/* Flushes the devices that have been written to since their last flush, or all of them. */
int volume_flush(struct volume *vol, bool all);

#endif
