/* The kernel of gnv_table_enqueue(). A lane looks one row up, and its warp copies it. */
#ifndef GPU_TABLE_KERNEL_CUH
#define GPU_TABLE_KERNEL_CUH

#include "gpu/table/lookup.h"
#include "gpunvme_device.cuh"

#define TABLE_NAP_NS 20000U
#define TABLE_NO_SNAPSHOT 2U

struct __align__(16) table_chunk
{
	uint64_t words[2];
};

template <class Word> GNV_INLINE void table_copy_as(uint64_t dst, uint64_t src, uint64_t len_bytes)
{
	GNV_ROLLED
	for (uint64_t i = gnv_lane(); i < len_bytes / sizeof(Word); i += 32)
		((Word *)dst)[i] = ((const Word *)src)[i];
}

/* The warp copies a row for each lane that `wants`. It is ordered with what each lane does before
 * and after, and so with the fences of the lane that owns the row. */
GNV_INLINE void table_copy_rows(bool wants, uint8_t *dst, const uint8_t *src, uint64_t row_bytes)
{
	__syncwarp();
	for (uint32_t left = __ballot_sync(GNV_FULL_WARP, wants); left; left &= left - 1) {
		uint64_t to = gnv_group_read_64(GNV_FULL_WARP, left, (uintptr_t)dst);
		uint64_t from = gnv_group_read_64(GNV_FULL_WARP, left, (uintptr_t)src);

		if (!((to | from | row_bytes) % sizeof(table_chunk)))
			table_copy_as<table_chunk>(to, from, row_bytes);
		else if (!((to | from | row_bytes) % sizeof(uint32_t)))
			table_copy_as<uint32_t>(to, from, row_bytes);
		else
			table_copy_as<uint8_t>(to, from, row_bytes);
	}
	__syncwarp();
}

/* No host code runs when a graph is replayed. If the daemon has told of a change meanwhile, this
 * waits for the table's keeper thread to look into it. */
GNV_INLINE bool table_await_keeper(const table_lookup &lookup)
{
	uint32_t nchanges = gnv_load_acquire_system(lookup.nchanges);
	uint64_t deadline_ns = gnv_now_ns() + lookup.timeout_ns;

	while ((int32_t)(gnv_load_acquire_system(&lookup.board->nchanges) - nchanges) < 0) {
		if (gnv_now_ns() > deadline_ns)
			return false;
		__nanosleep(TABLE_NAP_NS);
	}
	return true;
}

/* Counts the warp among the users of the current snapshot, and returns which that is. */
GNV_INLINE uint32_t table_enter(const table_lookup &lookup)
{
	if (lookup.nchanges && !table_await_keeper(lookup))
		return TABLE_NO_SNAPSHOT;
	for (;;) {
		uint32_t slot = gnv_load_acquire_system(&lookup.board->current);

		atomicAdd(&lookup.tally->nusers[slot], 1U);
		__threadfence_system(); /* the count before the second look; pairs with turn_to() */
		if (gnv_load_acquire_system(&lookup.board->current) == slot)
			return slot;
		atomicAdd(&lookup.tally->nusers[slot], ~0U);
	}
}

/* Plain stores, since an atomic may not cross PCIe. Any one of the errors will do. */
GNV_INLINE void table_fail(const table_lookup &lookup, int error, int64_t index, uint8_t *dst)
{
	table_board *board = lookup.board;

	memset(dst, TABLE_POISON, lookup.cache.row_bytes);
	if (error == ERANGE)
		board->bad_index = index;
	if (error == ETIMEDOUT)
		*(volatile uint32_t *)&board->timed_out = 1;
	__threadfence_system(); /* the index before its flag; pairs with table_device_report() */
	if (error == ERANGE)
		*(volatile uint32_t *)&board->met_bad_index = 1;
	else
		*(volatile uint32_t *)&board->error = (uint32_t)error;
}

/* Reads the row of each lane that `wants`, and returns an errno. */
GNV_INLINE int table_fetch(const table_lookup &lookup, gnv_view view, bool wants, uint64_t row,
			   uint8_t *dst)
{
	const table_part *part = table_part_of(lookup.parts, lookup.nparts, wants ? row : 0);
	uint64_t row_bytes = wants ? lookup.cache.row_bytes : 0;
	ssize_t result =
		gnv_gather_warp(gnv_view_file(view, part->file), dst, row_bytes,
				(off_t)(part->off_bytes + (row - part->first_row) * row_bytes));

	if (!wants || result == (ssize_t)lookup.cache.row_bytes)
		return 0;
	return result < 0 ? (int)-result : ENODATA;
}

/* The warp's rows from `first` on. */
GNV_INLINE void table_look_up(const table_lookup &lookup, gnv_view view, uint64_t base,
			      uint64_t first)
{
	const row_cache &cache = lookup.cache;
	uint64_t position = first + gnv_lane();
	bool mine = gnv_lane() < lookup.warp_rows && position < lookup.nindices;
	uint64_t row = mine ? table_index_at(lookup.indices, lookup.index_bytes, position) : 0;
	uint8_t *dst = lookup.dst + position * cache.row_bytes;
	int error = !mine ? 0 : row >= lookup.nrows ? ERANGE : view.state ? 0 : ESTALE;
	bool wants = mine && !error;
	row_line line = {};

	if (base != ROW_CACHE_OFF) {
		bool hit = wants && row_cache_find(&cache, base, row, &line);
		uint32_t nhits, nmisses;

		table_copy_rows(hit, dst, line.data, cache.row_bytes);
		hit = hit && row_line_confirm(&line);
		wants = wants && !hit;
		nhits = gnv_popcount(__ballot_sync(GNV_FULL_WARP, hit));
		nmisses = gnv_popcount(__ballot_sync(GNV_FULL_WARP, wants));
		if (!gnv_lane()) {
			atomicAdd(&lookup.tally->hits, (unsigned long long)nhits);
			atomicAdd(&lookup.tally->misses, (unsigned long long)nmisses);
		}
	}
	if (__ballot_sync(GNV_FULL_WARP, wants))
		error |= table_fetch(lookup, view, wants, row, dst);
	if (error)
		table_fail(lookup, error, (int64_t)row, dst);
	if (base != ROW_CACHE_OFF) {
		bool fills = wants && !error && row_cache_claim(&cache, base, row, &line);

		table_copy_rows(fills, line.data, dst, cache.row_bytes);
		if (fills)
			row_line_release(&line);
	}
}

/* For a grid of one dimension, of whole warps. */
GNV_INLINE void table_run(const table_lookup &lookup)
{
	uint64_t nwarps = (uint64_t)gridDim.x * blockDim.x / 32;
	uint64_t warp = ((uint64_t)blockIdx.x * blockDim.x + threadIdx.x) / 32;
	uint64_t state = 0, base = ROW_CACHE_OFF;
	uint32_t slot = gnv_lane() ? TABLE_NO_SNAPSHOT : table_enter(lookup);
	gnv_view view = {};

	if (slot != TABLE_NO_SNAPSHOT) {
		state = (uintptr_t)lookup.board->snapshots[slot].view.state;
		base = lookup.board->snapshots[slot].base;
	}
	__syncwarp();
	view.state = (const gnv_file_state *)gnv_group_read_64(GNV_FULL_WARP, 1, state);
	base = gnv_group_read_64(GNV_FULL_WARP, 1, base);
	for (uint64_t first = warp * lookup.warp_rows; first < lookup.nindices;
	     first += nwarps * lookup.warp_rows)
		table_look_up(lookup, view, base, first);
	__syncwarp();
	if (slot != TABLE_NO_SNAPSHOT) {
		__threadfence(); /* the view's last use before the count; pairs with turn_to() */
		atomicAdd(&lookup.tally->nusers[slot], ~0U);
	}
}

#endif
