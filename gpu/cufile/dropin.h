/* What the files of libcufile.so share. They use libgpunvme only through gpunvme.h.
 *
 * Each has at most one lock, and while it holds that calls none of the others but for the log. */
#ifndef GPU_CUFILE_DROPIN_H
#define GPU_CUFILE_DROPIN_H

#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>

#include "gpu/cufile/api.h"
#include "gpunvme.h"

#define DROPIN_OK ((struct dropin_status){ 0, 0 })

/* driver.c */

/* Prints a line, if GPUNVME_CUFILE_LOG or the program asks for it. */
__attribute__((format(printf, 1, 2))) void dropin_log(const char *format, ...);

/* Logs a failure, sets errno to `err`, and returns `code`. */
struct dropin_status dropin_refuse(const char *call, int code, int err, const char *why);

/* Moves when the driver's last user closes it. What was registered before stays usable, but may
 * be registered again. */
unsigned dropin_epoch(void);

/* Defines `name`, a mutex that fork() takes, so that the child finds it free and its data whole. */
#define DROPIN_LOCK(name)                                                                          \
	static pthread_mutex_t name = PTHREAD_MUTEX_INITIALIZER;                                   \
	static void name##_take(void)                                                              \
	{                                                                                          \
		pthread_mutex_lock(&(name));                                                       \
	}                                                                                          \
	static void name##_drop(void)                                                              \
	{                                                                                          \
		pthread_mutex_unlock(&(name));                                                     \
	}                                                                                          \
	__attribute__((constructor)) static void name##_watch_forks(void)                          \
	{                                                                                          \
		pthread_atfork(name##_take, name##_drop, name##_drop);                             \
	}

/* parameters.c */

/* Where the program wants the log, to be closed unless it is stderr; NULL if it wants none. */
FILE *parameters_open_log(bool wanted_anyway);

bool parameters_allow_compat(void);

/* stats.c */

enum stats_call {
	STATS_PLAIN,
	STATS_VECTOR,
	STATS_BATCH_ENTRY,
};

/* A transfer that is being counted. */
struct stats_transfer {
	uint64_t start_ns; /* 0 if statistics are off */
	enum stats_call call;
	enum gnv_direction direction;
	int gpu; /* or -1 */
	bool on_ssd;
};

struct handle;

/* Only the first may call CUDA. `handle` may be NULL, and `result` is a count or negative. */
struct stats_transfer stats_begin(enum stats_call call, enum gnv_direction direction,
				  const struct handle *handle, const void *buf);
void stats_end(const struct stats_transfer *transfer, off_t off, ssize_t result);

/* Counts another call in the member of that name, and returns its status. */
#define STATS_COUNT(member, status) stats_count(offsetof(struct dropin_stats_1, member), status)
struct dropin_status stats_count(size_t member_off, struct dropin_status status);

void stats_count_submission(uint64_t start_ns, const struct gnv_io *ios, unsigned count, bool ok);

/* With a `len_bytes` of 0 it is a deregistration. */
void stats_count_buffer(const void *base, size_t len_bytes, bool ok);

/* handle.c */

/* Gives a reference to a registered handle, ready for a transfer of `buf`; or NULL. */
struct handle *handle_get(const void *name, const void *buf);

/* The same for a handle that is not yet prepared for streams. From now on it counts as prepared,
 * and so do the others of its volume. */
struct handle *handle_get_unprepared(void);

gnv_file *handle_file(const struct handle *handle);
bool handle_is_on_ssd(const struct handle *handle);
void handle_put(struct handle *handle);

/* transfer.c: cuFileRead() or cuFileWrite(). */
ssize_t transfer(enum gnv_direction direction, const void *name, void *base, size_t n, off_t off,
		 off_t buf_off);

/* buffer.c: if `ptr` is in a registered buffer that has no volume yet, gives it to the file's. */
void buffer_attach(gnv_file *file, const void *ptr);

#endif
