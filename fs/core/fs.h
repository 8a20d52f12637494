/* The file system, as a library.
 *
 * - Calls are thread-safe, may block on I/O, and return 0, a count or -errno.
 * - Permissions are the caller's business: nothing here checks access, the sticky bit, or who may
 *   change an owner, and nothing clears setuid. Reads do not update atime.
 * - A change is durable after fs_fsync(), fs_sync(), fs_close() or the commit timer.
 * - After a failed commit, or damage met halfway through a change, the volume keeps its last commit
 *   on disk. Changes then get -EROFS, and syncs -EIO.
 * - A name is 1 to FS_NAME_MAX bytes (else -ENAMETOOLONG), has no '/', and is not "." or "..".
 * - An inode number that does not exist gets -ENOENT, and damage gets -EIO.
 * - Calls marked "+1" take a reference on the inode that they return, for fs_forget() to drop. An
 *   inode lives while it has a name, a reference or a lease. Numbers are never reused. */
#ifndef FS_CORE_FS_H
#define FS_CORE_FS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/types.h>

#include "common/diag.h"
#include "driver/block/block.h"

#define FS_ROOT_INO 1
#define FS_NAME_MAX 255
#define FS_SYMLINK_MAX 4095
#define FS_XATTR_VALUE_MAX 65536
#define FS_XATTR_LIST_MAX 65536 /* all of one inode's names, with their NULs */
#define FS_LINK_MAX INT32_MAX
#define FS_FILE_BYTES_MAX INT64_MAX
#define FS_LABEL_MAX 63
#define FS_MAX_MEMBERS 64
#define FS_MAX_DEVICES (FS_MAX_MEMBERS + 1)

#define FS_MIN_DEVICE_BYTES (UINT64_C(16) << 20)
#define FS_MAX_VOLUME_BYTES (UINT64_C(1) << 50) /* 1 PiB */
#define FS_MIN_STRIPE_BYTES (UINT64_C(4) << 10)
#define FS_MAX_STRIPE_BYTES (UINT64_C(1) << 30)
#define FS_DEFAULT_STRIPE_BYTES (UINT64_C(512) << 10)
#define FS_MIN_CACHE_BYTES (UINT64_C(4) << 20)
#define FS_DEFAULT_CACHE_BYTES (UINT64_C(256) << 20)
#define FS_DEFAULT_COMMIT_MS 5000

struct fs;
struct fs_key; /* see key.h */
struct owner;  /* see owner.h */

/* As the label has them. */
enum fs_cipher {
	FS_CIPHER_AES_256_XTS = 1,
	FS_CIPHER_AES_128_XTS = 2,
};

/* ---- Devices, formatting, opening ---- */

struct fs_devices {
	unsigned count;
	struct block_dev *devs[FS_MAX_DEVICES];
};

/* Opens every name with block_open(`flags`), or none. Two names for one file get an error. */
int fs_devices_open(const char *const *names, size_t nnames, unsigned flags, struct fs_devices *out,
		    struct diag *diag);

/* The same for a volume that exists. Given only one device of several, it adds the others that udev
 * has linked under FS_UDEV_FOLDER/UUID. Whoever opens the volume reports any that it did not find.
 */
#define FS_UDEV_FOLDER "/dev/disk/by-gpunvme"
int fs_devices_find(const char *const *names, size_t nnames, unsigned flags, struct fs_devices *out,
		    struct diag *diag);

void fs_devices_close(struct fs_devices *devices);
/* Never waits for a client. An SSD whose doorbells one has mapped is only shut down, and stays in
 * `devices` for fs_devices_close(). */
void fs_devices_close_unheld(struct fs_devices *devices);

struct fs_info {
	uint8_t uuid[16];
	char label[FS_LABEL_MAX + 1];
	uint32_t nmembers; /* not counting the metadata device */
	bool has_meta;
	bool encrypted;
	uint64_t stripe_bytes;
	uint64_t size_bytes; /* what statfs calls the total */
	uint64_t used_bytes;
};

struct fs_format_options {
	const char *label;      /* NULL for none */
	uint64_t stripe_bytes;  /* a power of two; 0 for the default */
	struct block_dev *meta; /* a device for the metadata alone, or NULL */
	uid_t root_uid;
	gid_t root_gid;
	bool no_discard;          /* don't discard the devices' old contents first */
	const struct fs_key *key; /* from key_create(), or NULL for no encryption */
};

/* Makes an empty volume, using as much of each member as the smallest has. It overwrites whatever
 * is there, but writes nothing if it refuses its arguments. `info` may be NULL. */
int fs_format(struct block_dev *const *members, size_t nmembers,
	      const struct fs_format_options *options, struct fs_info *info, struct diag *diag);

/* Reads one device's label: 0 if it is part of a volume, -EMEDIUMTYPE if not, or another error
 * (such as a version that is too new). */
int fs_probe(struct block_dev *dev, struct diag *diag);

/* Whether either end of the device has a label that can be used. */
bool fs_has_label(struct block_dev *dev);

struct fs_device_info {
	struct fs_info volume; /* its size and use are 0 where they are not known */
	uint32_t version;
	uint32_t member; /* from 1; 0 for the metadata device */
	bool has_tail;
	bool owned; /* by a writer that is not known to have ended, which the rest name */
	uint64_t owner_pid;
	char owner_host[72], owner_program[16];
};

/* Says what one device is, from its header alone. It need not be locked. Only the device with the
 * commit records knows the volume's size and use, and not if it is encrypted. */
int fs_identify(struct block_dev *dev, struct fs_device_info *out, struct diag *diag);

/* For whoever is to overwrite a device: -EBUSY if a writer on any host has its volume. */
int fs_check_unowned(struct block_dev *dev, struct diag *diag);

/* Erases the label at the device's end, and that where an old volume on it ended. */
int fs_erase_tails(struct block_dev *dev);

/* Extends a closed volume over all that its devices now hold, and moves the copies of their headers
 * to their ends. Writes nothing if there is neither to do. */
int fs_grow(struct block_dev *const *devs, size_t ndevs, const struct fs_key *key,
	    struct fs_info *info, struct diag *diag);

/* Changes the label of a closed volume. It needs no key. See fs_set_label(). */
int fs_relabel(struct block_dev *const *devs, size_t ndevs, const char *label, struct diag *diag);

/* One line, with control characters escaped. Any thread calls it; it must not call back in. */
typedef void fs_log_fn(void *ctx, const char *line);

/* Zero is the default for each. */
struct fs_options {
	bool read_only;   /* nothing is ever written; changes get -EROFS */
	bool no_discard;  /* don't discard freed space */
	bool start_later; /* fs_open() writes nothing, and fs_start() must follow */
	/* Take an image's blocks from its host before a change is acknowledged, or fail with
	 * -ENOSPC. */
	bool back_images;
	/* Bounds nodes, checksums, bitmaps and buffered writes. */
	uint64_t cache_bytes;
	uint32_t commit_ms;       /* how long a change may wait for its commit */
	uint32_t quiet_ms;        /* commit once nothing has changed for this long; 0 for never */
	uint32_t forget_wait_ms;  /* how long -ENOSPC is put off while an unlinked inode is held */
	const struct fs_key *key; /* for an encrypted volume, which it must outlive */
	uint32_t beat_ms;         /* how often a writer shows other hosts that it lives */
	struct owner *owner;      /* the caller's, if it has one */
	fs_log_fn *log;
	void *log_ctx;
};

/* Opens the volume on `devs`: every member and the metadata device, in any order. They stay the
 * caller's, and must outlive the volume. A refusal has changed nothing. It starts threads, so call
 * it in the process that will serve. -EBUSY if a writer has the volume, on any host. Unless it is
 * read-only, it brings an older format up to date. */
int fs_open(struct block_dev *const *devs, size_t ndevs, const struct fs_options *options,
	    struct fs **out, struct diag *diag);

/* The part of fs_open() that writes. Until it has succeeded, the volume may only be closed. */
int fs_start(struct fs *fs, struct diag *diag);

/* Makes a volume that was opened read-only writable, and its devices too, while it is in use. After
 * a failure it can still be read. */
int fs_allow_writes(struct fs *fs, struct diag *diag);

/* Drops all references, commits and frees. No call, read or lease may be outstanding. */
int fs_close(struct fs *fs);

/* If another host takes the volume, every call gives -EIO from then on, every lease goes stale, and
 * `fn` is called with no lock held for each inode that is referenced. Setting it to NULL waits for
 * such calls, and ends them. */
typedef void fs_invalidate_fn(void *ctx, uint64_t ino);
void fs_set_invalidate(struct fs *fs, fs_invalidate_fn *fn, void *ctx);

void fs_get_info(struct fs *fs, struct fs_info *out);

/* Returns the volume's device `index`, or NULL past the last, and describes it with no I/O. It
 * leaves the owner out. */
struct block_dev *fs_get_device(struct fs *fs, unsigned index, struct fs_device_info *out);

/* After a power cut the volume has the old label or the new, and the next writer gives that one to
 * any device that differs. */
int fs_set_label(struct fs *fs, const char *label, struct diag *diag);

/* fs_grow(), for a volume that is in use. It commits. */
int fs_grow_open(struct fs *fs, struct diag *diag);

/* What the file system itself has asked of its devices, but for their headers. */
struct fs_traffic {
	uint64_t requests, read_bytes, written_bytes, errors;
};

struct fs_traffic fs_get_traffic(struct fs *fs);
int fs_statfs(struct fs *fs, struct statvfs *out);

/* Makes every change that has been acknowledged durable. Callers share one commit. */
int fs_sync(struct fs *fs);

/* The same for one inode, at once if it has not changed. A device error that loses a buffered write
 * counts as a failed commit, so this reports it. */
int fs_fsync(struct fs *fs, uint64_t ino);

/* Discards the free runs of at least `min_bytes` in a range of the volume, even with `no_discard`.
 * Returns how many bytes they had. */
int64_t fs_trim(struct fs *fs, uint64_t off_bytes, uint64_t len_bytes, uint64_t min_bytes);

/* ---- Inodes ---- */

int fs_getattr(struct fs *fs, uint64_t ino, struct stat *st);

enum {
	FS_SET_MODE = 1 << 0, /* the low 12 bits of st_mode */
	FS_SET_UID = 1 << 1,
	FS_SET_GID = 1 << 2,
	FS_SET_SIZE = 1 << 3,  /* also sets mtime to now, unless FS_SET_MTIME is given */
	FS_SET_ATIME = 1 << 4, /* tv_nsec may be UTIME_NOW */
	FS_SET_MTIME = 1 << 5,
	FS_DROP_SET_IDS = 1 << 6, /* as a write by an ordinary user does; takes no field */
	FS_DROP_SETGID = 1 << 7,  /* even with no group-execute bit; likewise */
};

/* Takes the fields that `mask` names from `to`, and sets ctime. `st` may be NULL. */
int fs_setattr(struct fs *fs, uint64_t ino, const struct stat *to, unsigned mask, struct stat *st);

/* Drops `count` references. The root needs none. */
void fs_forget(struct fs *fs, uint64_t ino, uint64_t count);

/* ---- Names ---- */

/* +1. Also takes "..", and ".", which finds an inode of any kind by its number. */
int fs_lookup(struct fs *fs, uint64_t dir, const char *name, struct stat *st);

struct fs_new {
	mode_t mode;  /* any S_IFMT kind, and permissions */
	mode_t umask; /* the directory's default ACL, if it has one, applies instead */
	uid_t uid;
	gid_t gid;          /* a setgid directory overrides it, and passes its bit to directories */
	dev_t rdev;         /* for S_IFCHR and S_IFBLK */
	const char *target; /* for S_IFLNK */
};

/* +1. Makes an inode of any kind, or fails with -EEXIST. A NULL `name` makes a regular file with no
 * name, as O_TMPFILE does. */
int fs_create(struct fs *fs, uint64_t dir, const char *name, const struct fs_new *what,
	      struct stat *st);

/* +1. Directories get -EPERM. */
int fs_link(struct fs *fs, uint64_t ino, uint64_t dir, const char *name, struct stat *st);

/* Gives a file that has no name one. With `replaces`, a regular file that has that name loses it in
 * the same step; but -EEXIST if that file has references, or is another user's in a sticky
 * directory. */
int fs_install(struct fs *fs, uint64_t ino, uint64_t dir, const char *name, bool replaces);

int fs_unlink(struct fs *fs, uint64_t dir, const char *name);
int fs_rmdir(struct fs *fs, uint64_t dir, const char *name);

/* `flags` is 0, RENAME_NOREPLACE or RENAME_EXCHANGE; anything else is -EINVAL. */
int fs_rename(struct fs *fs, uint64_t old_dir, const char *old_name, uint64_t new_dir,
	      const char *new_name, unsigned flags);

/* Copies the target and a NUL, and returns its length. */
int fs_readlink(struct fs *fs, uint64_t ino, char target[FS_SYMLINK_MAX + 1]);

struct fs_dirent {
	const char *name;
	uint64_t next_cookie; /* resumes after this entry; from 1 to INT64_MAX */
	struct stat st;       /* unless `held`, it may have only st_ino and st_mode's kind */
	bool held;            /* taking the entry takes a reference on its inode */
};

/* Returns true if it took the entry, or false to refuse it and stop. It must not call back in. */
typedef bool fs_dirent_fn(void *ctx, const struct fs_dirent *entry);

enum {
	FS_READDIR_PLUS = 1 << 0, /* every entry is `held`, but ".", ".." and damaged inodes */
};

/* Lists from `cookie` (0 at first), starting with "." and "..". An entry that exists throughout is
 * listed once, whatever else changes between calls. An error that follows entries that were taken
 * is left for the next call. */
int fs_readdir(struct fs *fs, uint64_t dir, uint64_t cookie, unsigned flags, fs_dirent_fn *fn,
	       void *ctx);

/* ---- File data. A directory gets -EISDIR, and other kinds -EINVAL. ---- */

/* Any offset, length and alignment. Short only at the end of the file. */
ssize_t fs_read(struct fs *fs, uint64_t ino, void *buf, size_t len_bytes, uint64_t off_bytes);

/* A read that a block queue finishes. It works in whole blocks, so that nothing is copied. */
struct fs_read {
	uint64_t ino;
	uint64_t off_bytes;
	size_t len_bytes;
	void *buf; /* aligned to BLOCK_BYTES, with room for fs_read_span() bytes */
	/* `result` is as fs_read()'s, and the bytes start at buf + off_bytes % BLOCK_BYTES. */
	void (*done)(struct fs_read *read, ssize_t result);
	void *ctx;
};

static inline size_t fs_read_span(uint64_t off_bytes, size_t len_bytes)
{
	return (off_bytes % BLOCK_BYTES + len_bytes + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
}

/* Call it from the thread that drives `queue`. `done` runs once: before this returns (an error, a
 * hole, the end of the file), or from block_queue_poll(). It may wait for metadata or for the
 * file's buffered writes, but not for the data; and no other call waits for a poll of `queue`. */
void fs_read_start(struct fs *fs, struct block_queue *queue, struct fs_read *read);

/* Any offset, length and alignment; large writes from a buffer whose address is congruent to
 * `off_bytes` modulo BLOCK_BYTES are not copied. Space is reserved before it returns. Short only if
 * the volume fills or fails partway. */
ssize_t fs_write(struct fs *fs, uint64_t ino, const void *buf, size_t len_bytes,
		 uint64_t off_bytes);

typedef void fs_answer_fn(void *ctx, ssize_t result);

/* As fs_write(), but while the write buffer has room a large write is copied too, so that the
 * caller can prepare the next while the device works. A device error then counts as a failed
 * commit.
 *
 * The result goes to `answer`: once, with no lock held, and as soon as the write has taken effect,
 * which may be before `buf` has been copied. It must not wait for a commit or a change of the file.
 */
void fs_write_behind(struct fs *fs, uint64_t ino, const void *buf, size_t len_bytes,
		     uint64_t off_bytes, fs_answer_fn *answer, void *ctx);

/* `mode` is as fallocate(2)'s: 0, KEEP_SIZE, PUNCH_HOLE | KEEP_SIZE, or ZERO_RANGE with or without
 * KEEP_SIZE. Anything else is -EOPNOTSUPP. */
int fs_fallocate(struct fs *fs, uint64_t ino, int mode, uint64_t off_bytes, uint64_t len_bytes);

/* `whence` is SEEK_DATA or SEEK_HOLE. Returns the offset, or -ENXIO as lseek(2) does. */
int64_t fs_seek(struct fs *fs, uint64_t ino, int64_t off_bytes, int whence);

/* ---- Extended attributes, as in xattr(7): a size of 0 asks for the length. ---- */

#define FS_XATTR_DROP_SETGID (1 << 8) /* a flag for setting an access ACL */

/* The two names of POSIX ACLs behave as on ext4: see fs/core/names/acl.h. */
int fs_setxattr(struct fs *fs, uint64_t ino, const char *name, const void *value, size_t len_bytes,
		int flags);
ssize_t fs_getxattr(struct fs *fs, uint64_t ino, const char *name, void *value, size_t size_bytes);
ssize_t fs_listxattr(struct fs *fs, uint64_t ino, char *names, size_t size_bytes);
int fs_removexattr(struct fs *fs, uint64_t ino, const char *name);

/* Removes a file's capabilities, if it has any, as the kernel does before a write that it sees. */
int fs_drop_capabilities(struct fs *fs, uint64_t ino);

/* ---- Scrubbing ---- */

/* Where a scrub stands. Start from zeros, or set `ino` to start at that inode. */
struct fs_scrub {
	uint64_t ino;
	uint64_t position[10]; /* opaque */
	uint64_t last_ino;     /* stop after this one; 0 for no limit */
	bool done;

	/* Running totals. */
	uint64_t ninodes;
	uint64_t data_bytes;
	uint64_t ndamaged;

	/* Set by a step that returned 1. */
	uint64_t damaged_ino; /* the first inode affected, or 0 for the volume's own records */
	uint64_t damaged_off_bytes; /* for file data */
	uint64_t damaged_len_bytes; /* 0 if the damage is to metadata */
};

/* Verifies, from the devices, the next few megabytes of metadata and file data, while the volume is
 * in use. Returns 0, 1 if it met damage (the next step goes on past it), or -errno. */
int fs_scrub_step(struct fs *fs, struct fs_scrub *scrub);

/* A path for messages, from the volume's root: "/a/b", or "inode 12" if it has no name to be found.
 * It is not escaped. One too long for `out` loses its start. Returns `out`. */
char *fs_inode_path(struct fs *fs, uint64_t ino, char *out, size_t out_bytes);

#endif
