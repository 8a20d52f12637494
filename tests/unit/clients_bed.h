/* The fixture of the test_clients programs: a volume, its service to clients, and one of those. */
#ifndef TESTS_UNIT_CLIENTS_BED_H
#define TESTS_UNIT_CLIENTS_BED_H

#include "tests/unit/fs_bed.h"
#include "tests/unit/raw_client.h"

static struct bed *bed;
static struct clients *clients;
static struct raw_client raw;
static uint64_t mine;

static inline void set_up(void)
{
	bed = bed_simple(64 * MIB);
	mine = bed_file(bed, "mine", 3 * BLOCK_BYTES, 1);
	bed_file(bed, "secret", 3 * BLOCK_BYTES, 2);
	expect_ok(clients_start(&(struct clients_config){ bed->fs, (gid_t)-1, .no_direct = false },
				&clients, NULL));
	expect_ok(raw_connect(&raw, clients));
}

static inline void tear_down(void)
{
	raw_close(&raw);
	expect(raw_await_nothing_held(clients));
	clients_stop(clients);
	bed_finish(bed);
}

static inline int call(struct proto_request request)
{
	return raw_call(&raw, request, -1);
}

static inline int call_with_id(enum proto_op op, uint32_t id)
{
	return call((struct proto_request){ .op = op, .id = id });
}

static inline uint32_t run_command(uint8_t opcode, uint32_t nsid, uint32_t block)
{
	const uint32_t *outcome = &raw.memory->cq[raw.tail % RAW_DEPTH].outcome;
	uint32_t before = gnv_load_acquire(outcome);

	raw_ring(&raw, &(struct gnv_sqe){ opcode, .nsid = nsid, .prp1 = RAW_IOVA_OF(data),
					  .cdw10 = block });
	while (gnv_load_acquire(outcome) == before)
		sleep_ns(NS_PER_US);
	gnv_store_doorbell(&raw.memory->signals.cq_head, raw.tail % RAW_DEPTH);
	return *outcome >> GNV_CQE_STATUS_SHIFT & GNV_STATUS_MASK;
}

static inline int reserve(int oflags, uint64_t off_bytes, uint64_t len_bytes)
{
	return raw_take(&raw, PROTO_LEASE_WRITE,
			(struct proto_want){ raw_token(&raw, mine, oflags), off_bytes,
					     .len_bytes = len_bytes });
}

#define WHOLE_OFFER (PROTO_PIECE_FIRST | PROTO_PIECE_LAST)

static inline uint64_t count_leases(void)
{
	expect_ok(call_with_id(PROTO_STATS, 0));
	return raw.reply.stats.leases;
}

static inline struct proto_lease_state *state_of(uint32_t id)
{
	return &raw.shared->leases[id];
}

#endif
