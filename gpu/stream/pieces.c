/* Cuts a job's runs into the pieces and parts that its kernel moves: see gpu/cuda/transfer.h. */
#include "gpu/stream/job.h"

#define WARP_ROUND_BYTES (2 * MIB) /* a warp copies its lanes' parts in turn */

struct cutter {
	const struct stream_job *job;
	struct transfer *transfer;
	const struct view_file *run;
	uint64_t len_bytes; /* of the pieces so far */
};

/* A lane's commands follow one another, so among short extents the parts are as short. */
static uint32_t choose_part_bytes(const struct stream_job *job)
{
	const struct view_counts *all = &job->plan.all;
	uint64_t nbreaks = all->nextents - MIN(all->nfiles, all->nextents);
	uint32_t nblocks = job->route.channel->shape.buffer_blocks;

	while (nblocks > 1 && nblocks * nbreaks > all->nblocks)
		nblocks /= 2;
	return nblocks * GNV_BLOCK_BYTES;
}

/* Parts meet where stripes do, so that one command moves each. */
static uint32_t phase_of(const struct cutter *cutter, uint64_t off_bytes)
{
	const struct gnv_map *map = &cutter->run->lease->map;
	uint64_t block = off_bytes / GNV_BLOCK_BYTES, skipped = 0;
	const struct gnv_extent *extent = map->nmembers > 1 ? gnv_map_find(map, block) : NULL;

	if (extent)
		skipped = (extent->block + block - extent->file_block) %
			  (cutter->transfer->part_bytes / GNV_BLOCK_BYTES);
	return (uint32_t)(skipped * GNV_BLOCK_BYTES + off_bytes % GNV_BLOCK_BYTES);
}

static void add_piece(struct cutter *cutter, size_t segment, uint64_t off_bytes, uint64_t end_bytes)
{
	const struct stream_job *job = cutter->job;
	const struct gnv_file_state *runs =
		view_state_part(&job->plan, stream_job_device(job, STREAM_VIEW), VIEW_FILES);
	struct transfer_piece *pieces = stream_job_host(job, STREAM_PIECES);
	struct transfer *transfer = cutter->transfer;
	uint32_t phase_bytes;

	if (off_bytes >= end_bytes)
		return;
	phase_bytes = phase_of(cutter, off_bytes);
	pieces[transfer->npieces++] = (struct transfer_piece){
		.run = runs + (cutter->run - job->plan.files),
		.segment = (struct transfer_segment *)stream_job_device(job, STREAM_SEGMENTS) +
			   segment,
		.off_bytes = off_bytes,
		.end_bytes = end_bytes,
		.first_part = transfer->nparts,
		.phase_bytes = phase_bytes,
		.file = job->segments[segment].file,
	};
	transfer->nparts += div_round_up(phase_bytes + end_bytes - off_bytes, transfer->part_bytes);
	cutter->len_bytes += end_bytes - off_bytes;
}

/* `i` is the run's first segment. */
static void cut_run(struct cutter *cutter, size_t i)
{
	const struct transfer_segment *segments = stream_job_host(cutter->job, STREAM_SEGMENTS);
	uint64_t end_bytes = cutter->run->end_bytes;

	for (uint64_t at = cutter->run->off_bytes, to; at < end_bytes; at = to) {
		while (segments[i].end_bytes <= at)
			i++;
		to = MIN(segments[i].end_bytes, end_bytes);
		if (to < end_bytes)
			to = round_down(to, GNV_BLOCK_BYTES);
		if (to <= at) /* a seam */
			to = MIN(round_down(at, GNV_BLOCK_BYTES) + GNV_BLOCK_BYTES, end_bytes);
		add_piece(cutter, i, at, to);
	}
}

void stream_pieces_pack(const struct stream_job *job, struct transfer *transfer)
{
	struct transfer_segment *segments = stream_job_host(job, STREAM_SEGMENTS);
	struct cutter cutter = { job, transfer, NULL, 0 };

	for (size_t i = 0; i < job->nsegments; i++) {
		const struct gnv_segment *given = &job->segments[i];

		segments[i] = (struct transfer_segment){ given->buf, (uint64_t)given->off,
							 (uint64_t)given->off + given->n };
	}
	transfer->pieces = stream_job_device(job, STREAM_PIECES);
	transfer->part_bytes = choose_part_bytes(job);
	for (size_t i = 0; i < job->plan.nfiles; i++) {
		cutter.run = &job->plan.files[i];
		if (job->files[cutter.run->key].result > 0)
			cut_run(&cutter, job->firsts[i]);
	}
	if (transfer->nparts)
		transfer->nlanes = (uint32_t)MIN(
			WARP_ROUND_BYTES / MAX(cutter.len_bytes / transfer->nparts, 1),
			job->most_lanes);
}
