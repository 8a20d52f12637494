/* Taking, entering and publishing leases, many at a time, on any path.
 *
 * A call tries every entry, and sets each one's `err`. It returns the first error, and leaves the
 * thread a message for it. No call uses CUDA, or takes a lock that is held while CUDA is used. */
#ifndef GPU_SESSION_LEASES_H
#define GPU_SESSION_LEASES_H

#include "gpu/session/lease.h"

/* Gives each want a reference, for lease_release(). Snapshots that are neighbours in the list and
 * have one source show one version of the file, up to 4,096 in a call, and may share a lease. */
int leases_take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		size_t count);

/* Gives leases that show the latest data, with no message where the file has not changed. Any
 * number of neighbours with one source see one version of the file. A map's size is good for
 * clamping its want's range, and is the file's if that range passes the end: ask for no bytes at
 * INT64_MAX. */
int leases_enter(struct session *session, struct lease_want *wants, size_t count);

/* Undoes that for any of the wants, once no command of theirs is out. It skips those that failed.
 */
void leases_leave(struct lease_want *wants, size_t count);

/* Whether no byte of a watch's file, nor its size, has changed since the watch was taken. */
bool lease_is_current(struct lease *watch, const struct source *source);

/* Neighbours with one source must ascend and not overlap, but may share blocks. On a volume they
 * become part of their file in one step, or all fail: with -E2BIG past a million runs of blocks. */
int leases_publish(struct session *session, struct lease_write *writes, size_t count);

#endif
