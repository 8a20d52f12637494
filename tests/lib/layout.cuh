/* Programs' kernels are compiled against these layouts and numbers, and run with later libraries.
 * A change here needs a new symbol version of the gnv_view_get*() calls. Giving a reserved word a
 * meaning does not. */
#include <cstddef>

#include "gpunvme_device.cuh"

#define AT(type, field, off_bytes) static_assert(offsetof(type, field) == (off_bytes), #field)
#define SIZE(type, len_bytes) static_assert(sizeof(type) == (len_bytes), #type)

SIZE(gnv_view, 24);
AT(gnv_view, size, 0);
AT(gnv_view, state, 8);
AT(gnv_view, owner, 16);

SIZE(gnv_dma, 16);
AT(gnv_dma, ptr, 0);
AT(gnv_dma, iova, 8);

SIZE(gnv_queue, 8832);
AT(gnv_queue, sq, 0);
AT(gnv_queue, cq, 8);
AT(gnv_queue, sq_doorbell, 16);
AT(gnv_queue, cq_doorbell, 24);
AT(gnv_queue, prp_lists, 32);
AT(gnv_queue, staging, 48);
AT(gnv_queue, buffers, 64);
AT(gnv_queue, buffer_blocks, 80);
AT(gnv_queue, depth, 84);
AT(gnv_queue, nfree, 128);
AT(gnv_queue, next_position, 132);
AT(gnv_queue, free_buffers, 136);
AT(gnv_queue, failed, 140);
AT(gnv_queue, async_room, 144);
AT(gnv_queue, tail_lock, 256);
AT(gnv_queue, tail, 260);
AT(gnv_queue, nsq_doorbells, 264);
AT(gnv_queue, head_lock, 384);
AT(gnv_queue, head, 388);
AT(gnv_queue, ncq_doorbells, 392);
AT(gnv_queue, free_slots, 512);
AT(gnv_queue, ready, 640);
AT(gnv_queue, status, 4736);

SIZE(gnv_extent, 32);
AT(gnv_extent, file_block, 0);
AT(gnv_extent, block, 8);
AT(gnv_extent, nblocks, 16);
AT(gnv_extent, first_crc, 24);

SIZE(gnv_member, 24);
AT(gnv_member, queues, 0);
AT(gnv_member, nqueues, 8);
AT(gnv_member, nsid, 12);
AT(gnv_member, lba_shift, 16);
AT(gnv_member, max_blocks, 20);

SIZE(gnv_map, 64);
AT(gnv_map, size_bytes, 0);
AT(gnv_map, extents, 8);
AT(gnv_map, nextents, 16);
AT(gnv_map, crcs, 24);
AT(gnv_map, members, 32);
AT(gnv_map, nmembers, 40);
AT(gnv_map, stripe_shift, 44);
AT(gnv_map, member_first_block, 48);
AT(gnv_map, dma_align, 56);

SIZE(gnv_region, 24);
AT(gnv_region, address, 0);
AT(gnv_region, len_bytes, 8);
AT(gnv_region, iova, 16);

SIZE(gnv_counters, 896);
AT(gnv_counters, count, 0);
AT(gnv_counters, latency, 128);

SIZE(gnv_port, 1152);
AT(gnv_port, queue, 0);
AT(gnv_port, timeout_ns, 8);
AT(gnv_port, flush_iova, 16);
AT(gnv_port, unawaited, 128);
AT(gnv_port, counters, 256);

SIZE(gnv_cache_set, 160);
AT(gnv_cache_set, tags, 0);
AT(gnv_cache_set, states, 64);
AT(gnv_cache_set, uses, 96);
AT(gnv_cache_set, lock, 128);
AT(gnv_cache_set, hand, 132);

SIZE(gnv_cache, 24);
AT(gnv_cache, sets, 0);
AT(gnv_cache, lines, 8);
AT(gnv_cache, nsets, 16);

SIZE(gnv_span, 40);
AT(gnv_span, off_bytes, 0);
AT(gnv_span, end_bytes, 8);
AT(gnv_span, first_block, 16);
AT(gnv_span, nblocks, 24);
AT(gnv_span, head_bytes, 32);
AT(gnv_span, tail_bytes, 36);

SIZE(gnv_writes, 72);
AT(gnv_writes, span, 0);
AT(gnv_writes, written, 40);
AT(gnv_writes, locked, 48);
AT(gnv_writes, crcs, 56);
AT(gnv_writes, edges, 64);

SIZE(gnv_view_state, 384);
AT(gnv_view_state, files, 0);
AT(gnv_view_state, nfiles, 8);
AT(gnv_view_state, ports, 16);
AT(gnv_view_state, nports, 24);
AT(gnv_view_state, nregions, 28);
AT(gnv_view_state, regions, 32);
AT(gnv_view_state, crc_table, 40);
AT(gnv_view_state, cache, 48);
AT(gnv_view_state, writes, 72);
AT(gnv_view_state, fault, 256);
AT(gnv_view_state, error, 260);
AT(gnv_view_state, timed_out, 264);
AT(gnv_view_state, edges_written, 268);

SIZE(gnv_aes, 256);
AT(gnv_aes, keys, 0);
AT(gnv_aes, table, 240);
AT(gnv_aes, first, 248);

SIZE(gnv_xts_key, 768);
AT(gnv_xts_key, encrypt, 0);
AT(gnv_xts_key, decrypt, 256);
AT(gnv_xts_key, tweak, 512);

SIZE(gnv_file_state, 128);
AT(gnv_file_state, view, 0);
AT(gnv_file_state, map, 8);
AT(gnv_file_state, first_block, 72);
AT(gnv_file_state, key, 80);
AT(gnv_file_state, read_fault, 88);
AT(gnv_file_state, write_fault, 92);

static_assert(GNV_SLOT_BLOCKS == 2 && GNV_PRP_ENTRIES == 128 && GNV_MAX_BUFFERS == 32 &&
	      GNV_DONE == 0x80000000);
static_assert(GNV_CRC_SKIP == 1024 && GNV_CRC_LANES == 2048 && GNV_CRC_ZEROS == 2080);
static_assert(GNV_AES_TABLE_WORDS == 1024 && GNV_EDGE_HEAD == 0 && GNV_EDGE_TAIL == 1);
static_assert(GNV_LINE_VALID == 0x80000000 && GNV_LINE_FILLING == 0x40000000);
static_assert(GNV_COMMANDS == 0 && GNV_POLLS == 5 && GNV_CACHE_MISSES == 13 &&
	      GNV_LATENCY_SHIFT == 10);
static_assert(GNV_FAULT_READ == 1 && GNV_FAULT_TIMEOUT == 4 && GNV_FAULT_NO_ROW == 11);
