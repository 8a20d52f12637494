/* Keeps a view of a table up to date under kernels that may start at any time. */
#include "gpu/table/device.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/backoff.h"
#include "gpu/view/view.h"

#define ALIGN_BYTES 256U

static int wait_for(struct table_device *device, int err)
{
	return err ?: CUDA(cuStreamSynchronize, device->stream);
}

static int read_tally(struct table_device *device, struct table_tally *tally)
{
	return wait_for(device, CUDA(cuMemcpyDtoHAsync_v2, tally, (uintptr_t)device->lookup.tally,
				     sizeof(*tally), device->stream));
}

static struct table_snapshot *current(struct table_device *device)
{
	return &device->board->snapshots[device->board->current];
}

/* Releases a snapshot's leases. Its kernels' errors are on the board, so this reports none. */
static void rest(struct table_device *device, uint32_t slot)
{
	struct table_snapshot *snapshot = &device->board->snapshots[slot];
	struct diag before = *error_diag();

	if (snapshot->view.owner)
		view_rest(snapshot->view, device->stream);
	snapshot->view = (gnv_view){ 0 };
	*error_diag() = before;
}

/* Warps that start from now on use `view`. This waits only for those that are running. */
static int turn_to(struct table_device *device, gnv_view view, uint64_t base)
{
	struct table_board *board = device->board;
	uint32_t old = board->current;
	struct table_tally tally;
	int err;

	rest(device, !old); /* if the context failed in the last turn */
	board->snapshots[!old].view = view;
	board->snapshots[!old].base = base;
	/* The turn before the count is read; pairs with table_enter(). */
	__atomic_store_n(&board->current, !old, __ATOMIC_SEQ_CST);
	for (uint64_t since_ns = now_ns();
	     !(err = read_tally(device, &tally)) && tally.nusers[old];)
		backoff(since_ns);
	if (!err)
		rest(device, old);
	return err;
}

static int enter(const struct table_device *device)
{
	if (!memory_is_intact(&device->memory))
		return fail(-EIO, "the table's CUDA context has failed or been reset");
	return cuda_enter(device->context);
}

static int close_board(struct table_device *device)
{
	int err;

	if (!current(device)->view.owner)
		return 0;
	err = enter(device);
	if (err)
		return err;
	err = turn_to(device, (gnv_view){ 0 }, ROW_CACHE_OFF);
	cuda_leave();
	return err;
}

static int take_view(struct table_device *device, uint64_t epoch)
{
	const gnv_table *table = device->table;
	uint64_t base = device->is_local ? ROW_CACHE_OFF : table_base(table, epoch);
	uint32_t idle = !device->board->current;
	int err = enter(device);

	if (err)
		return err;
	rest(device, idle);
	err = view_renew(table->files, table->nfiles, &device->views[idle]);
	if (!err) {
		device->epoch = epoch;
		err = turn_to(device, device->views[idle], base);
	}
	cuda_leave();
	return err;
}

int table_device_reserve(struct table_device *device)
{
	gnv_view *idle = &device->views[!device->board->current];

	if (device->is_local || idle->owner)
		return 0;
	return view_renew(device->table->files, device->table->nfiles, idle)
		       ?: view_rest(*idle, device->stream);
}

int table_device_rebase(struct table_device *device)
{
	struct table_snapshot *snapshots = device->board->snapshots;
	uint64_t epoch;
	int err;

	if (!device->table->cache.nsets)
		return 0;
	pthread_mutex_lock(&device->board_lock);
	err = watch_look(&device->table->watch, &epoch);
	snapshots[0].base = snapshots[1].base =
		err ? ROW_CACHE_OFF : table_base(device->table, epoch);
	pthread_mutex_unlock(&device->board_lock);
	return err;
}

int table_device_catch_up(struct table_device *device)
{
	const uint32_t *count = device->table->files[0]->session->nchanges;
	uint32_t nchanges = count ? __atomic_load_n(count, __ATOMIC_SEQ_CST) : 0;
	uint64_t epoch = 0;
	int err = device->is_local ? 0 : watch_look(&device->table->watch, &epoch);

	/* The old view must end first, or the new one would share its dead queues. */
	if (!err && gnv_load_acquire(&device->board->timed_out)) {
		err = close_board(device);
		gnv_store_release(&device->board->timed_out, 0);
	}
	if (!err && (!current(device)->view.owner || epoch != device->epoch))
		err = take_view(device, epoch);
	if (!err && device->is_local)
		err = table_device_rebase(device);
	if (err)
		close_board(device);
	gnv_store_release(&device->board->nchanges, nchanges);
	return err;
}

void table_device_keep(void *arg)
{
	struct table_device *device = arg;

	pthread_mutex_lock(&device->lock);
	if (device->keeper.started)
		table_device_catch_up(device);
	pthread_mutex_unlock(&device->lock);
}

static int make_board(struct table_device *device)
{
	uint8_t *address;
	int err = memory_pinned_create(&device->pinned, sizeof(*device->board))
			  ?: memory_kernel_address(&device->pinned, &address);

	if (err)
		return err;
	device->board = (struct table_board *)device->pinned.ptr;
	device->board->snapshots[0].base = ROW_CACHE_OFF;
	device->lookup.board = (struct table_board *)address;
	return 0;
}

static int make_memory(struct table_device *device)
{
	const gnv_table *table = device->table;
	struct table_lookup *lookup = &device->lookup;
	size_t parts_bytes = table->nparts * sizeof(*table->parts);
	size_t cache_at = ALIGN_BYTES + round_up(parts_bytes, ALIGN_BYTES);
	int err = memory_device_create(&device->memory, cache_at + table_cache_bytes(table), false);
	uint8_t *base = device->memory.ptr;

	if (err)
		return fail(err, "no room on the GPU for a cache of %zu bytes: %s",
			    table_cache_bytes(table), error_diag()->text);
	lookup->tally = (struct table_tally *)base;
	lookup->parts = (struct table_part *)(base + ALIGN_BYTES);
	lookup->nparts = table->nparts;
	lookup->nrows = table->nrows;
	lookup->cache = table_cache_at(table, base + cache_at);
	lookup->timeout_ns = table->files[0]->settings.timeout_ms * NS_PER_MS;
	err = CUDA(cuMemsetD8Async, (uintptr_t)base, 0, (size_t)(lookup->cache.lines - base),
		   device->stream);
	return wait_for(device, err
					?: CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)lookup->parts,
						table->parts, parts_bytes, device->stream));
}

static int find_kernel(struct table_device *device)
{
	struct gpu *gpu = current(device)->view.owner->route.channel->gpu;
	int err;

	device->session = gpu->session;
	session_hold(device->session);
	pthread_mutex_lock(&gpu->session->gpu_lock);
	err = gpu_load_kernels(gpu);
	device->kernel = gpu->table_kernel;
	pthread_mutex_unlock(&gpu->session->gpu_lock);
	return err;
}

/* Replayed kernels read one connection's count of changes. */
static int check_files(const gnv_table *table)
{
	for (size_t i = 0; i < table->nfiles; i++) {
		int err = file_attach(table->files[i]);

		if (err)
			return err;
		if (table->files[i]->session != table->files[0]->session)
			return fail(-EXDEV, "a GPU can read a table only if its files are all on "
					    "one volume, or all on none");
	}
	return 0;
}

static int create(gnv_table *table, cuda_context context, struct table_device **out)
{
	struct table_device *device = malloc(sizeof(*device));
	int err;

	if (!device)
		return fail_errno(-ENOMEM, "cannot set the table up on the GPU");
	*device = (struct table_device){
		.next = table->devices,
		.table = table,
		.context = context,
		.is_local = table->files[0]->session->path == PATH_LOCAL,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.board_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	err = CUDA(cuStreamCreate, &device->stream, CUDA_NON_BLOCKING);
	err = err ?: make_board(device) ?: make_memory(device);
	err = err ?: table_device_catch_up(device) ?: find_kernel(device);
	if (err)
		table_device_destroy(device);
	else
		table->devices = *out = device;
	return err;
}

static struct table_device *find(const gnv_table *table, cuda_context context)
{
	struct table_device *device = table->devices;

	while (device && (device->context != context || !memory_is_intact(&device->memory)))
		device = device->next;
	return device;
}

int table_device_get(gnv_table *table, cuda_context context, struct table_device **out)
{
	int err = 0;

	if ((*out = find(table, context)))
		return 0;
	pthread_mutex_lock(&table->devices_lock);
	if (!(*out = find(table, context)))
		err = check_files(table) ?: create(table, context, out);
	pthread_mutex_unlock(&table->devices_lock);
	return err;
}

static uint32_t take_flag(uint32_t *flag)
{
	return gnv_load_relaxed(flag) ? __atomic_exchange_n(flag, 0, __ATOMIC_ACQ_REL) : 0;
}

static const char *cause_of(uint32_t error)
{
	switch (error) {
	case EIO:
		return "met a media error or a wrong checksum";
	case ETIMEDOUT:
		return "timed out: the controller stopped answering";
	case ENODATA:
		return "found a file of the table cut short";
	case ESTALE:
		return "could get no view of the table's latest contents";
	default:
		return "failed";
	}
}

int table_device_report(struct table_device *device)
{
	uint32_t error = take_flag(&device->board->error);

	if (error)
		return fail(-(int)error, "an earlier lookup on the GPU %s; those rows are poisoned",
			    cause_of(error));
	if (!take_flag(&device->board->met_bad_index))
		return 0;
	return fail(-ERANGE,
		    "index %" PRId64 ", in an earlier lookup on the GPU, is outside the table's "
		    "%" PRIu64 " rows; its row is poisoned",
		    device->board->bad_index, device->table->nrows);
}

int table_device_count(struct table_device *device, struct gnv_table_stats *sum)
{
	struct gnv_stats view = { .size = sizeof(view) };
	struct table_tally tally = { 0 };
	int err;

	if (!memory_is_intact(&device->memory))
		return 0;
	err = cuda_enter(device->context);
	if (err)
		return err;
	pthread_mutex_lock(&device->lock);
	err = read_tally(device, &tally);
	if (!err && current(device)->view.owner)
		err = gnv_view_get_stats(current(device)->view, &view);
	pthread_mutex_unlock(&device->lock);
	cuda_leave();
	sum->commands += view.commands;
	sum->cache_hits += tally.hits;
	sum->cache_misses += tally.misses;
	return err;
}

int table_device_destroy(struct table_device *device)
{
	bool was_reset = !memory_is_intact(&device->memory); /* which took the stream along */
	int err = 0;

	keeper_stop(&device->keeper);
	memory_destroy(&device->memory); /* cuMemFree() waits for the kernels */
	keeper_destroy(&device->keeper);
	for (uint32_t slot = 0; slot < ARRAY_SIZE(device->views); slot++) {
		if (device->views[slot].owner) {
			rest(device, slot);
			view_destroy(device->views[slot].owner);
		}
	}
	if (device->board)
		err = table_device_report(device);
	if (device->stream && !was_reset)
		CUDA_RESULT(cuStreamDestroy_v2, device->stream);
	memory_destroy(&device->pinned);
	if (device->session)
		session_release(device->session);
	free(device);
	return err;
}
