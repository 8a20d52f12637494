/* What a volume should hold, kept with none of the file system's code. */
#ifndef TESTS_CRASH_MODEL_H
#define TESTS_CRASH_MODEL_H

#include "fs/core/fs.h"
#include "tests/crash/rig.h"

#define MODEL_NODES 48
#define MODEL_ENTRIES 64
#define MODEL_FILE_BYTES (768 * 1024)
#define MODEL_XATTR "user.value"

/* Immutable, so copies of a model share it. */
struct blob {
	const char *bytes;
	size_t len_bytes;
	uint32_t crc;
};

struct model_node {
	uint64_t ino; /* 0 if the slot is free */
	mode_t mode;
	struct blob data; /* or a link's target */
	struct blob xattr;
	uint32_t access_user, default_user; /* whom each of its ACLs names; 0 if it has none */
	bool held;                          /* as by an open descriptor */
	size_t changed;                     /* the last step that changed it */
};

struct model_entry {
	uint64_t dir; /* 0 if the slot is free */
	uint64_t ino;
	unsigned name;
};

struct model {
	struct model_node nodes[MODEL_NODES];
	struct model_entry entries[MODEL_ENTRIES];
};

struct blob blob_of(const char *bytes, size_t len_bytes);

bool blob_equal(struct blob a, struct blob b);

/* These return NULL if there is none. An inode or a directory of 0 finds a free slot. */
struct model_node *model_node(const struct model *model, uint64_t ino);
struct model_entry *model_entry(const struct model *model, uint64_t dir, unsigned name);

/* Long, so that a few fill a leaf. */
struct name_text {
	char text[FS_NAME_MAX + 1];
};

struct name_text model_name(unsigned name);

/* Returns bytes that last and are equal to `data`, which is that of `ino`; or NULL. */
typedef const char *model_known_fn(const void *ctx, uint64_t ino, struct blob data);

/* Reads all that can be reached from the root. The bytes that are not known are the rig's. */
int model_read(struct model *model, struct fs *fs, struct rig *rig, model_known_fn *known,
	       const void *ctx);

/* Whether both show the same names, inodes and bytes, leaving out the data of `except_ino`. */
bool model_equal(const struct model *a, const struct model *b, uint64_t except_ino);

/* Whether `now` could be a file on its way from `from` to `to`: each byte is from one of them. */
bool blob_between(struct blob now, struct blob from, struct blob to);

#endif
