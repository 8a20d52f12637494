/* What a client can read under its leases, and how it hears of changes. */
#include <nvme/types.h>

#include "tests/unit/clients_bed.h"

static uint32_t read_block(uint32_t nsid, uint32_t block)
{
	return run_command(GNV_OP_READ, nsid, block);
}

START_TEST(a_token_works_while_its_file_is_open_and_carries_its_access_mode)
{
	struct proto_want want = { .len_bytes = 1 };

	expect_ok(raw_set_up(&raw, mine));
	want.token = raw_token(&raw, mine, O_RDWR);
	for (unsigned i = 0; i < 2 * TOKENS; i++)
		clients_attach_folder(clients, FS_ROOT_INO, 0, &(struct attach_reply){ 0 });
	expect_ok(raw_take(&raw, PROTO_LEASE_CURRENT, want));
	expect_ok(raw_take(&raw, PROTO_LEASE_WRITE, want));
	expect_eq(raw_lease(&raw, mine, O_WRONLY | O_APPEND), -EBADF);
	expect_eq(raw_take(&raw, PROTO_LEASE_CURRENT, want), -ESTALE);
	expect_eq(raw_lease(&raw, mine, O_ACCMODE), -EBADF);
}
END_TEST

START_TEST(a_client_reads_its_leased_blocks_and_no_others)
{
	uint8_t want[BLOCK_BYTES];
	uint32_t nsid, id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(raw_lease(&raw, mine, O_RDONLY));
	nsid = raw.granted.nsid;
	id = raw.granted.id;
	expect_eq(raw.granted.nextents, 0);
	expect_ok(read_block(nsid, 2));
	unit_pattern(want, sizeof(want), 2 * BLOCK_BYTES, 1);
	expect_ok(memcmp(raw.memory->data, want, sizeof(want)));
	expect_eq(read_block(nsid, 3), NVME_SC_LBA_RANGE);
	expect_eq(read_block(nsid + 1, 0), NVME_SC_INVALID_NS);
	expect_eq(call_with_id(PROTO_LEASE_EXTENTS, id), -EPERM);
	expect_eq(call_with_id(PROTO_LEASE_TABLE, id), -EPERM);
	expect_eq(call_with_id(PROTO_DOORBELLS, 0), -EPERM);
	expect_ok(raw_put(&raw, id));
	expect_ok(raw_put(&raw, id));
	expect_eq(count_leases(), 0);
	expect_eq(read_block(nsid, 0), NVME_SC_INVALID_NS);
}
END_TEST

START_TEST(a_client_that_spoils_its_own_buffer_does_not_blame_the_disk)
{
	struct gnv_sqe sqe = { GNV_OP_READ, .prp1 = RAW_IOVA_OF(data) };

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(raw_lease(&raw, mine, O_RDONLY));
	sqe.nsid = raw.granted.nsid;
	/* Two reads into one place, behind one doorbell. */
	raw.memory->sq[raw.tail++] = sqe;
	sqe.cdw10 = 1;
	raw_ring(&raw, &sqe);
	while (!gnv_load_acquire(&raw.memory->cq[1].outcome))
		sleep_ns(NS_PER_US);
	expect_eq((raw.memory->cq[0].outcome | raw.memory->cq[1].outcome) >> GNV_CQE_STATUS_SHIFT,
		  0);
	expect(!*bed->log);
}
END_TEST

START_TEST(a_lease_of_a_range_serves_that_range_and_outlasts_writes_to_others)
{
	struct proto_take *take;

	expect_ok(raw_set_up(&raw, mine));
	take = &raw.shared->transfer.take;
	take->wants[0] =
		(struct proto_want){ raw_token(&raw, mine, O_RDONLY), BLOCK_BYTES, .len_bytes = 1 };
	take->wants[1] = take->wants[2] = take->wants[3] = take->wants[0];
	take->wants[1].off_bytes += 9;
	take->wants[2].off_bytes += BLOCK_BYTES;
	take->wants[3].token.bytes[15] ^= 1;
	expect_ok(call(
		(struct proto_request){ PROTO_LEASE_TAKE, .list = { 4, PROTO_LEASE_CURRENT } }));
	expect_eq(take->granted[1].id, take->granted[0].id);
	expect_eq(take->granted[3].err, -ESTALE);
	expect_eq(count_leases(), 2);
	expect_eq(read_block(take->granted[0].nsid, 0), NVME_SC_LBA_RANGE);
	expect_ok(read_block(take->granted[0].nsid, 1));
	expect_eq(read_block(take->granted[0].nsid, 2), NVME_SC_LBA_RANGE);
	bed_write(bed, mine, 0, BLOCK_BYTES, 2);
	expect(!state_of(take->granted[0].id)->stale && !state_of(take->granted[2].id)->stale);
	bed_write(bed, mine, MIB, 1, 2);
	expect(!state_of(take->granted[0].id)->stale && state_of(take->granted[2].id)->stale);
}
END_TEST

START_TEST(a_watch_hears_of_any_change_and_moves_the_futex)
{
	expect_ok(raw_set_up(&raw, mine));
	expect_ok(raw_take(&raw, PROTO_LEASE_WATCH,
			   (struct proto_want){ .token = raw_token(&raw, mine, O_RDONLY) }));
	expect(!state_of(raw.granted.id)->stale && !raw.shared->nchanges);
	bed_write(bed, mine, BLOCK_BYTES, 1, 2);
	expect(state_of(raw.granted.id)->stale && raw.shared->nchanges == 1);
}
END_TEST

const char unit_name[] = "read leases of clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, a_token_works_while_its_file_is_open_and_carries_its_access_mode);
	tcase_add_test(tests, a_client_reads_its_leased_blocks_and_no_others);
	tcase_add_test(tests, a_client_that_spoils_its_own_buffer_does_not_blame_the_disk);
	tcase_add_test(tests, a_lease_of_a_range_serves_that_range_and_outlasts_writes_to_others);
	tcase_add_test(tests, a_watch_hears_of_any_change_and_moves_the_futex);
}
