/* The cuFileBatchIO*() calls. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "gpu/cufile/dropin.h"

struct batch {
	gnv_batch *entries;
	unsigned capacity;
	atomic_bool canceled; /* since the last submission */
};

struct dropin_status cuFileBatchIOSetUp(void **out, unsigned capacity)
{
	struct batch *batch;

	if (!out || !capacity)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL,
				     "no place for the result, or a size of 0");
	batch = calloc(1, sizeof(*batch));
	if (!batch || gnv_batch_create(&batch->entries)) {
		free(batch);
		return dropin_refuse(__func__, DROPIN_INTERNAL, ENOMEM, "out of memory");
	}
	batch->capacity = capacity;
	*out = batch;
	return DROPIN_OK;
}

static struct dropin_status refuse_submission(int code, int err, const char *why)
{
	return dropin_refuse("cuFileBatchIOSubmit", code, err, why);
}

static struct dropin_status convert(const struct dropin_entry *entry, struct gnv_io *io,
				    struct handle **handle)
{
	void *buf = (void *)((uintptr_t)entry->base + (uintptr_t)entry->buf_off);

	if (entry->mode != DROPIN_MODE_BATCH ||
	    (entry->direction != DROPIN_READ && entry->direction != DROPIN_WRITE))
		return refuse_submission(DROPIN_BAD_VALUE, EINVAL, "an unknown mode or opcode");
	if ((!entry->base && entry->n) || entry->off < 0 || entry->buf_off < 0)
		return refuse_submission(DROPIN_BAD_VALUE, EINVAL,
					 "a NULL buffer, or a negative offset");
	*handle = handle_get(entry->handle, buf);
	if (!*handle)
		return refuse_submission(DROPIN_NO_HANDLE, EBADF, "no such handle");
	*io = (struct gnv_io){
		.file = handle_file(*handle),
		.buf = buf,
		.n = entry->n,
		.off = entry->off,
		.cookie = entry->cookie,
		.direction = entry->direction == DROPIN_READ ? GNV_READ : GNV_WRITE,
	};
	return DROPIN_OK;
}

/* Clients submit again after a cancel without taking its events, and would count those as new. */
static void drop_canceled(struct batch *batch)
{
	struct gnv_event events[64];

	if (atomic_exchange(&batch->canceled, false))
		while (gnv_batch_wait(batch->entries, events, 1, ARRAY_SIZE(events), -1) > 0)
			;
}

static struct dropin_status submit(struct batch *batch, const struct dropin_entry *entries,
				   unsigned count, struct gnv_io *ios, struct handle **handles)
{
	int err;

	for (unsigned i = 0; i < count; i++) {
		struct dropin_status status = convert(&entries[i], &ios[i], &handles[i]);

		if (status.code)
			return status;
	}
	drop_canceled(batch);
	err = gnv_batch_submit(batch->entries, ios, count);
	return err ? refuse_submission(DROPIN_SUBMIT_FAILED, -err, gnv_last_error()) : DROPIN_OK;
}

struct dropin_status cuFileBatchIOSubmit(void *name, unsigned count, struct dropin_entry *entries,
					 unsigned flags)
{
	struct batch *batch = name;
	struct dropin_status status;
	struct handle **handles;
	struct gnv_io *ios;

	(void)flags;
	if (!batch || !entries || !count || count > batch->capacity)
		return refuse_submission(DROPIN_BAD_VALUE, EINVAL,
					 "a NULL argument, no entries, or more than were set up");
	ios = calloc(count, sizeof(*ios));
	handles = calloc(count, sizeof(*handles));
	status = ios && handles ? submit(batch, entries, count, ios, handles)
				: refuse_submission(DROPIN_INTERNAL, ENOMEM, "out of memory");
	for (unsigned i = 0; handles && i < count; i++)
		handle_put(handles[i]);
	free(handles);
	free(ios);
	return status;
}

static struct dropin_event convert_event(const struct gnv_event *event)
{
	if (event->result >= 0)
		return (struct dropin_event){ event->cookie, DROPIN_COMPLETE, event->result };
	if (event->result == -ECANCELED)
		return (struct dropin_event){ event->cookie, DROPIN_CANCELED, 0 };
	dropin_log("an entry of a batch failed: %s", strerror((int)-event->result));
	return (struct dropin_event){ event->cookie, DROPIN_FAILED, event->result };
}

static int64_t timeout_ns(const struct timespec *timeout)
{
	if (!timeout || timeout->tv_sec >= INT32_MAX)
		return -1;
	return MAX(timeout->tv_sec * (int64_t)NS_PER_S + timeout->tv_nsec, 0);
}

/* Some clients treat *count as a result only, and leave it 0. They have room for `least`. */
struct dropin_status cuFileBatchIOGetStatus(void *name, unsigned least, unsigned *count,
					    struct dropin_event *out, struct timespec *timeout)
{
	struct batch *batch = name;
	struct gnv_event *events;
	ssize_t ntaken;
	size_t most;

	if (!batch || !count || !out || (timeout && timeout->tv_sec < 0))
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL,
				     "a NULL argument, or a negative timeout");
	most = MAX(least, MIN(*count, batch->capacity));
	*count = 0;
	events = malloc((most + 1) * sizeof(*events));
	if (!events)
		return dropin_refuse(__func__, DROPIN_INTERNAL, ENOMEM, "out of memory");
	ntaken = gnv_batch_wait(batch->entries, events, least, most, timeout_ns(timeout));
	for (; *count < ntaken; ++*count)
		out[*count] = convert_event(&events[*count]);
	free(events);
	return ntaken < 0
		       ? dropin_refuse(__func__, DROPIN_BAD_VALUE, (int)-ntaken, gnv_last_error())
		       : DROPIN_OK;
}

struct dropin_status cuFileBatchIOCancel(void *name)
{
	struct batch *batch = name;
	int err = gnv_batch_cancel(batch ? batch->entries : NULL);

	if (err || !batch)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, -err, gnv_last_error());
	batch->canceled = true;
	return DROPIN_OK;
}

void cuFileBatchIODestroy(void *name)
{
	struct batch *batch = name;
	int err = batch ? gnv_batch_finish(batch->entries) : 0;

	if (err && err != -ECANCELED)
		dropin_log("the first failure in a batch: %s", gnv_last_error());
	free(batch);
}
