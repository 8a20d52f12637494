/* A client's write leases and offers, and the guards on what it has published. */
#include <nvme/types.h>

#include "tests/unit/clients_bed.h"

static int offer_lease(uint32_t id)
{
	raw_pack(&raw,
		 (struct proto_piece){ raw_token(&raw, mine, O_WRONLY), 0, id,
				       .flags = WHOLE_OFFER | PROTO_PIECE_LEASE },
		 "", 0);
	return raw_send_pieces(&raw, PROTO_OFFER);
}

START_TEST(a_write_lease_needs_a_descriptor_that_may_write_and_a_sane_range)
{
	expect_ok(raw_set_up(&raw, mine));
	expect_eq(reserve(O_RDONLY, 0, BLOCK_BYTES), -EBADF);
	expect_eq(reserve(O_RDWR | O_APPEND, 0, BLOCK_BYTES), -EINVAL);
	expect_eq(reserve(O_WRONLY, 0, 0), -EINVAL);
	expect_eq(reserve(O_WRONLY, UINT64_MAX, 2), -EFBIG);
	expect_eq(reserve(O_WRONLY, 0, PROTO_MAX_RESERVED_BYTES + 1), -EFBIG);
	expect_eq(reserve(O_WRONLY, 0, GIB), -ENOSPC);
	expect_ok(raw_lease(&raw, mine, O_RDWR));
	expect_eq(run_command(GNV_OP_WRITE, raw.granted.nsid, 0), NVME_SC_NS_WRITE_PROTECTED);
	expect_eq(offer_lease(raw.granted.id), -EINVAL);
}
END_TEST

START_TEST(a_client_publishes_only_what_it_wrote_and_reads_nothing_that_it_reserved)
{
	uint32_t nsid, id, offered;
	struct guard *guard;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(reserve(O_WRONLY, 10, 6 * BLOCK_BYTES));
	nsid = raw.granted.nsid;
	id = raw.granted.id;
	unit_pattern(raw.memory->data, BLOCK_BYTES, 4 * BLOCK_BYTES, 3);
	expect_ok(run_command(GNV_OP_WRITE, nsid, 4));
	expect_eq(run_command(GNV_OP_READ, nsid, 3), NVME_SCT_MEDIA << 8 | NVME_SC_ACCESS_DENIED);
	expect_eq(run_command(GNV_OP_WRITE, nsid, 0), NVME_SC_LBA_RANGE);
	expect_eq(run_command(GNV_OP_WRITE, nsid, 6), NVME_SC_LBA_RANGE);
	expect_eq(call_with_id(PROTO_LEASE_RECORD, id), -EPERM);
	expect_ok(offer_lease(id));
	offered = raw.offered.id;
	expect_eq(offer_lease(id), -EINVAL);
	id = offered;
	expect_eq(run_command(GNV_OP_WRITE, nsid, 4), NVME_SC_INVALID_NS);
	expect_eq(clients_publish(clients, mine, 6 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(call_with_id(PROTO_OUTCOME, id), -EAGAIN);
	expect_ok(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard));
	clients_end_publish(clients, guard);
	expect_ok(call_with_id(PROTO_OUTCOME, id));
	expect_eq(bed_stat(bed, mine).st_size, 5 * BLOCK_BYTES);
	bed_expect(bed, mine, 0, 3 * BLOCK_BYTES, 1);
	bed_expect(bed, mine, 3 * BLOCK_BYTES, BLOCK_BYTES, BED_ZEROS);
	bed_expect(bed, mine, 4 * BLOCK_BYTES, BLOCK_BYTES, 3);
}
END_TEST

/* As one page of 64 KiB would be. */
static void write_back(uint64_t salt)
{
	static char page[16 * BLOCK_BYTES];

	unit_pattern(page, sizeof(page), 0, salt);
	expect_eq(guards_write_back(clients_guards(clients), mine, page, sizeof(page), 0),
		  sizeof(page));
}

START_TEST(writeback_spares_what_was_published_until_the_kernel_has_read_it_again)
{
	struct guard *guard;
	uint32_t id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(reserve(O_WRONLY, 10, 6 * BLOCK_BYTES));
	id = raw.granted.id;
	for (uint32_t block = 2; block <= 4; block += 2) {
		unit_pattern(raw.memory->data, BLOCK_BYTES, block * BLOCK_BYTES, 3);
		expect_ok(run_command(GNV_OP_WRITE, raw.granted.nsid, block));
	}
	expect_ok(offer_lease(id));
	id = raw.offered.id;
	expect_ok(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard));
	clients_end_publish(clients, guard);

	write_back(4);
	for (uint64_t block = 0; block < 16; block++)
		bed_expect(bed, mine, block * BLOCK_BYTES, BLOCK_BYTES,
			   block == 2 || block == 4 ? 3 : 4);
	guards_note_fill(clients_guards(clients), mine, 2 * BLOCK_BYTES, 3 * BLOCK_BYTES - 1);
	write_back(5);
	bed_expect(bed, mine, 0, 4 * BLOCK_BYTES, 5);
	bed_expect(bed, mine, 4 * BLOCK_BYTES, BLOCK_BYTES, 3);
	expect_ok(raw_put(&raw, id));
	write_back(6);
	bed_expect(bed, mine, 0, 16 * BLOCK_BYTES, 6);
}
END_TEST

START_TEST(an_offer_goes_when_it_is_put)
{
	struct guard *guard;
	uint32_t id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(reserve(O_WRONLY, 4 * BLOCK_BYTES, BLOCK_BYTES));
	id = raw.granted.id;
	expect_ok(run_command(GNV_OP_WRITE, raw.granted.nsid, 4));
	expect_eq(call_with_id(PROTO_OUTCOME, id), -EINVAL);
	expect_ok(offer_lease(id));
	id = raw.offered.id;
	expect_ok(raw_put(&raw, id));
	expect_eq(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(bed_stat(bed, mine).st_size, 3 * BLOCK_BYTES);
}
END_TEST

static uint32_t offer_block(uint32_t block)
{
	uint32_t id;

	expect_ok(reserve(O_WRONLY, (uint64_t)block * BLOCK_BYTES, BLOCK_BYTES));
	id = raw.granted.id;
	expect_ok(run_command(GNV_OP_WRITE, raw.granted.nsid, block));
	expect_ok(offer_lease(id));
	id = raw.offered.id;
	return id;
}

START_TEST(a_late_request_for_an_offer_is_not_taken_for_the_programs_own)
{
	struct guard *guard;

	expect_ok(raw_set_up(&raw, mine));
	offer_block(4);
	expect_ok(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard));
	clients_end_publish(clients, guard);
	expect_eq(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard), -EINTR);
	offer_block(6);
	raw_close(&raw);
	expect(raw_await_nothing_held(clients));
	expect_eq(clients_publish(clients, mine, 7 * BLOCK_BYTES, &guard), -EINTR);
	expect_eq(clients_publish(clients, mine, 7 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(bed_stat(bed, mine).st_size, 5 * BLOCK_BYTES);
	expect_ok(raw_connect(&raw, clients));
}
END_TEST

START_TEST(an_offer_that_its_client_gave_up_is_not_published_by_another)
{
	struct proto_request request = { .op = PROTO_OUTCOME, .withdraw = true };
	struct guard *guard;

	expect_ok(raw_set_up(&raw, mine));
	request.id = offer_block(4);
	expect_eq(call(request), -EAGAIN);
	expect_eq(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(call_with_id(PROTO_OUTCOME, request.id), -EAGAIN);
	expect_eq(bed_stat(bed, mine).st_size, 3 * BLOCK_BYTES);
}
END_TEST

static int offer_bytes(int oflags, uint64_t first_off, uint64_t second_off)
{
	struct attach_token token = raw_token(&raw, mine, oflags);
	char bytes[100];

	unit_pattern(bytes, sizeof(bytes), first_off, 3);
	raw_pack(&raw, (struct proto_piece){ token, first_off, 0, .flags = PROTO_PIECE_FIRST },
		 bytes, sizeof(bytes));
	raw_send_pieces(&raw, PROTO_OFFER);
	unit_pattern(bytes, sizeof(bytes), second_off, 3);
	raw_pack(&raw, (struct proto_piece){ token, second_off, 0, .flags = PROTO_PIECE_LAST },
		 bytes, sizeof(bytes));
	return raw_send_pieces(&raw, PROTO_OFFER);
}

START_TEST(bytes_are_offered_in_order_by_one_who_may_write_and_are_guarded)
{
	struct guard *guard;

	expect_ok(raw_set_up(&raw, mine));
	expect_eq(offer_bytes(O_RDONLY, 0, 100), -EBADF);
	expect_eq(offer_bytes(O_RDWR, 0, 99), -EINVAL);
	expect_eq(offer_bytes(O_RDWR, 0, INT64_MAX - 1), -EFBIG);
	expect_ok(offer_bytes(O_RDWR, 50, 2 * BLOCK_BYTES - 50));
	expect_ok(clients_publish(clients, mine, 2 * BLOCK_BYTES + 50, &guard));
	clients_end_publish(clients, guard);
	write_back(4);
	bed_expect(bed, mine, 0, 50, 4);
	bed_expect(bed, mine, 50, 100, 3);
	bed_expect(bed, mine, 150, 2 * BLOCK_BYTES - 200, 4);
	bed_expect(bed, mine, 2 * BLOCK_BYTES - 50, 100, 3);
	bed_expect(bed, mine, 2 * BLOCK_BYTES + 50, BLOCK_BYTES, 4);
	state_of(raw.offered.id)->nusers = 0; /* so the next call is the program's own */
	expect_eq(clients_publish(clients, mine, 2 * BLOCK_BYTES + 50, &guard), -EOPNOTSUPP);
}
END_TEST

const char unit_name[] = "offers of clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, a_write_lease_needs_a_descriptor_that_may_write_and_a_sane_range);
	tcase_add_test(tests,
		       a_client_publishes_only_what_it_wrote_and_reads_nothing_that_it_reserved);
	tcase_add_test(tests,
		       writeback_spares_what_was_published_until_the_kernel_has_read_it_again);
	tcase_add_test(tests, an_offer_goes_when_it_is_put);
	tcase_add_test(tests, a_late_request_for_an_offer_is_not_taken_for_the_programs_own);
	tcase_add_test(tests, an_offer_that_its_client_gave_up_is_not_published_by_another);
	tcase_add_test(tests, bytes_are_offered_in_order_by_one_who_may_write_and_are_guarded);
}
