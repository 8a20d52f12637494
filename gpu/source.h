/* The descriptors behind an open file, and the system calls on them.
 *
 * Only gnv_close() of a file that gnv_open() opened may drop the process's fcntl() locks. So that
 * file alone has a descriptor in the process's table, and all others are in the annex. */
#ifndef GPU_SOURCE_H
#define GPU_SOURCE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "driver/proto/attach_ioctl.h"

/* The file, in one descriptor table. */
struct source_fds {
	atomic_int fd;          /* or -1 */
	atomic_int buffered_fd; /* -1 until an `fd` with O_DIRECT has a ragged write to do */
};

struct source {
	struct source_fds own;   /* in the process's table */
	_Atomic uint64_t nusers; /* of those, in the low half; the high half is the generation */
	struct source_fds annexed;
	atomic_uint annex_generation; /* in which they were opened; 0 before */

	/* What the child of a fork opens a borrowed file from. */
	int path_fd; /* O_PATH, whose closing drops no locks; negative without /proc, or room */
	int lent_fd; /* the caller's, which may be closed by now; or -1 */

	dev_t dev;
	ino_t ino;
	bool is_folder;
	int oflags;        /* the access mode, O_APPEND and O_SYNC */
	bool shared_flags; /* the description is the caller's, so its flags must be left alone */
	bool direct;       /* it has O_DIRECT; on `local` */
	bool verify;
	atomic_int mounted_sync; /* -1 until it has been asked */
	uint32_t mem_align;      /* on `local` */

	/* From the attach ioctl. */
	struct attach_token token;
	uint32_t writers_index;

	struct lease_cache *cache; /* of the file's own session; or NULL */
};

/* Opens the file of a descriptor of this thread's anew, with flags of its own. Or -errno. */
int source_reopen(int fd, int oflags);

/* Takes `fd` over, whose flags and status these are. */
void source_own(struct source *source, int fd, int oflags, const struct stat *st);

/* For a folder whose descriptor stays the caller's, so the source is not closed. If that is O_PATH,
 * each system call opens the folder in a table of its own, with the caller's credentials. */
void source_of_folder(struct source *source, int fd, dev_t dev);

/* Opens the file of a descriptor that stays the caller's. Sets the message if it fails. */
int source_borrow(struct source *source, int fd, int oflags, const struct stat *st);

/* Closes what is in the process's table now, for a file that others will go on using. */
void source_hand_over(struct source *source);

void source_close(struct source *source);

/* The file's descriptor in the annex. Sets the message if it fails. */
int source_annexed_fd(const struct source *source);

/* The same, for writing without O_DIRECT. */
int source_annexed_buffered_fd(const struct source *source);

/* Calls `run` on a thread that has the file as `fd`. It must set no message. */
int source_run(const struct source *source, int (*run)(int fd, void *arg), void *arg);

/* These return what their system calls do, but -errno for an error. */
int source_stat(const struct source *source, struct stat *st);
int source_statfs(const struct source *source, struct statfs *fs);
int source_ioctl(const struct source *source, unsigned long command, void *arg);
int source_fsync(const struct source *source);

/* Whether each write is to be durable when it returns. */
bool source_is_synchronous(const struct source *source);

/* Has a FUSE file's dirty pages written to its daemon, and waits for that. It commits nothing. */
int source_flush(const struct source *source);

/* Writes host memory by pwrite(2), at any alignment. Adds what it wrote to *done_bytes. */
int source_pwrite(const struct source *source, const void *data, size_t len_bytes,
		  uint64_t off_bytes, size_t *done_bytes);

#endif
