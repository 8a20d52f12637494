/* A sample of everything that a volume can hold, and a listing of a volume as text, for comparing.
 * Needs nothing from Check, so the fuzz targets and the image generator use it too. */
#ifndef TESTS_UNIT_SAMPLE_H
#define TESTS_UNIT_SAMPLE_H

#include "fs/core/state.h"

/* The inodes that sample_populate() makes in an empty volume. */
enum {
	SAMPLE_DIR = FS_ROOT_INO + 1, /* /dir */
	SAMPLE_SUB,                   /* /dir/sub */
	SAMPLE_FILE,                  /* /dir/file, also /link: one extent, ending within a block */
	SAMPLE_OTHER,                 /* /dir/sub/other, of the same size */
	SAMPLE_SPARSE,                /* /sparse, with holes and unwritten extents */
	SAMPLE_SYMLINK,               /* /symlink */
	SAMPLE_XATTRS,                /* /xattrs, whose user.long takes three items */
	SAMPLE_MANY,                  /* /many; its small files are the last inodes */
};

#define SAMPLE_FILE_BYTES (9 * BLOCK_BYTES + 1000)

/* These return 0 or -errno. */
int sample_populate(struct fs *fs, unsigned nsmall_files);

/* Gives the inode an ACL of that name, which names `user`, and otherwise says what `mode` does. */
int sample_set_acl(struct fs *fs, uint64_t ino, const char *name, mode_t mode, uint32_t user);

/* Commits an unlinked file that is still open, and a truncate that has not begun. End with
 * fs_free(), since fs_close() would finish both. */
int sample_leave_orphans(struct fs *fs);

/* One line for each path, for free(). What can't be read ends its line with SAMPLE_ERROR and the
 * reason. Without `attributes` a line has only the kind, the size and the contents. */
char *sample_list(struct fs *fs, bool attributes);
#define SAMPLE_ERROR " error: "

#endif
