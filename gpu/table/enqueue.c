/* gnv_table_enqueue(): checks a lookup, and launches its kernel. */
#include "gpu/table/device.h"

#define BLOCK_WARPS 4U
#define MAX_BLOCKS 1024U
/* A warp checks and copies its rows one after another, so a few rows get a warp each. */
#define LEAST_WARPS 256U

static void rebase(void *device)
{
	table_device_rebase(device); /* a failure turns the cache off */
}

/* On `local` no daemon tells of changes, so with a cache the graph must have the host check. */
static int prepare_for_replays(struct table_device *device, cuda_stream stream)
{
	const uint32_t *nchanges = device->table->files[0]->session->nchanges;
	int err = table_device_reserve(device);

	if (!err && !device->keeper.started)
		err = keeper_start(&device->keeper, nchanges, table_device_keep, device,
				   &device->nchanges);
	if (!err && device->is_local && device->table->cache.nsets)
		err = CUDA(cuLaunchHostFunc, stream, rebase, device);
	return err;
}

static int launch(struct table_device *device, const struct table_rows *rows, cuda_stream stream)
{
	struct table_lookup lookup = device->lookup;
	void *args[] = { &lookup };
	uint64_t nblocks;
	int captured = 0, err = CUDA(cuStreamIsCapturing, stream, &captured);

	pthread_mutex_lock(&device->lock);
	err = err ?: table_device_catch_up(device);
	if (!err && captured && rows->count) {
		err = prepare_for_replays(device, stream);
		lookup.nchanges = device->nchanges;
	}
	pthread_mutex_unlock(&device->lock);
	if (err || !rows->count)
		return err;
	lookup.indices = rows->indices;
	lookup.index_bytes = (uint32_t)rows->index_bytes;
	lookup.nindices = rows->count;
	lookup.dst = rows->buf;
	lookup.warp_rows = (uint32_t)MIN(div_round_up(rows->count, LEAST_WARPS), 32);
	nblocks = div_round_up(rows->count, (uint64_t)lookup.warp_rows * BLOCK_WARPS);
	return CUDA(cuLaunchKernel, device->kernel, (unsigned)MIN(nblocks, MAX_BLOCKS), 1, 1,
		    32 * BLOCK_WARPS, 1, 1, 0, stream, args, NULL);
}

int gnv_table_enqueue(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		      void *dst, struct CUstream_st *stream)
{
	const struct table_rows rows = { indices, index_bytes, nindices, dst };
	struct table_device *device;
	cuda_context context;
	int err = table_begin(table, &rows);

	if (err)
		return err;
	/* Every context has a default stream, so there the memory says which is meant. */
	context = stream <= CUDA_THREAD_STREAM && dst ? cuda_identify(dst, 0).context : NULL;
	err = context ? 0 : cuda_stream_context(stream, &context);
	err = err ?: cuda_enter(context);
	if (err)
		return err;
	if (nindices)
		err = cuda_check_reach(indices, nindices * index_bytes, false, "the indices")
			      ?: cuda_check_reach(dst, nindices * table->cache.row_bytes, true,
						  "the destination");
	err = err ?: table_device_get(table, context, &device) ?: launch(device, &rows, stream);
	cuda_leave();
	return err;
}
