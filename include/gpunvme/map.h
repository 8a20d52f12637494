/* From a range of a file to NVMe commands: extent lookup and splitting. */
#ifndef GPUNVME_MAP_H
#define GPUNVME_MAP_H

#include "queue.h"

struct gnv_extent {
	uint64_t file_block;
	uint64_t block; /* counted from the start of the first stripe */
	uint64_t nblocks;
	uint64_t first_crc; /* where its checksums start in gnv_map.crcs */
};

/* A namespace, and the queues that reach it. */
struct gnv_member {
	struct gnv_queue *queues;
	uint32_t nqueues;
	uint32_t nsid;
	uint32_t lba_shift;  /* a block is 1 << lba_shift LBAs */
	uint32_t max_blocks; /* in one command; at most GNV_PRP_ENTRIES */
};

/* Where a file's bytes are. A software controller presents the file itself as a namespace, which
 * is the case of one member and one extent. */
struct gnv_map {
	uint64_t size_bytes;
	const struct gnv_extent *extents; /* sorted; the gaps are holes */
	uint64_t nextents;
	const uint32_t *crcs; /* CRC32C of each block; NULL unless the reader is to check them */
	const struct gnv_member *members;
	uint32_t nmembers;
	uint32_t stripe_shift;       /* a stripe is 1 << stripe_shift blocks */
	uint64_t member_first_block; /* where the stripes start on each member */
	uint32_t dma_align;          /* of a destination that a controller fills itself */
	/* Where the extents are across the bus: the first block of every (1 << index_shift)th. */
	uint32_t index_shift;
	const uint64_t *index;
};

enum gnv_piece_kind {
	GNV_PIECE_HOLE,
	GNV_PIECE_STAGED,
	GNV_PIECE_IN_PLACE,
};

/* The front of a request: a hole, or what one command can fetch. */
struct gnv_piece {
	uint64_t len_bytes; /* of the request */
	uint64_t block;     /* on the member */
	uint64_t first_crc;
	uint32_t nblocks;
	uint32_t skip_bytes; /* in the first block, before the request starts */
	uint32_t member;
	enum gnv_piece_kind kind;
};

/* How much of a request lies within the file. */
GNV_INLINE uint64_t gnv_map_clamp(const struct gnv_map *map, uint64_t off_bytes, uint64_t len_bytes)
{
	return off_bytes < map->size_bytes ? gnv_min(len_bytes, map->size_bytes - off_bytes) : 0;
}

/* The index of the first extent that ends after `file_block`, or `count`. The daemon's extents stop
 * short of `first_crc`, so each is taken as `nwords` words. */
GNV_INLINE uint64_t gnv_extent_search(const void *extents, size_t nwords, uint64_t count,
				      uint64_t file_block)
{
	uint64_t low = 0, high = count;

	while (low < high) {
		uint64_t middle = (low + high) / 2;
		const uint64_t *extent = (const uint64_t *)extents + middle * nwords;

		if (extent[0] + extent[2] <= file_block) /* file_block + nblocks */
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* That extent of a map, or NULL. */
GNV_INLINE const struct gnv_extent *gnv_map_find(const struct gnv_map *map, uint64_t file_block)
{
	uint64_t i = 0, count = map->nextents;

	if (map->index) {
		for (uint64_t high = ((count - 1) >> map->index_shift) + 1; high - i > 1;) {
			uint64_t middle = (i + high) / 2;

			if (map->index[middle] <= file_block)
				i = middle;
			else
				high = middle;
		}
		i <<= map->index_shift;
		count = gnv_min(count - i, UINT64_C(1) << map->index_shift);
	}
	i += gnv_extent_search(map->extents + i, sizeof(struct gnv_extent) / sizeof(uint64_t),
			       count, file_block);
	return i < map->nextents ? &map->extents[i] : NULL;
}

/* Sets the piece's member and block. Returns how many blocks are left in that stripe. It needs
 * only the map's three fields about members. */
GNV_INLINE uint64_t gnv_map_locate(const struct gnv_map *map, uint64_t block,
				   struct gnv_piece *piece)
{
	uint64_t stripe = block >> map->stripe_shift;
	uint64_t within = block - (stripe << map->stripe_shift);

	piece->member = 0;
	piece->block = map->member_first_block + block;
	if (map->nmembers == 1)
		return UINT64_MAX;
	piece->member = (uint32_t)(stripe % map->nmembers);
	piece->block =
		map->member_first_block + (stripe / map->nmembers << map->stripe_shift) + within;
	return (UINT64_C(1) << map->stripe_shift) - within;
}

GNV_INLINE void gnv_piece_trim(struct gnv_piece *piece, uint64_t max_blocks)
{
	piece->nblocks = (uint32_t)gnv_min(piece->nblocks, max_blocks);
	piece->len_bytes = gnv_min(piece->len_bytes,
				   (uint64_t)piece->nblocks * GNV_BLOCK_BYTES - piece->skip_bytes);
}

/* Plans the front of a request that is not empty and lies within the file. `dst_iova` is the
 * controller's name for the destination, or 0 if it has none. */
GNV_INLINE struct gnv_piece gnv_piece_plan(const struct gnv_map *map, uint64_t off_bytes,
					   uint64_t len_bytes, uint64_t dst_iova)
{
	uint64_t file_block = off_bytes / GNV_BLOCK_BYTES, into, nblocks;
	uint32_t skip = (uint32_t)(off_bytes % GNV_BLOCK_BYTES);
	uint32_t head = (GNV_BLOCK_BYTES - skip) % GNV_BLOCK_BYTES;
	const struct gnv_extent *extent = gnv_map_find(map, file_block);
	struct gnv_piece piece = { len_bytes, 0, 0, GNV_PRP_ENTRIES, skip, 0, GNV_PIECE_HOLE };

	if (!extent)
		return piece;
	if (extent->file_block > file_block) {
		piece.len_bytes =
			gnv_min(len_bytes, extent->file_block * GNV_BLOCK_BYTES - off_bytes);
		return piece;
	}
	piece.kind = GNV_PIECE_STAGED;
	nblocks = (skip + len_bytes + GNV_BLOCK_BYTES - 1) / GNV_BLOCK_BYTES;
	/* Whole blocks go in place if they can, and only the ragged ends are staged. */
	if (dst_iova && len_bytes >= head + GNV_BLOCK_BYTES &&
	    !((dst_iova + head) & (map->dma_align - 1))) {
		piece.kind = head ? GNV_PIECE_STAGED : GNV_PIECE_IN_PLACE;
		nblocks = head ? 1 : len_bytes / GNV_BLOCK_BYTES;
	}
	into = file_block - extent->file_block;
	piece.first_crc = extent->first_crc + into;
	nblocks = gnv_min(nblocks, extent->nblocks - into);
	nblocks = gnv_min(nblocks, gnv_map_locate(map, extent->block + into, &piece));
	gnv_piece_trim(&piece, gnv_min(nblocks, map->members[piece.member].max_blocks));
	return piece;
}

/* Builds the command that reads the sectors that hold bytes `from` up to `to` of the piece's
 * blocks. They land where they would if all the blocks were read to `iova`. */
GNV_INLINE struct gnv_sqe gnv_sectors_command(const struct gnv_map *map, struct gnv_queue *q,
					      const struct gnv_piece *piece, uint32_t slot,
					      uint64_t iova, uint32_t from, uint32_t to)
{
	const struct gnv_member *member = &map->members[piece->member];
	uint32_t sector_bytes = GNV_BLOCK_BYTES >> member->lba_shift;
	uint32_t first = (from << member->lba_shift) / GNV_BLOCK_BYTES;
	uint32_t last = ((to - 1) << member->lba_shift) / GNV_BLOCK_BYTES;
	uint64_t lba = (piece->block << member->lba_shift) + first;
	struct gnv_sqe sqe;

	memset(&sqe, 0, sizeof(sqe));
	sqe.opcode = GNV_OP_READ;
	sqe.cid = (uint16_t)slot;
	sqe.nsid = member->nsid;
	sqe.cdw10 = (uint32_t)lba;
	sqe.cdw11 = (uint32_t)(lba >> 32);
	sqe.cdw12 = last - first;
	gnv_sqe_set_data(q, &sqe, iova + (uint64_t)first * sector_bytes,
			 (last - first + 1) * sector_bytes);
	return sqe;
}

/* Builds the command that reads the piece's blocks to `iova`. */
GNV_INLINE struct gnv_sqe gnv_piece_command(const struct gnv_map *map, struct gnv_queue *q,
					    const struct gnv_piece *piece, uint32_t slot,
					    uint64_t iova)
{
	return gnv_sectors_command(map, q, piece, slot, iova, 0, piece->nblocks * GNV_BLOCK_BYTES);
}

#endif
