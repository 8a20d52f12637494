/* Packs a view's tables behind its state, in one piece of device memory. */
#include "gpu/view_state.h"

enum {
	STATE,
	MEMBERS,
	EXTENTS,
	REGIONS,
	CRCS,
	NTABLES
}; /* by falling alignment */

int view_state_upload(struct channel *channel, const struct lease *lease,
		      const struct gnv_region *regions, uint32_t nregions, uint32_t timeout_ms,
		      struct gpu_scratch **out)
{
	const struct gnv_map *map = &lease->map;
	struct gnv_member members[PROTO_MAX_MEMBERS];
	struct gpu *gpu = channel->gpu;
	struct gnv_view_state state = {
		.map = *map,
		.nregions = nregions,
		.crc_table = (const uint32_t *)gpu->crc_table.ptr,
		.timeout_ns = timeout_ms * NS_PER_MS,
		.flush_iova = channel->flush_iova,
	};
	const void *from[NTABLES] = { &state, members, map->extents, regions, map->crcs };
	size_t len_bytes[NTABLES] = {
		sizeof(state),
		map->nmembers * sizeof(*members),
		map->nextents * sizeof(*map->extents),
		nregions * sizeof(*regions),
		map->crcs ? lease->ncrcs * sizeof(*map->crcs) : 0,
	};
	size_t off_bytes[NTABLES + 1] = { 0 };
	uint8_t *base;
	int err;

	for (int i = 0; i < NTABLES; i++)
		off_bytes[i + 1] = off_bytes[i] + len_bytes[i];
	err = gpu_scratch_take(gpu, off_bytes[NTABLES], out);
	if (err)
		return err;
	base = (*out)->memory.ptr;
	channel_members(channel, lease->nsid, members);
	state.map.members = (const struct gnv_member *)(base + off_bytes[MEMBERS]);
	state.map.extents = (const struct gnv_extent *)(base + off_bytes[EXTENTS]);
	state.map.crcs = map->crcs ? (const uint32_t *)(base + off_bytes[CRCS]) : NULL;
	state.regions = (const struct gnv_region *)(base + off_bytes[REGIONS]);
	for (int i = 0; i < NTABLES && !err; i++)
		if (len_bytes[i])
			err = gpu_upload(gpu, base + off_bytes[i], from[i], len_bytes[i]);
	if (err) {
		gpu_scratch_put(gpu, *out);
		*out = NULL;
	}
	return err;
}
