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

/* An entry's cookie, from its submission until its event is taken. */
struct started {
	void *cookie;
	off_t off;
	struct stats_transfer counted;
};

static struct dropin_status set_up(const char *call, void **out, unsigned capacity)
{
	struct batch *batch;

	if (!out || !capacity)
		return dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL,
				     "no place for the result, or a size of 0");
	batch = calloc(1, sizeof(*batch));
	if (!batch || gnv_batch_create(&batch->entries)) {
		free(batch);
		return dropin_refuse(call, DROPIN_INTERNAL, ENOMEM, "out of memory");
	}
	batch->capacity = capacity;
	*out = batch;
	return DROPIN_OK;
}

struct dropin_status cuFileBatchIOSetUp(void **out, unsigned capacity)
{
	return STATS_COUNT(batches_made, set_up(__func__, out, capacity));
}

static struct dropin_status refuse_submission(int code, int err, const char *why)
{
	return dropin_refuse("cuFileBatchIOSubmit", code, err, why);
}

static struct dropin_status convert(const struct dropin_entry *entry, struct gnv_io *io,
				    struct handle **handle)
{
	void *buf = (void *)((uintptr_t)entry->base + (uintptr_t)entry->buf_off);
	struct started *started;

	if (entry->mode != DROPIN_MODE_BATCH ||
	    (entry->direction != DROPIN_READ && entry->direction != DROPIN_WRITE))
		return refuse_submission(DROPIN_BAD_VALUE, EINVAL, "an unknown mode or opcode");
	if ((!entry->base && entry->n) || entry->off < 0 || entry->buf_off < 0)
		return refuse_submission(DROPIN_BAD_VALUE, EINVAL,
					 "a NULL buffer, or a negative offset");
	*handle = handle_get(entry->handle, buf);
	if (!*handle)
		return refuse_submission(DROPIN_NO_HANDLE, EBADF, "no such handle");
	started = malloc(sizeof(*started));
	if (!started)
		return refuse_submission(DROPIN_INTERNAL, ENOMEM, "out of memory");
	*io = (struct gnv_io){
		.file = handle_file(*handle),
		.buf = buf,
		.n = entry->n,
		.off = entry->off,
		.cookie = started,
		.direction = entry->direction == DROPIN_READ ? GNV_READ : GNV_WRITE,
	};
	*started = (struct started){ entry->cookie, entry->off,
				     stats_begin(STATS_BATCH_ENTRY, io->direction, *handle, buf) };
	return DROPIN_OK;
}

static struct dropin_event end_entry(const struct gnv_event *event)
{
	struct started *started = event->cookie;
	void *cookie = started->cookie;

	stats_end(&started->counted, started->off, event->result);
	free(started);
	if (event->result >= 0)
		return (struct dropin_event){ cookie, DROPIN_COMPLETE, event->result };
	if (event->result == -ECANCELED)
		return (struct dropin_event){ cookie, DROPIN_CANCELED, 0 };
	dropin_log("an entry of a batch failed: %s", strerror((int)-event->result));
	return (struct dropin_event){ cookie, DROPIN_FAILED, event->result };
}

/* Waits for every entry. */
static void drop_events(struct batch *batch)
{
	struct gnv_event event;

	while (gnv_batch_wait(batch->entries, &event, 1, 1, -1) > 0)
		end_entry(&event);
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
	/* Clients submit again without taking a cancel's events, and would count those as new. */
	if (atomic_exchange(&batch->canceled, false))
		drop_events(batch);
	err = gnv_batch_submit(batch->entries, ios, count);
	return err ? refuse_submission(DROPIN_SUBMIT_FAILED, -err, gnv_last_error()) : DROPIN_OK;
}

struct dropin_status cuFileBatchIOSubmit(void *name, unsigned count, struct dropin_entry *entries,
					 unsigned flags)
{
	uint64_t start_ns = now_ns();
	struct batch *batch = name;
	struct dropin_status status;
	struct handle **handles;
	struct gnv_io *ios;

	(void)flags;
	if (!batch || !entries || !count || count > batch->capacity)
		return STATS_COUNT(
			submissions,
			refuse_submission(DROPIN_BAD_VALUE, EINVAL,
					  "a NULL argument, no entries, or more than were set up"));
	ios = calloc(count, sizeof(*ios));
	handles = calloc(count, sizeof(*handles));
	status = ios && handles ? submit(batch, entries, count, ios, handles)
				: refuse_submission(DROPIN_INTERNAL, ENOMEM, "out of memory");
	stats_count_submission(start_ns, ios, count, !status.code);
	for (unsigned i = 0; ios && handles && i < count; i++) {
		handle_put(handles[i]);
		if (status.code)
			free(ios[i].cookie);
	}
	free(handles);
	free(ios);
	return status;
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
		out[*count] = end_entry(&events[*count]);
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
		return STATS_COUNT(
			cancels, dropin_refuse(__func__, DROPIN_BAD_VALUE, -err, gnv_last_error()));
	batch->canceled = true;
	return STATS_COUNT(cancels, DROPIN_OK);
}

void cuFileBatchIODestroy(void *name)
{
	struct batch *batch = name;
	int err;

	if (!batch)
		return;
	drop_events(batch);
	err = gnv_batch_finish(batch->entries);
	STATS_COUNT(batches_ended, DROPIN_OK);
	if (err && err != -ECANCELED)
		dropin_log("the first failure in a batch: %s", gnv_last_error());
	free(batch);
}
