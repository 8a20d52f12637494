/* Lays a view's tables out behind its state, and packs them. */
#include "gpu/view/state.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"

/* The most device memory that each table takes. */
#define NEAR_EXTENTS_BYTES MIB
#define NEAR_CRCS_BYTES MEMORY_TABLE_BYTES

/* The part of a lease's map that is packed. */
struct window {
	uint64_t end_bytes;
	uint64_t first_block;
	const struct gnv_extent *extents;
	uint64_t first_crc;
	struct view_counts counts;
};

/* Where the checksum of `block` is, or else that of the first block after it that has one. */
static uint64_t crc_index(const struct lease *lease, uint64_t block)
{
	const struct gnv_extent *extent = gnv_map_find(&lease->map, block);

	return extent ? extent->first_crc + (block - MIN(block, extent->file_block)) : lease->ncrcs;
}

static struct window window_of(const struct view_plan *plan, const struct view_file *file)
{
	const struct gnv_map *map = &file->lease->map;
	const struct gnv_extent *last, *none = map->extents + map->nextents;
	struct window window = { MIN(file->end_bytes, map->size_bytes),
				 file->off_bytes / GNV_BLOCK_BYTES,
				 none,
				 0,
				 { .nfiles = 1 } };
	uint64_t end = div_round_up(window.end_bytes, GNV_BLOCK_BYTES);

	if (file->off_bytes >= window.end_bytes)
		return window;
	window.extents = gnv_map_find(map, window.first_block) ?: none;
	last = gnv_map_find(map, end) ?: none;
	window.counts.nblocks = end - window.first_block;
	window.counts.nextents =
		(uint64_t)(last - window.extents) + (last != none && last->file_block < end);
	if (plan->writable) {
		struct gnv_span span = view_file_span(file);

		window.counts.ncrcs = plan->channel->session->hello.is_ssd ? span.nblocks : 0;
		window.counts.nwords = div_round_up(span.nblocks, 32);
		window.counts.nragged = span.head_bytes || span.tail_bytes;
	} else if (map->crcs) {
		window.first_crc = crc_index(file->lease, window.first_block);
		window.counts.ncrcs = crc_index(file->lease, end) - window.first_crc;
	}
	return window;
}

static void add_counts(struct view_counts *sum, const struct view_counts *more)
{
	sum->nfiles += more->nfiles;
	sum->nblocks += more->nblocks;
	sum->nextents += more->nextents;
	sum->ncrcs += more->ncrcs;
	sum->nwords += more->nwords;
	sum->nragged += more->nragged;
}

uint64_t view_state_count_blocks(const struct view_plan *plan)
{
	uint64_t nblocks = 0;

	for (size_t i = 0; i < plan->nfiles && nblocks <= INT64_MAX; i++)
		nblocks += window_of(plan, &plan->files[i]).counts.nblocks;
	return nblocks;
}

static size_t far_bytes(uint64_t len_bytes, uint64_t near_bytes)
{
	return len_bytes > near_bytes ? round_up(len_bytes, VIEW_ALIGN_BYTES) : 0;
}

/* With `bound`, a far table keeps its room in the image, since a smaller one would need it. */
static void lay_out(struct view_plan *plan, bool bound)
{
	const struct proto_hello *hello = &plan->channel->session->hello;
	const struct view_counts *all = &plan->all;
	size_t extents_bytes = all->nextents * sizeof(struct gnv_extent);
	size_t crcs_bytes = all->ncrcs * sizeof(uint32_t);
	size_t len_bytes[VIEW_NPARTS] = {
		[VIEW_STATE] = sizeof(struct gnv_view_state),
		[VIEW_PORTS] = view_count_ports(plan) * sizeof(struct gnv_port),
		[VIEW_WRITES] = plan->writable ? all->nfiles * sizeof(struct gnv_writes) : 0,
		[VIEW_WRITTEN] = plan->writable ? all->nwords * sizeof(uint32_t) : 0,
		[VIEW_EDGES] = plan->writable ? all->nragged * VIEW_EDGES_BYTES : 0,
		[VIEW_FILES] = (all->nfiles + 1) * sizeof(struct gnv_file_state),
		/* On a software controller each file is a namespace, with a member of its own. */
		[VIEW_MEMBERS] =
			(hello->is_ssd ? hello->nmembers : all->nfiles) * sizeof(struct gnv_member),
		[VIEW_EXTENTS] = extents_bytes,
		[VIEW_REGIONS] = plan->nregions * sizeof(struct gnv_region),
		[VIEW_CACHE_SETS] = plan->cache.nsets * sizeof(struct gnv_cache_set),
	};

	plan->far_extents_bytes = far_bytes(extents_bytes, NEAR_EXTENTS_BYTES);
	plan->far_crcs_bytes = far_bytes(crcs_bytes, NEAR_CRCS_BYTES);
	if (plan->far_extents_bytes)
		len_bytes[VIEW_EXTENTS] = NEAR_EXTENTS_BYTES + all->nfiles * sizeof(uint64_t);
	if (plan->far_crcs_bytes)
		crcs_bytes = bound ? NEAR_CRCS_BYTES : 0;
	len_bytes[plan->writable ? VIEW_WRITE_CRCS : VIEW_READ_CRCS] = crcs_bytes;
	len_bytes[VIEW_LOCKED] = len_bytes[VIEW_WRITTEN];
	plan->starts[0] = 0;
	for (int i = 0; i < VIEW_NPARTS; i++)
		plan->starts[i + 1] = plan->starts[i] + round_up(len_bytes[i], VIEW_ALIGN_BYTES);
}

int view_state_lay_out(struct view_plan *plan)
{
	plan->all = (struct view_counts){ 0 };
	for (struct view_file *file = plan->files; file < plan->files + plan->nfiles; file++) {
		struct window window = window_of(plan, file);

		file->before = plan->all;
		add_counts(&plan->all, &window.counts);
		if (plan->all.nblocks > INT64_MAX)
			return fail(-EOVERFLOW, "the files have more than 2^63 blocks among them");
	}
	lay_out(plan, false);
	return 0;
}

void view_counts_allow(struct view_counts *most, uint64_t len_bytes, bool ragged)
{
	uint64_t nblocks = len_bytes / GNV_BLOCK_BYTES + (ragged ? 2 : 0);

	add_counts(most, &(struct view_counts){ 1, nblocks, nblocks, nblocks,
						div_round_up(nblocks, 32), ragged });
}

void view_state_bound(struct view_plan *plan, const struct view_counts *most)
{
	plan->all = *most;
	if (!plan->channel->session->hello.is_ssd) {
		plan->all.nextents = most->nfiles;
		plan->all.ncrcs = 0;
	}
	lay_out(plan, true);
}

/* Where the tables start, for the host or for kernels: `far` is the same side's as `image`. */
static struct gnv_extent *extents_at(const struct view_plan *plan, const void *image, uint8_t *far)
{
	return plan->far_extents_bytes ? (struct gnv_extent *)(far + plan->far_off_bytes)
				       : view_state_part(plan, image, VIEW_EXTENTS);
}

static uint32_t *crcs_at(const struct view_plan *plan, const void *image, uint8_t *far)
{
	if (plan->far_crcs_bytes)
		return (uint32_t *)(far + plan->far_off_bytes + plan->far_extents_bytes);
	return view_state_part(plan, image, plan->writable ? VIEW_WRITE_CRCS : VIEW_READ_CRCS);
}

static uint8_t *far_for_host(const struct view_plan *plan)
{
	return plan->far ? plan->far->memory.ptr : NULL;
}

static uint8_t *far_for_kernels(const struct view_plan *plan)
{
	return plan->far ? plan->far->address : NULL;
}

uint32_t *view_state_crcs(const struct view_plan *plan, const void *image,
			  const struct view_file *file)
{
	return crcs_at(plan, image, far_for_host(plan)) + file->before.ncrcs;
}

/* Samples far extents, so that a search crosses the bus only for its last steps. */
static void pack_index(const struct view_plan *plan, void *image, uint8_t *base,
		       const struct view_file *file, const struct window *window,
		       struct gnv_map *map)
{
	uint64_t *index = view_state_part(plan, image, VIEW_EXTENTS), first;

	while (plan->all.nextents >> map->index_shift > NEAR_EXTENTS_BYTES / sizeof(*index))
		map->index_shift++;
	first = (file->before.nextents >> map->index_shift) + file->before.nfiles;
	for (uint64_t i = 0; i << map->index_shift < map->nextents; i++)
		index[first + i] = window->extents[i << map->index_shift].file_block;
	map->index = (uint64_t *)view_state_part(plan, base, VIEW_EXTENTS) + first;
}

static struct gnv_map pack_map(const struct view_plan *plan, void *image, uint8_t *base,
			       const struct view_file *file, const struct window *window)
{
	struct gnv_extent *extents = extents_at(plan, image, far_for_host(plan));
	size_t member = plan->channel->session->hello.is_ssd ? 0 : file->before.nfiles;
	struct gnv_member *members = view_state_part(plan, image, VIEW_MEMBERS);
	struct gnv_map map = file->lease->map;

	map.size_bytes = window->end_bytes;
	map.members = (struct gnv_member *)view_state_part(plan, base, VIEW_MEMBERS) + member;
	if (member == file->before.nfiles) {
		channel_members(plan->channel, file->lease->nsid, members + member);
		for (uint32_t i = 0; plan->lone_queue && i < map.nmembers; i++) {
			members[member + i].queues += view_port_queue(plan, 0);
			members[member + i].nqueues = 1;
		}
	}
	map.extents = extents_at(plan, base, far_for_kernels(plan)) + file->before.nextents;
	map.nextents = window->counts.nextents;
	/* An extent that starts before the window has an index below 0, which wraps back. */
	for (uint64_t i = 0; i < map.nextents; i++) {
		extents[file->before.nextents + i] = window->extents[i];
		extents[file->before.nextents + i].first_crc +=
			file->before.ncrcs - window->first_crc;
	}
	if (plan->far_extents_bytes && map.nextents)
		pack_index(plan, image, base, file, window, &map);
	map.crcs = window->counts.ncrcs && !plan->writable
			   ? crcs_at(plan, base, far_for_kernels(plan))
			   : NULL;
	return map;
}

static struct gnv_writes *pack_writes(const struct view_plan *plan, void *image, uint8_t *base,
				      const struct view_file *file)
{
	const struct view_counts *before = &file->before;
	struct gnv_writes *writes = view_state_part(plan, image, VIEW_WRITES);

	writes[before->nfiles] = (struct gnv_writes){
		.span = view_file_span(file),
		.written = (uint32_t *)view_state_part(plan, base, VIEW_WRITTEN) + before->nwords,
		.locked = (uint32_t *)view_state_part(plan, base, VIEW_LOCKED) + before->nwords,
		.edges = (uint8_t *)view_state_part(plan, base, VIEW_EDGES) +
			 before->nragged * VIEW_EDGES_BYTES,
	};
	if (plan->channel->session->hello.is_ssd)
		writes[before->nfiles].crcs =
			crcs_at(plan, base, far_for_kernels(plan)) + before->ncrcs;
	return (struct gnv_writes *)view_state_part(plan, base, VIEW_WRITES) + before->nfiles;
}

static struct gnv_file_state pack_file(const struct view_plan *plan, void *image, uint8_t *base,
				       const struct view_file *file)
{
	const struct window window = window_of(plan, file);

	return (struct gnv_file_state){
		.view = (struct gnv_view_state *)base,
		.map = pack_map(plan, image, base, file, &window),
		.start_bytes = file->off_bytes,
		.writes = plan->writable ? pack_writes(plan, image, base, file) : NULL,
		.first_block = file->before.nblocks - window.first_block, /* which may wrap */
		.key = file->lease->key ? plan->keys + file->key : NULL,
		.read_fault = plan->writable ? GNV_FAULT_WRITE_ONLY : 0,
		.write_fault = plan->writable ? 0 : GNV_FAULT_READ_ONLY,
	};
}

static void pack_shared(const struct view_plan *plan, struct gnv_view_state *state, uint8_t *base)
{
	state->abi.library = GNV_ABI;
	state->files = view_state_part(plan, base, VIEW_FILES);
	state->nfiles = plan->nfiles;
	state->ports = view_state_part(plan, base, VIEW_PORTS);
	state->nports = view_count_ports(plan);
	/* A write in place would send the caller's own bytes, and not their ciphertext. */
	state->nregions = plan->writable && plan->keys ? 0 : plan->nregions;
	state->regions = view_state_part(plan, base, VIEW_REGIONS);
	state->crc_table = (const uint32_t *)plan->channel->gpu->crc_table.ptr;
	state->alarm = plan->channel->alarm_address;
	state->cache = plan->cache;
	state->cache.sets = view_state_part(plan, base, VIEW_CACHE_SETS);
}

static void pack_port(const struct view_plan *plan, uint32_t queue, struct gnv_port *port)
{
	const struct channel *channel = plan->channel;

	port->queue = gpu_queue(channel, queue);
	port->timeout_ns = plan->timeout_ms * NS_PER_MS;
	port->pulse = channel_pulse(channel, queue);
	port->flush_iova = channel->flush_iova;
	memcpy(port->crdt, channel->session->members[queue / channel->shape.nqueues].crdt,
	       sizeof(port->crdt));
}

void view_state_pack(const struct view_plan *plan, void *image, uint8_t *base)
{
	struct gnv_file_state *files = view_state_part(plan, image, VIEW_FILES);
	struct gnv_port *ports = view_state_part(plan, image, VIEW_PORTS);

	memset(image, 0, view_state_bytes(plan));
	pack_shared(plan, image, base);
	for (uint32_t i = 0; i < view_count_ports(plan); i++)
		pack_port(plan, view_port_queue(plan, i), &ports[i]);
	for (size_t i = 0; i < plan->nfiles; i++)
		files[i] = pack_file(plan, image, base, &plan->files[i]);
	files[plan->nfiles].view = (struct gnv_view_state *)base;
	files[plan->nfiles].read_fault = files[plan->nfiles].write_fault = GNV_FAULT_NO_FILE;
	if (plan->nregions)
		memcpy(view_state_part(plan, image, VIEW_REGIONS), plan->regions,
		       plan->nregions * sizeof(*plan->regions));
}

int view_state_fetch(const struct view_plan *plan, void *image, const struct view_file *file)
{
	const struct window window = window_of(plan, file);
	uint32_t *crcs = view_state_crcs(plan, image, file);
	uint64_t ncrcs = plan->writable ? 0 : window.counts.ncrcs;
	struct lease *lease = file->lease;
	int err;

	if (!ncrcs)
		return 0;
	if (plan->far_crcs_bytes && lease->fill_crcs && ncrcs > PROTO_INLINE_CRCS) {
		const struct memory *table = &plan->far->memory;

		err = lease->fill_crcs(lease, window.first_crc, ncrcs, table->shared.fd,
				       (uint64_t)((uint8_t *)crcs - table->ptr));
		plan->far->spoiled |= err != 0;
		return err;
	}
	err = lease->load_crcs ? lease->load_crcs(lease, window.first_crc, ncrcs) : 0;
	if (!err)
		memcpy(crcs, lease->map.crcs + window.first_crc, ncrcs * sizeof(*crcs));
	return err;
}

int view_state_upload(const struct view_plan *plan, uint8_t *base)
{
	void *image = aligned_alloc(VIEW_ALIGN_BYTES, view_state_bytes(plan));
	int err = 0;

	if (!image)
		return fail_errno(-ENOMEM, "cannot make a view");
	view_state_pack(plan, image, base);
	for (size_t i = 0; i < plan->nfiles && !err; i++)
		err = view_state_fetch(plan, image, &plan->files[i]);
	err = err ?: gpu_upload(plan->channel->gpu, base, image, view_state_bytes(plan));
	free(image);
	return err;
}
