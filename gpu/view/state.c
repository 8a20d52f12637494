/* Packs a view's tables behind its state, for one piece of device memory. */
#include "gpu/view/state.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"

/* The part of a lease's map that is packed. */
struct window {
	const struct gnv_extent *extents;
	uint64_t nextents;
	uint64_t first_crc;
	uint64_t ncrcs;
};

/* How many entries there are, or have been packed so far. */
struct tally {
	uint64_t nfiles;
	uint64_t nextents;
	uint64_t ncrcs;
	uint64_t nblocks;
};

/* Where the checksum of `block` is, or else that of the first block after it that has one. */
static uint64_t crc_index(const struct lease *lease, uint64_t block)
{
	const struct gnv_extent *extent = gnv_map_find(&lease->map, block);

	return extent ? extent->first_crc + (block - MIN(block, extent->file_block)) : lease->ncrcs;
}

static struct window window_of(const struct view_plan *plan, const struct lease *lease)
{
	const struct gnv_map *map = &lease->map;
	struct window window = { map->extents, map->nextents, 0, lease->ncrcs };

	if (plan->len_bytes && !plan->writable) {
		uint64_t first = plan->off_bytes / GNV_BLOCK_BYTES;
		uint64_t end = div_round_up(
			plan->off_bytes + gnv_map_clamp(map, plan->off_bytes, plan->len_bytes),
			GNV_BLOCK_BYTES);
		const struct gnv_extent *last = map->extents + map->nextents;

		window.extents = gnv_map_find(map, first) ?: last;
		for (window.nextents = 0; window.extents + window.nextents < last;
		     window.nextents++)
			if (window.extents[window.nextents].file_block >= end)
				break;
		window.first_crc = crc_index(lease, first);
		window.ncrcs = crc_index(lease, end) - window.first_crc;
	}
	if (plan->writable || !map->crcs)
		window.first_crc = window.ncrcs = 0;
	return window;
}

/* On a software controller each file is a namespace, and so has a member of its own. */
static size_t count_members(const struct channel *channel, uint64_t nfiles)
{
	return channel->session->hello.is_ssd ? channel->session->hello.nmembers : nfiles;
}

static void lay_out(struct view_plan *plan, const struct channel *channel, const struct tally *all,
		    uint64_t nwrite_blocks)
{
	size_t bitmap_bytes = div_round_up(nwrite_blocks, 32) * sizeof(uint32_t);
	const size_t len_bytes[VIEW_NPARTS] = {
		[VIEW_STATE] = sizeof(struct gnv_view_state),
		[VIEW_PORTS] = channel->nqueues * sizeof(struct gnv_port),
		[VIEW_WRITES] = plan->writable ? sizeof(struct gnv_writes) : 0,
		[VIEW_WRITTEN] = bitmap_bytes,
		[VIEW_WRITE_CRCS] =
			channel->session->hello.is_ssd ? nwrite_blocks * sizeof(uint32_t) : 0,
		[VIEW_EDGES] = plan->writable ? 2 * GNV_BLOCK_BYTES : 0,
		[VIEW_FILES] = (all->nfiles + 1) * sizeof(struct gnv_file_state),
		[VIEW_MEMBERS] = count_members(channel, all->nfiles) * sizeof(struct gnv_member),
		[VIEW_EXTENTS] = all->nextents * sizeof(struct gnv_extent),
		[VIEW_READ_CRCS] = all->ncrcs * sizeof(uint32_t),
		[VIEW_REGIONS] = plan->nregions * sizeof(struct gnv_region),
		[VIEW_LOCKED] = bitmap_bytes,
		[VIEW_CACHE_SETS] = plan->cache.nsets * sizeof(struct gnv_cache_set),
	};

	plan->starts[0] = 0;
	for (int i = 0; i < VIEW_NPARTS; i++)
		plan->starts[i + 1] = plan->starts[i] + round_up(len_bytes[i], VIEW_ALIGN_BYTES);
}

static void count_file(struct tally *tally, const struct lease *lease, const struct window *window)
{
	tally->nfiles++;
	tally->nextents += window->nextents;
	tally->ncrcs += window->ncrcs;
	tally->nblocks += div_round_up(lease->map.size_bytes, GNV_BLOCK_BYTES);
}

int view_state_prepare(struct view_plan *plan)
{
	struct tally all = { 0 };

	for (size_t i = 0; i < plan->nleases; i++) {
		struct lease *lease = plan->leases[i];
		struct window window = window_of(plan, lease);
		int err = window.ncrcs && lease->load_crcs
				  ? lease->load_crcs(lease, window.first_crc, window.ncrcs)
				  : 0;

		if (err)
			return err;
		count_file(&all, lease, &window);
		if (all.nblocks > INT64_MAX)
			return fail(-EOVERFLOW, "the files have more than 2^63 blocks among them");
	}
	lay_out(plan, plan->channel, &all, plan->writable ? plan->leases[0]->span.nblocks : 0);
	return 0;
}

size_t view_state_bound(const struct channel *channel, uint32_t nregions, uint64_t len_bytes)
{
	uint64_t nblocks = len_bytes / GNV_BLOCK_BYTES + 2;
	struct view_plan plan = { .writable = true, .nregions = nregions };
	struct tally all = { .nfiles = 1, .nextents = 1 };

	if (channel->session->hello.is_ssd)
		all.nextents = all.ncrcs = nblocks;
	lay_out(&plan, channel, &all, nblocks);
	return view_state_bytes(&plan);
}

/* Packs the next file. */
static void pack_file(const struct view_plan *plan, void *image, uint8_t *base, struct tally *done)
{
	const struct lease *lease = plan->leases[done->nfiles];
	const struct window window = window_of(plan, lease);
	size_t member = plan->channel->session->hello.is_ssd ? 0 : done->nfiles;
	struct gnv_file_state *file = view_state_part(plan, image, VIEW_FILES);
	struct gnv_member *members = view_state_part(plan, image, VIEW_MEMBERS);
	struct gnv_extent *extents = view_state_part(plan, image, VIEW_EXTENTS);
	uint32_t *crcs = view_state_part(plan, image, VIEW_READ_CRCS);

	file += done->nfiles;
	*file = (struct gnv_file_state){
		.view = (struct gnv_view_state *)base,
		.map = lease->map,
		.writes = plan->writable ? view_state_part(plan, base, VIEW_WRITES) : NULL,
		.first_block = done->nblocks,
		.key = lease->key ? plan->keys + done->nfiles : NULL,
		.read_fault = plan->writable ? GNV_FAULT_WRITE_ONLY : 0,
		.write_fault = plan->writable ? 0 : GNV_FAULT_READ_ONLY,
	};
	channel_members(plan->channel, lease->nsid, members + member);
	file->map.members = (struct gnv_member *)view_state_part(plan, base, VIEW_MEMBERS) + member;
	/* An extent that starts before the window has an index below 0, which wraps back. */
	for (uint64_t i = 0; i < window.nextents; i++) {
		extents[done->nextents + i] = window.extents[i];
		extents[done->nextents + i].first_crc += done->ncrcs - window.first_crc;
	}
	file->map.extents =
		(struct gnv_extent *)view_state_part(plan, base, VIEW_EXTENTS) + done->nextents;
	file->map.nextents = window.nextents;
	file->map.crcs = window.ncrcs ? view_state_part(plan, base, VIEW_READ_CRCS) : NULL;
	if (window.ncrcs)
		memcpy(crcs + done->ncrcs, lease->map.crcs + window.first_crc,
		       window.ncrcs * sizeof(*crcs));
	count_file(done, lease, &window);
}

static void pack_shared(const struct view_plan *plan, struct gnv_view_state *state, uint8_t *base)
{
	struct gnv_writes *writes = view_state_part(plan, state, VIEW_WRITES);
	const struct channel *channel = plan->channel;

	state->abi.library = GNV_ABI;
	state->files = view_state_part(plan, base, VIEW_FILES);
	state->nfiles = plan->nleases;
	state->ports = view_state_part(plan, base, VIEW_PORTS);
	state->nports = channel->nqueues;
	/* A write in place would send the caller's own bytes, and not their ciphertext. */
	state->nregions = plan->writable && plan->keys ? 0 : plan->nregions;
	state->regions = view_state_part(plan, base, VIEW_REGIONS);
	state->crc_table = (const uint32_t *)channel->gpu->crc_table.ptr;
	state->cache = plan->cache;
	state->cache.sets = view_state_part(plan, base, VIEW_CACHE_SETS);
	if (!plan->writable)
		return;
	*writes = (struct gnv_writes){
		.span = plan->leases[0]->span,
		.written = view_state_part(plan, base, VIEW_WRITTEN),
		.locked = view_state_part(plan, base, VIEW_LOCKED),
		.edges = view_state_part(plan, base, VIEW_EDGES),
	};
	if (channel->session->hello.is_ssd)
		writes->crcs = view_state_part(plan, base, VIEW_WRITE_CRCS);
}

void view_state_pack(const struct view_plan *plan, void *image, uint8_t *base)
{
	struct gnv_file_state *files = view_state_part(plan, image, VIEW_FILES);
	struct gnv_port *ports = view_state_part(plan, image, VIEW_PORTS);
	const struct channel *channel = plan->channel;
	struct tally done = { 0 };

	memset(image, 0, view_state_bytes(plan));
	pack_shared(plan, image, base);
	for (uint32_t i = 0; i < channel->nqueues; i++) {
		ports[i].queue = gpu_queue(channel, i);
		ports[i].timeout_ns = plan->timeout_ms * NS_PER_MS;
		ports[i].pulse = channel_pulse(channel, i);
		ports[i].flush_iova = channel->flush_iova;
		memcpy(ports[i].crdt, channel->session->members[i / channel->shape.nqueues].crdt,
		       sizeof(ports[i].crdt));
	}
	while (done.nfiles < plan->nleases)
		pack_file(plan, image, base, &done);
	files[done.nfiles].view = (struct gnv_view_state *)base;
	files[done.nfiles].read_fault = files[done.nfiles].write_fault = GNV_FAULT_NO_FILE;
	if (plan->nregions)
		memcpy(view_state_part(plan, image, VIEW_REGIONS), plan->regions,
		       plan->nregions * sizeof(*plan->regions));
}

int view_state_upload(const struct view_plan *plan, struct gpu_scratch **out)
{
	struct gpu *gpu = plan->channel->gpu;
	size_t len_bytes = view_state_bytes(plan);
	void *image;
	int err = gpu_scratch_take(gpu, len_bytes, out);

	if (err)
		return err;
	image = aligned_alloc(VIEW_ALIGN_BYTES, len_bytes);
	if (image)
		view_state_pack(plan, image, (*out)->memory.ptr);
	err = image ? gpu_upload(gpu, (*out)->memory.ptr, image, len_bytes)
		    : fail_errno(-ENOMEM, "cannot make a view");
	free(image);
	if (err) {
		gpu_scratch_put(gpu, *out);
		*out = NULL;
	}
	return err;
}
