/* What the parts of the checker share.
 *
 * A check reads the tree twice, for its items and then for its names, and a third time for file
 * data. It takes only the parsing of nodes and items from fs/core, and derives every count, and the
 * set of blocks in use, by itself. It changes nothing: it plans edits. A repair applies the edits
 * of the earliest stage that has any, and checks again, until nothing is left. */
#ifndef MKFS_FSCK_CHECKER_H
#define MKFS_FSCK_CHECKER_H

#include <inttypes.h>

#include "fs/core/state.h"
#include "mkfs/fsck/block_set.h"
#include "mkfs/fsck/fsck.h"

/* An inode that counts more blocks than it has may have lost data, and is moved to lost+found. A
 * repair that doubts a file for another reason stores this count, so the doubt outlasts a crash. */
#define NBLOCKS_IN_DOUBT MAX_VOLUME_BLOCKS

/* The edits of each stage may assume that no earlier one has any. */
enum stage {
	STAGE_TREE, /* has no edits: salvage_tree() does it */
	STAGE_ITEMS,
	STAGE_OVERLAPS,
	STAGE_NAMES,
	STAGE_MOVES,
	STAGE_COUNTS,
	STAGE_NONE,
};

enum edit_kind {
	EDIT_PUT,
	EDIT_DELETE,
	EDIT_MOVE, /* of `ino` to lost+found, from the entry at `key` unless that is KEY_MIN */
};

struct edit {
	enum edit_kind kind;
	struct key key;
	uint64_t ino;
	void *value;
	size_t len_bytes;
};

/* What is kept of each inode. */
struct seen_inode {
	uint64_t ino;
	uint32_t nlink;
	uint32_t nnames;
	uint32_t dir;    /* for a directory, its index in checker.dirs */
	uint8_t kind;    /* mode >> 12 */
	bool missing;    /* it has items, but not its own */
	bool listed : 1; /* as an orphan */
	bool truncating : 1;
	bool incomplete : 1;
};

struct seen_dir {
	uint64_t ino;
	uint64_t parent, parent_offset; /* as its inode says */
	uint64_t name_dir, name_offset; /* the entry that does name it, or zeros */
	uint64_t visit;                 /* which search for a loop came by first */
	uint32_t nsubdirs;
	bool has_entries;
};

#define ARRAY_OF(type)                                                                             \
	struct {                                                                                   \
		type *at;                                                                          \
		size_t count, capacity;                                                            \
	}

/* Appends, and gives 0 or -ENOMEM. */
#define array_push(array, ...)                                                                     \
	__extension__({                                                                            \
		void *grown_ = array_grow((array).at, (array).count, &(array).capacity,            \
					  sizeof(*(array).at));                                    \
		if (grown_) {                                                                      \
			(array).at = grown_;                                                       \
			(array).at[(array).count++] = (__VA_ARGS__);                               \
		}                                                                                  \
		grown_ ? 0 : -ENOMEM;                                                              \
	})

/* One check, and the repair that follows it. */
struct checker {
	const struct fsck_options *options;
	struct block_dev *const *devs;
	size_t ndevs;
	struct owner *owner; /* claimed by the first write */
	struct fs *fs;
	struct diag detail; /* the first that fs/core logged since it was cleared */
	bool quiet;         /* problems are counted, and not printed */
	int error;          /* the first that a function with no result met */

	uint64_t nproblems;
	uint64_t ndamaged_nodes;
	uint64_t ndamaged_files;
	uint64_t nrecomputed_files;
	uint64_t data_bytes, verified_bytes;
	uint64_t ninodes, last_ino;
	bool cut_short, headers_wrong, space_wrong;

	struct block_set used, nodes, shared;
	ARRAY_OF(struct seen_inode) inodes; /* sorted, as are the next two */
	ARRAY_OF(struct seen_dir) dirs;
	ARRAY_OF(uint64_t) orphans;

	enum stage stage;
	ARRAY_OF(struct edit) edits;
};

/* ---- checker.c ---- */

/* Opens the volume into ck->fs, in place of what was there. */
int checker_open(struct checker *ck, bool writable, struct diag *diag);
void checker_destroy(struct checker *ck);

void checker_fail(struct checker *ck, int err);
void checker_progress(const struct checker *ck, const char *stage, uint64_t done, uint64_t total);

/* Calls `fn` for each item of the leaves that are sound. For the passes after the first. */
typedef void checker_item_fn(void *ctx, const struct item *item);
int checker_each_item(struct checker *ck, checker_item_fn *fn, void *ctx);

/* Long enough to leave room for the rest of a line. */
struct path_text {
	char text[640];
};

struct path_text inode_path(struct checker *ck, uint64_t ino);
struct path_text entry_path(struct checker *ck, const struct item *dirent);

__attribute__((format(printf, 2, 3))) void remark(struct checker *ck, const char *format, ...);
__attribute__((format(printf, 2, 3))) void problem(struct checker *ck, const char *format, ...);

/* Starts the line with the inode's path. */
__attribute__((format(printf, 3, 4))) void inode_problem(struct checker *ck, uint64_t ino,
							 const char *format, ...);

/* Whether edits of this stage are wanted. It drops those of later ones. */
bool plan_stage(struct checker *ck, enum stage stage);
void plan_put(struct checker *ck, enum stage stage, struct key key, const void *value,
	      size_t len_bytes);
void plan_delete(struct checker *ck, enum stage stage, struct key key);
void plan_move(struct checker *ck, uint64_t ino, struct key from);

/* Deletes an item, and says so if it is a name. */
int remove_item(struct checker *ck, struct key key);

/* ---- The checks, in the order that they run ---- */

int check_headers(struct checker *ck);
int check_items(struct checker *ck);
int check_names(struct checker *ck);
int check_overlaps(struct checker *ck);
int check_space(struct checker *ck);
int check_data(struct checker *ck);

/* Whether a block can be read, and has the checksum that it should at that place in that file. */
bool data_block_matches(struct checker *ck, uint64_t ino, uint64_t file_block, uint64_t block);

/* ---- Repairs ---- */

/* Commits a free-space map, and counts, that agree with the tree. */
int rebuild_space(struct checker *ck);

/* Commits a sound tree, of all the items that can be found. The volume is open for writing. */
int salvage_tree(struct checker *ck);

/* The directory that saved files go to, or 0 if there is none yet. */
uint64_t lost_found_ino(struct checker *ck);

/* Does what the check has planned, and commits. */
int repair(struct checker *ck);

#endif
