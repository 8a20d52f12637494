/* A read that waits: from the view's cache if it has one, and otherwise from the controller. */
#ifndef GPUNVME_READ_H
#define GPUNVME_READ_H

#include "cache.h"
#include "fetch.h"

/* Makes a request of what lies within the file, or an empty one and a fault. */
GNV_INLINE uint32_t gnv_read_begin(const struct gnv_file_state *file, void *dst, uint64_t len_bytes,
				   int64_t off_bytes, struct gnv_request *request)
{
	uint32_t fault = off_bytes < 0 ? (uint32_t)GNV_FAULT_NEGATIVE : file->read_fault;

	if (!fault && len_bytes && (uint64_t)off_bytes < file->start_bytes)
		fault = GNV_FAULT_BEFORE;
	fault = fault ? fault : gnv_cipher_fault(file);
	len_bytes = fault ? 0 : gnv_map_clamp(&file->map, (uint64_t)off_bytes, len_bytes);
	*request = { file, (uint8_t *)dst, (uint64_t)off_bytes, len_bytes, 0 };
	return fault;
}

/* Of the lanes whose next block is this one's, the bit of the one that deals with the cache. */
GNV_INLINE uint32_t gnv_read_pinner(uint32_t warp, const struct gnv_request *request)
{
	uint64_t block = request->len_bytes ? gnv_request_block(request) : UINT64_MAX;

	return gnv_lowest_bit(gnv_group_match(warp, block));
}

/* Pins a line for the next block of each lane that is a pinner. Returns it, or GNV_NONE; and makes
 * `fill` the read that the line needs, which is empty unless this lane has missed. */
GNV_INLINE uint32_t gnv_read_pin(uint32_t warp, const struct gnv_request *request,
				 struct gnv_request *fill)
{
	const struct gnv_cache *cache = &request->file->view->cache;
	uint32_t line = GNV_NONE;

	if (gnv_read_pinner(warp, request) == 1U << gnv_lane() && request->len_bytes)
		line = gnv_cache_pin(cache, gnv_request_block(request));
	fill->len_bytes = 0;
	if (line != GNV_NONE && line & GNV_CACHE_MISS) {
		fill->buf = gnv_cache_bytes(cache, line);
		fill->off_bytes -= fill->off_bytes % GNV_BLOCK_BYTES;
		fill->len_bytes = gnv_map_clamp(&fill->file->map, fill->off_bytes, GNV_BLOCK_BYTES);
	}
	return line;
}

/* Copies from the lines of gnv_read_pin(), whose fills ended with `fault`, and unpins them. */
GNV_INLINE uint32_t gnv_read_lines(uint32_t warp, bool together, uint32_t own_line, uint32_t fault,
				   struct gnv_request *request)
{
	const struct gnv_view_state *view = request->file->view;
	const struct gnv_round all = { &view->ports[gnv_warp_number() % view->nports], warp, warp };
	bool missed = own_line != GNV_NONE && own_line & GNV_CACHE_MISS;
	struct gnv_job job = { request->file, request->buf, NULL, NULL, request->off_bytes, 0, 0 };
	uint32_t pinner, line;

	if (missed)
		gnv_cache_filled(&view->cache, own_line, !fault);
	pinner = gnv_read_pinner(warp, request);
	line = gnv_group_read(warp, pinner, own_line);
	fault = gnv_group_read(warp, pinner, fault);
	if (line != GNV_NONE && !fault) {
		job.blocks = gnv_cache_bytes(&view->cache, line);
		job.len_bytes = gnv_request_front(request, 1);
	}
	gnv_group_stage(warp, together, GNV_STAGE_CACHED, job);
	if (own_line != GNV_NONE)
		gnv_cache_unpin(&view->cache, own_line);
	gnv_request_advance(request, job.len_bytes);
	gnv_round_count(&all, GNV_CACHE_MISSES, missed);
	gnv_round_count(&all, GNV_CACHE_HITS, job.len_bytes && !missed);
	if (!gnv_group_ballot(warp, line != GNV_NONE))
		__nanosleep(GNV_NAP_COMMAND_NS);
	return fault;
}

/* Reads each lane's request, which it leaves empty at its end, and returns its fault. */
GNV_INLINE uint32_t gnv_read_request(uint32_t warp, bool together, struct gnv_request *request)
{
	uint32_t fault = 0;

	gnv_keep_in_memory(request);
	gnv_keep_in_memory(&warp);
	gnv_keep_in_memory(&fault);
	warp = gnv_group_match(warp, (uintptr_t)request->file->view);
	for (;;) {
		struct gnv_request fetch = *request;
		uint32_t line = GNV_NONE, fetched;

		gnv_keep_in_memory(&line);
		if (gnv_view_has_cache(request->file->view)) {
			fault = gnv_request_check(request, fault);
			if (!gnv_group_ballot(warp, request->len_bytes != 0))
				return fault;
			line = gnv_read_pin(warp, request, &fetch);
		}
		fetched = gnv_fetch(warp, together, fetch);
		if (!gnv_view_has_cache(request->file->view)) {
			gnv_request_advance(request, request->len_bytes);
			return fetched;
		}
		fault |= gnv_read_lines(warp, together, line, fetched, request);
	}
}

#endif
