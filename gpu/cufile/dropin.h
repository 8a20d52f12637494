/* What the files of libcufile.so share. They use libgpunvme only through gpunvme.h.
 *
 * Each has at most one lock, and calls none of the others while it holds it. */
#ifndef GPU_CUFILE_DROPIN_H
#define GPU_CUFILE_DROPIN_H

#include <errno.h>
#include <pthread.h>

#include "gpu/cufile/api.h"
#include "gpunvme.h"

#define DROPIN_OK ((struct dropin_status){ 0, 0 })

/* driver.c */

/* Prints a line, if GPUNVME_CUFILE_LOG asks for it. */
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

/* handle.c */

struct handle;

/* Gives a reference to a registered handle, ready for a transfer of `buf`; or NULL. */
struct handle *handle_get(const void *name, const void *buf);

/* The same for a handle that is not yet prepared for streams. From now on it counts as prepared,
 * and so do the others of its volume. */
struct handle *handle_get_unprepared(void);

gnv_file *handle_file(const struct handle *handle);
void handle_put(struct handle *handle);

/* transfer.c: cuFileRead() or cuFileWrite(). */
ssize_t transfer(enum gnv_direction direction, const void *name, void *base, size_t n, off_t off,
		 off_t buf_off);

/* buffer.c: if `ptr` is in a registered buffer that has no volume yet, gives it to the file's. */
void buffer_attach(gnv_file *file, const void *ptr);

/* linger.c: keeps the queues of the file's volume for a moment after the file has been closed. */
void linger(gnv_file *file, dev_t volume);

#endif
