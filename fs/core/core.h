/* What the parts of the file system share. Not for use outside fs/core, but for fsck and tests.
 *
 * Lock order: fs->lock, csums.write_lock, csums.lock. A range lock is waited for with fs->lock
 * dropped, and comes before them all. Every function here is called, and returns, with fs->lock
 * held, unless it says otherwise. Those marked "may wait" drop it meanwhile, and so spoil any
 * struct inode or struct item that the caller has. */
#ifndef FS_CORE_CORE_H
#define FS_CORE_CORE_H

#include <errno.h>
#include <pthread.h>

#include "driver/util.h"
#include "fs/core/btree.h"
#include "fs/core/csum.h"
#include "fs/core/gather.h"

/* A copy of an inode item. The tree is the only cache of attributes. */
struct inode {
	uint64_t ino;
	struct disk_inode disk;
};

/* A file with operations or pins. It exists only while it has some, and holds its inode once. */
struct live {
	struct table_link link; /* keyed by inode number */
	uint32_t nusers;        /* file operations and pins */
	struct file_op *ops;    /* oldest first */
	LIST_HEAD(, pin) pins;
};

/* Keeps an inode, and some of its blocks, from being reused: a read in flight, or a lease. */
struct pin {
	const struct lease_extent *extents; /* one whose block is 0 is a hole */
	size_t nextents;
	lease_stale_fn *stale;
	void *ctx;

	struct live *live;
	LIST_ENTRY(pin) link;
	LIST_ENTRY(pin) suspect_link;
	bool suspect; /* the inode has freed blocks since it was taken */
};

/* A change to a file's data, which holds the inode and a range of its blocks. */
struct file_op {
	struct fs *fs;
	uint64_t ino;
	uint64_t first, end;
	struct live *live;
	struct file_op *next;
};

/* A file that is being written, and the blocks that are set aside for it. */
struct stream {
	uint64_t ino; /* 0 if the entry is free */
	uint64_t last_used;
	uint64_t ntaken;
	struct run window; /* claimed; when it is empty, its block is where the next should start */
};

#define MAX_STREAMS 256

struct fs {
	/* Constant once open, or with locks of their own. */
	struct fs_options options;
	struct volume vol;
	struct csums csums;
	uint8_t hash_seed[16];
	pthread_t threads[2];
	unsigned nthreads;

	pthread_mutex_t lock;    /* guards the rest, held across no I/O but a few metadata reads */
	pthread_cond_t wake;     /* the worker has something to do */
	pthread_cond_t progress; /* a commit, a discard or an unlinked inode has ended */
	pthread_cond_t range_unlocked;
	bool stopping;
	bool failed;
	uint64_t torn_ino; /* an inode that a failure left half changed */

	struct space space;
	struct btree tree;
	struct gather gather;
	struct table holds;
	uint64_t nunlinked; /* inodes that only their holds keep alive */
	struct table lives;
	uint64_t next_ino;
	uint64_t ninodes;

	uint64_t nsteps;
	bool committing;
	uint64_t commit_due_ns; /* 0 while nothing has changed */
	struct disk_record *next_record;

	LIST_HEAD(, pin) suspect_pins;
	struct run_list pinned;   /* freed and committed, but under a pin */
	struct run_list discards; /* freed and committed, and waiting for a discard */
	bool pins_dropped;        /* some of `pinned` may have come loose */
	unsigned ndiscarding;

	uint64_t orphan_cursor; /* the first orphan that may need work, or 0 */

	struct stream streams[MAX_STREAMS];
	uint64_t stream_clock;
	uint64_t nwindow_blocks;
};

static inline void fs_lock(struct fs *fs)
{
	pthread_mutex_lock(&fs->lock);
}

static inline void fs_unlock(struct fs *fs)
{
	pthread_mutex_unlock(&fs->lock);
}

static inline struct key inode_key(uint64_t ino)
{
	return (struct key){ ino, ITEM_INODE, 0 };
}

static inline struct key orphan_key(uint64_t ino)
{
	return (struct key){ 0, ITEM_ORPHAN, ino };
}

static inline uint64_t dirent_ino(const struct item *item)
{
	return ((const struct disk_dirent *)item->value)->ino;
}

/* ---- open.c: no lock is held ---- */

struct fs *fs_alloc(const struct fs_options *options);

/* Sets up the caches, once fs->vol has its devices, label, record and geometry. */
int fs_init_parts(struct fs *fs);

/* Both of those, for a volume on `devs`. It reads labels and records only, and starts no thread. */
int fs_assemble(struct block_dev *const *devs, size_t ndevs, const struct fs_options *options,
		struct fs **out, struct diag *diag);

/* What must come before the first allocation: loads the summary, and flushes every device. */
int fs_prepare_writes(struct fs *fs, struct diag *diag);

/* Frees all, and commits nothing. */
void fs_free(struct fs *fs);

/* ---- create.c, for grow.c: no lock is held ---- */

#define MIN_NODE_ROOM_BLOCKS 2048 /* on a metadata device, beyond its tables */

/* The size that all members are to have, in whole stripes, and at most `limit_blocks`. */
uint64_t create_fit_members(const struct volume *vol, uint64_t limit_blocks);

/* -EFBIG if members of that size would make the volume too large. */
int create_count_groups(const struct volume *vol, uint64_t member_blocks, uint64_t *ngroups,
			struct diag *diag);
int create_cannot_write(const struct block_dev *dev, int err, struct diag *diag);

/* ---- item.c ---- */

item_check_fn item_check;

/* ---- fetch.c ---- */

struct fetch {
	struct node_fetch node;
	unsigned nattempts;
};

void fetch_attempt(struct fs *fs, struct fetch *fetch);
bool fetch_missed(struct fs *fs, struct fetch *fetch);

/* May wait. Gives the value of `lookups`, which it evaluates again after reading each node that
 * they miss. They must not wait or change the tree, and may leave a trace only if every one
 * succeeded. The lock has been held since their last evaluation began. */
#define fetching(fs, lookups)                                                                      \
	__extension__({                                                                            \
		struct fetch fetch_ = { .nattempts = 0 };                                          \
		__typeof__(lookups) result_;                                                       \
		do {                                                                               \
			fetch_attempt(fs, &fetch_);                                                \
			result_ = (lookups);                                                       \
		} while (fetch_missed(fs, &fetch_));                                               \
		result_;                                                                           \
	})

/* ---- txn.c ---- */

/* How far into the reserve a step may reach. */
enum txn_kind {
	TXN_GROW,
	TXN_ADJUST, /* it may add an item or two, but should work on a full volume */
	TXN_SHRINK,
};

/* May wait. After it, and until the lock is dropped, there is room for one step: changes to a few
 * leaves, and `ndata` data blocks. A commit sees all of a step or none. */
int txn_begin(struct fs *fs, enum txn_kind kind, uint64_t ndata);

/* The same, for a TXN_ADJUST step that may also touch `nitems` neighbouring extents. */
int txn_begin_wide(struct fs *fs, uint64_t nitems);

/* Whether txn_begin() would succeed at once. */
bool txn_ready(struct fs *fs, enum txn_kind kind, uint64_t ndata);
uint64_t txn_data_room(struct fs *fs, enum txn_kind kind);

/* May wait. Begins a step with no data, and does its first `lookups` as fetching() would. */
#define txn_begin_fetching(fs, kind, lookups)                                                      \
	__extension__({                                                                            \
		int err_;                                                                          \
		do                                                                                 \
			err_ = txn_begin(fs, kind, 0) ?: fetching(fs, lookups);                    \
		while (!err_ && !txn_ready(fs, kind, 0));                                          \
		err_;                                                                              \
	})

/* If `err` is not 0, a step can't be finished or a commit has failed: stops all later commits, and
 * returns -EIO. txn_put() and txn_delete() do that themselves. */
int txn_check(struct fs *fs, int err);
int txn_put(struct fs *fs, struct key key, const void *value, size_t len_bytes);
int txn_delete(struct fs *fs, struct key key);

/* ---- commit.c ---- */

/* May wait: until everything that has changed so far is durable. */
int commit_all(struct fs *fs);

/* May wait: for the commit that is running, or else as commit_all(). */
int commit_any(struct fs *fs);

/* The memory of what is dirty or frozen, which only the end of a commit frees. */
uint64_t commit_held_bytes(const struct fs *fs);
void commit_schedule(struct fs *fs);

/* The worker thread: timed commits, discards and orphans. */
void *commit_worker(void *arg);

/* ---- release.c ---- */

/* The caller has set the pin's `extents`, `nextents`, `stale` and `ctx`. */
int pin_take(struct fs *fs, uint64_t ino, struct pin *pin);
void pin_drop(struct fs *fs, struct pin *pin);
void pin_note_freed(struct fs *fs, uint64_t ino);
void pin_note_changed(struct fs *fs, uint64_t ino);

/* Takes the runs that a commit, now durable, has freed. */
void release_runs(struct fs *fs, struct run_list *runs);
void release_unpinned(struct fs *fs);

/* May wait. Does one batch of what is left to do, and returns false if there was nothing. */
bool release_work(struct fs *fs);

/* ---- inode.c ---- */

struct disk_time inode_now(void);

/* inode_read() also finds an orphan that is being reclaimed. */
int inode_read(struct fs *fs, uint64_t ino, struct inode *out);
int inode_load(struct fs *fs, uint64_t ino, struct inode *out);
int inode_load_file(struct fs *fs, uint64_t ino, struct inode *out);
int inode_store(struct fs *fs, struct inode *inode);

/* Sets mtime and ctime, and stores. */
int inode_touch(struct fs *fs, struct inode *inode);
void inode_drop_set_ids(struct disk_inode *disk);
void inode_stat(const struct inode *inode, struct stat *st);

/* ---- hold.c: an inode with no name lives while it has a hold ---- */

int hold_take(struct fs *fs, uint64_t ino);
uint32_t hold_count(const struct fs *fs, uint64_t ino);

/* Both are for an inode with holds. Dropping an unlinked one's last changes the tree. */
void hold_set_unlinked(struct fs *fs, uint64_t ino, bool unlinked);
void hold_drop(struct fs *fs, uint64_t ino, uint32_t count);

/* For table_clear(). */
void hold_free_group(struct table_link *link);

struct live *live_find(struct fs *fs, uint64_t ino);

/* Finds or makes one, and counts a user. Dropping the last drops its hold. */
int live_take(struct fs *fs, uint64_t ino, struct live **out);
void live_drop(struct fs *fs, struct live *live);

/* ---- orphan.c ---- */

int orphan_add(struct fs *fs, uint64_t ino);
int orphan_remove(struct fs *fs, uint64_t ino);

/* For an inode with no name and no user: reclaims a little now, and the worker does the rest. */
void orphan_release(struct fs *fs, uint64_t ino);

/* May wait. Does one batch; call it while fs->orphan_cursor is not 0. */
void orphan_work(struct fs *fs);

/* One step of a pending truncate. Returns 1 if there is more to do. */
int truncate_step(struct fs *fs, struct inode *inode);

/* ---- extent.c ---- */

struct extent {
	uint64_t file_block;
	uint64_t block; /* 0 for a hole */
	uint64_t nblocks;
	bool unwritten;
};

static inline bool extent_has_data(const struct extent *extent)
{
	return extent->block && !extent->unwritten;
}

static inline uint64_t extent_end(const struct extent *extent)
{
	return extent->file_block + extent->nblocks;
}

static inline struct lease_extent extent_run(const struct extent *extent)
{
	return (struct lease_extent){ extent->file_block, extent->block, extent->nblocks };
}

struct extent extent_from_item(const struct item *item);

/* The first extent that has blocks in [first, end), cut to that range; or -ENOENT. */
int extent_next(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out);

/* The extent or hole at `first`, cut to the same range. */
int extent_map(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out);

/* May wait. As inode_load_file(), and brings the extent at `file_block` into the cache. */
int extent_fetch_file(struct fs *fs, uint64_t ino, uint64_t file_block, struct inode *out);

/* Maps a range that lies within one extent or hole to blocks that are claimed, to the ones that it
 * has already, or to nothing. Updates inode->disk.nblocks; the caller stores the inode. */
int extent_replace(struct fs *fs, struct inode *inode, const struct extent *to);

/* Removes up to one group's worth of the first extent in [*first, end), and moves *first past it.
 * Returns 1, or 0 if there was none. The caller stores the inode. */
int extent_remove_next(struct fs *fs, struct inode *inode, uint64_t *first, uint64_t end);

/* ---- stream.c ---- */

/* Claims blocks to replace `piece`, and may shorten it. `op` is to write the rest of its range. */
int stream_claim(const struct file_op *op, const struct inode *inode, enum txn_kind kind,
		 struct extent *piece);
void stream_end(struct fs *fs, uint64_t ino);
void stream_drop_windows(struct fs *fs);

/* ---- read.c ---- */

/* May wait. Reads and verifies whole blocks into an aligned buffer. On -EIO, `damage`, if it is not
 * NULL, gets the first run of file blocks that failed. */
int read_blocks(struct fs *fs, const struct inode *inode, uint64_t first, uint64_t nblocks,
		void *buf, struct run *damage);

/* Logs a checksum mismatch. No lock is held. */
void read_report_mismatch(struct fs *fs, uint64_t ino, uint64_t file_block, uint64_t block);

/* ---- data_write.c: no lock is held ---- */

/* Runs of file data that are to be written together. It must not be copied. */
struct data_write {
	struct fs *fs;
	struct io_batch batch;
	char *encrypted;  /* what goes to the devices, if the volume has a key */
	uint64_t nblocks; /* so far */
};

/* `nblocks` is the most that will be added. data_write_run() must follow, and gives any error. */
void data_write_init(struct data_write *write, struct fs *fs, uint64_t nblocks);

/* Stores the checksums of blocks that nothing can be reading. `data` is not changed. */
void data_write_add(struct data_write *write, uint64_t ino, struct lease_extent run,
		    const void *data);
int data_write_run(struct data_write *write);

/* ---- file_op.c ---- */

static inline bool file_can_hold(uint64_t off_bytes, uint64_t len_bytes)
{
	return off_bytes <= FS_FILE_BYTES_MAX && len_bytes <= FS_FILE_BYTES_MAX - off_bytes;
}

/* May wait. Locks blocks [first, end) of a regular file, and finishes any pending truncate. */
int file_begin(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct file_op *op);
void file_end(struct file_op *op);

/* Notes a change of contents: raises the size to `end_bytes`, tells leases, and stores. */
int file_changed(struct fs *fs, struct inode *inode, uint64_t end_bytes);

/* ---- write.c ---- */

/* May wait. Zeros bytes within one block, if it has data. Leaves a step open either way. */
int file_zero_part(struct file_op *op, uint64_t off_bytes, size_t len_bytes, enum txn_kind kind);

/* May wait. Writes a copy of one block, with some bytes changed, to a claimed block. */
int file_write_merged(struct file_op *op, const void *data, size_t len_bytes, uint64_t off_bytes,
		      const struct extent *to);

/* ---- resize.c ---- */

/* Both may wait. */
int file_truncate(struct fs *fs, uint64_t ino, uint64_t size_bytes);
int file_finish_truncate(struct fs *fs, uint64_t ino);

/* ---- dir.c ---- */

/* The first of the NAME_SLOTS offsets that a name may have. `type` is ITEM_DIRENT or ITEM_XATTR. */
uint64_t name_hash(const struct fs *fs, uint16_t type, const char *name, size_t len_bytes);

/* Finds a name's item. With -ENOENT, out->key is a free place for it, or has offset 0. */
int name_find(struct fs *fs, uint64_t ino, uint16_t type, const char *name, struct item *out);

/* A name in a directory, whether or not it exists. */
struct entry {
	const char *name;
	struct key key;
	bool exists;
	struct inode inode;
};

/* -ENOTDIR for other kinds. */
int dir_load(struct fs *fs, uint64_t ino, struct inode *out);
int dir_find(struct fs *fs, const struct inode *dir, const char *name, struct entry *out);

/* 0 if the entry's name could be added to `dir`. */
int dir_check_free(const struct inode *dir, const struct entry *entry);

/* 0, or -ENOTEMPTY. */
int dir_check_empty(struct fs *fs, uint64_t ino);

/* Points the entry at `inode`, and stores that with a new ctime. The caller stores `dir`. */
int dir_set(struct fs *fs, const struct entry *entry, struct inode *inode);

/* ---- namei.c ---- */

/* For an inode that has just lost a name in `dir`. The caller stores `dir`, and then, last, calls
 * namei_settle(). */
int namei_drop_link(struct fs *fs, struct inode *dir, struct inode *inode);
void namei_settle(struct fs *fs, const struct inode *inode);

/* ---- path.c ---- */

/* As fs_inode_path(), but gives up on a file whose newest name is gone. */
char *path_quick(struct fs *fs, uint64_t ino, char *out, size_t out_bytes);

#endif
