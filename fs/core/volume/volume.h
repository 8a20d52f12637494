/* A volume's devices: labels, the commit record, the address space, and I/O by block number. */
#ifndef FS_CORE_VOLUME_VOLUME_H
#define FS_CORE_VOLUME_VOLUME_H

#include <stdatomic.h>

#include "fs/core/data/lease.h"
#include "fs/core/format.h"
#include "fs/core/fs.h"
#include "fs/core/space/runs.h"
#include "fs/core/volume/damage.h"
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

struct owner;

/* Constant once open, but for the atomics, and these that fs->lock guards: `record`, `tails`, the
 * label's name, and the geometry. Growth only adds to the geometry, so volume_holds() and
 * volume_table() need no lock. */
struct volume {
	unsigned ndevs;
	struct block_dev *devs[FS_MAX_DEVICES]; /* the members in order, then the metadata device */
	atomic_bool unflushed[FS_MAX_DEVICES];
	uint64_t tails[FS_MAX_DEVICES];   /* where each has a tail that is in use, or 0 */
	const struct block_dev *headless; /* one whose label was found only in its tail */
	struct owner *owner;              /* see owner.h; may be NULL, and is not freed with this */
	_Atomic uint64_t data_generation; /* the last in which an extent changed */
	struct disk_label label;          /* that of the device with the records */
	struct disk_record *record; /* the last durable one, in a buffer from record_alloc() */
	const struct fs_key *key;   /* NULL unless the volume is encrypted */

	struct lease_layout layout;
	uint64_t meta_blocks; /* those of the metadata device that may be used */
	uint64_t end_block;
	uint64_t ngroups;
	unsigned nareas;
	struct run areas[MAX_AREAS];

	struct budget budget;
	struct damage_tally damage;
	struct fs_traffic traffic; /* added to atomically */
	fs_log_fn *log;
	void *log_ctx;
};

/* ---- label.c ---- */

static inline bool label_is_encrypted(const struct disk_label *label)
{
	return label->incompat & INCOMPAT_ENCRYPTION;
}

/* Returns how many of the first two copies are the label that it chose, or -errno. With 0, the
 * label is the tail's. */
int label_read(struct block_dev *dev, struct disk_label *out, struct diag *diag);
int label_explain_headless(const struct block_dev *dev, struct diag *diag);

/* The label's tail_block, if the tail is whole and may be used, or else 0. */
uint64_t label_tail(const struct block_dev *dev, const struct disk_label *label);

enum label_state {
	LABEL_SOUND,
	LABEL_HALF_CHANGED, /* every copy is valid, and some are older: a change was cut short */
	LABEL_DAMAGED,
};

/* Compares the copies with what label_read() gave. */
enum label_state label_state(struct block_dev *dev, const struct disk_label *label);

/* Seals `label`, and makes each copy durable before it touches the next. */
int label_write(struct block_dev *dev, struct disk_label *label);

/* -EINVAL if `name` is too long for a label. */
int label_check_name(const char *name, struct diag *diag);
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

/* The device's block at which that copy of the record starts. */
uint64_t record_place(const struct volume *vol, uint64_t generation, unsigned copy);

/* Decrypts the first `len_bytes` of what was read from the slot of `generation`. */
int record_decrypt(const struct volume *vol, uint64_t generation, struct disk_record *record,
		   size_t len_bytes);

/* Checks vol->key. Finds the newest valid record, puts it in vol->record, and sets the geometry
 * from it. It looks neither at the stamps nor at the devices' sizes. */
int record_load(struct volume *vol, struct diag *diag);

/* Flushes what has been written, then writes every copy of `record` and flushes those. */
int record_store(struct volume *vol, struct disk_record *record);

/* Counts the copies of vol->record that are damaged. With `heal`, rewrites them. */
int record_check(struct volume *vol, bool heal);

/* ---- stamp.c ---- */

/* Whether a commit now would stamp the devices. */
bool stamp_is_due(const struct volume *vol);

/* Before the flush that precedes `record`: gives it a new mark if one is due, and stamps with that.
 * After `record` is durable, stamp_confirm() makes the devices refuse the mark before. */
int stamp_propose(struct volume *vol, struct disk_record *record);
void stamp_confirm(struct volume *vol, const struct disk_record *record);

/* -ESTALE unless device `index` is of the same history as vol->record, and as new. */
int stamp_match(const struct volume *vol, unsigned index, struct diag *diag);

/* Counts the device's damaged copies. With `heal`, gives every copy the mark of vol->record. */
int stamp_check(struct volume *vol, unsigned index, bool heal);

/* ---- header.c ---- */

static inline unsigned header_copies(const struct volume *vol, unsigned index)
{
	return HEADER_COPIES + (vol->tails[index] != 0);
}

static inline uint64_t header_start(const struct volume *vol, unsigned index, unsigned copy)
{
	return copy == TAIL_COPY ? vol->tails[index] : (uint64_t)copy * HEADER_COPY_BLOCKS;
}

/* Counts the copies of labels, stamps and vol->record that are damaged. With `heal`, rewrites
 * them; vol->record must then be durable. */
int header_check(struct volume *vol, bool heal);
void header_report(const struct volume *vol, const struct block_dev *dev, const char *what,
		   bool healed);

/* Writes `label`, which is the device's with some change, under a new sequence number. */
int header_relabel(struct volume *vol, unsigned index, struct disk_label *label);

/* Gives every device that name, starting with the one that has the records, whose name counts. */
int header_rename(struct volume *vol, const char *name);

/* Moves the device's tail to `block`, which is past the volume's, or for 0 just erases it. */
int header_move_tail(struct volume *vol, unsigned index, uint64_t block);

/* Blocks of the header and the address space on the device. */
uint64_t header_used_blocks(const struct volume *vol, unsigned index);

/* -EUCLEAN if the device has been cut short of those, or `with_tail`, of its tail. Sets the size
 * that it had. */
int header_check_size(const struct volume *vol, unsigned index, bool with_tail,
		      uint64_t *size_bytes, struct diag *diag);

/* ---- volume.c ---- */

/* Derives the address space from vol->label and `record`. -EUCLEAN if they make no sense. */
int volume_set_geometry(struct volume *vol, const struct disk_record *record);

/* Takes on the geometry of `record`, which has more member blocks, and at most one more area. */
void volume_extend(struct volume *vol, const struct disk_record *record);

/* The device that holds the commit records. */
unsigned volume_primary_index(const struct volume *vol);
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
