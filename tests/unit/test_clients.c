/* The daemon's socket, against a client that asks for what it should not have. */
#include <nvme/types.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "fs/clients/caller.h"
#include "fs/clients/guard.h"
#include "tests/unit/fs_bed.h"
#include "tests/unit/raw_client.h"

static struct bed *bed;
static struct clients *clients;
static struct raw_client raw;
static uint64_t mine;

static void set_up(void)
{
	bed = bed_simple(64 * MIB);
	mine = bed_file(bed, "mine", 3 * BLOCK_BYTES, 1);
	bed_file(bed, "secret", 3 * BLOCK_BYTES, 2);
	expect_ok(clients_start(&(struct clients_config){ bed->fs, (gid_t)-1, false }, &clients,
				NULL));
	expect_ok(raw_connect(&raw, clients));
}

static void tear_down(void)
{
	raw_close(&raw);
	expect(raw_await_nothing_held(clients));
	clients_stop(clients);
	bed_finish(bed);
}

static int call(struct proto_request request)
{
	return raw_call(&raw, request, -1);
}

static int call_with_id(enum proto_op op, uint32_t id)
{
	return call((struct proto_request){ .op = op, .id = id });
}

static uint32_t run_command(uint8_t opcode, uint32_t nsid, uint32_t block)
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

static uint32_t read_block(uint32_t nsid, uint32_t block)
{
	return run_command(GNV_OP_READ, nsid, block);
}

static int reserve(int oflags, uint64_t off_bytes, uint64_t len_bytes)
{
	struct proto_request request = raw_lease(&raw, mine, oflags);

	request.lease.flags = PROTO_LEASE_WRITE;
	request.lease.off_bytes = off_bytes;
	request.lease.len_bytes = len_bytes;
	return call(request);
}

START_TEST(a_connection_starts_with_a_good_hello_or_ends)
{
	static const int errors[] = { -EPROTO, -EPROTONOSUPPORT, -ESTALE };
	struct proto_request request = raw_hello(&raw, mine);

	request.op = _i == 0 ? PROTO_STATS : PROTO_HELLO;
	request.hello.version += _i == 1;
	request.hello.token.bytes[15] ^= _i == 2;
	expect_eq(call(request), errors[_i]);
	expect_eq(call(raw_hello(&raw, mine)), -ENOTCONN);
}
END_TEST

static int offer(int fd, int cookie_of)
{
	struct connect_call offered = { .fd = fd };

	expect_ok(getsockopt(cookie_of, SOL_SOCKET, SO_COOKIE, &offered.cookie,
			     &(socklen_t){ sizeof(offered.cookie) }));
	clients_connect(clients, mine, gettid(), geteuid(), &offered, &(struct caller){ 0 });
	return offered.err;
}

static unsigned count_descriptors(void)
{
	unsigned count = 0;

	for (int fd = 0; fd < 1024; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

static void *offer_from_a_thread(void *ends)
{
	expect_ok(offer(((int *)ends)[1], ((int *)ends)[1]));
	return NULL;
}

START_TEST(the_daemon_takes_the_socket_that_any_thread_offers_and_nothing_else)
{
	const int so_passpidfd = 76;
	int ends[2], stream[2], pipe_ends[2];
	unsigned ndescriptors;
	pthread_t thread;

	expect_ok(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	expect_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, stream));
	expect_ok(pipe(pipe_ends));
	expect_eq(offer(1000, ends[1]), -EBADF);
	expect_eq(offer(ends[0], ends[1]), -ENOTSOCK);
	expect_eq(offer(stream[1], stream[1]), -ENOTSOCK);
	expect_eq(offer(pipe_ends[1], ends[1]), -ENOTSOCK);
	close(pipe_ends[1]);
	expect_eq(read(pipe_ends[0], &(char){ 0 }, 1), 0); /* so the daemon closed its copy */

	expect_ok(pthread_create(&thread, NULL, offer_from_a_thread, ends));
	expect_ok(pthread_join(thread, NULL));
	close(raw.sock);
	raw.sock = ends[0];
	expect_ok(raw_set_up(&raw, mine));

	/* Since Linux 6.5, this has each message bring the daemon a descriptor. */
	setsockopt(ends[1], SOL_SOCKET, so_passpidfd, &(int){ 1 }, sizeof(int));
	ndescriptors = count_descriptors();
	for (int i = 0; i < 100; i++)
		expect_ok(call_with_id(PROTO_STATS, 0));
	expect(count_descriptors() < ndescriptors + 50);
}
END_TEST

START_TEST(a_token_works_once_and_carries_its_access_mode)
{
	struct proto_request lease = raw_lease(&raw, mine, O_RDWR),
			     old = raw_lease(&raw, mine, O_RDONLY);

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(call(lease));
	expect_eq(call(lease), -ESTALE);
	expect_eq(call(raw_lease(&raw, mine, O_WRONLY | O_APPEND)), -EBADF);
	expect_eq(call(raw_lease(&raw, mine, O_ACCMODE)), -EBADF);
	for (unsigned i = 0; i < TOKENS; i++)
		raw_token(&raw, mine, O_RDONLY);
	expect_eq(call(old), -ESTALE);
}
END_TEST

START_TEST(a_client_reads_its_leased_blocks_and_no_others)
{
	uint8_t want[BLOCK_BYTES];
	uint32_t nsid, id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(call(raw_lease(&raw, mine, O_RDONLY)));
	nsid = raw.reply.lease.nsid;
	id = raw.reply.lease.id;
	expect_eq(raw.reply.lease.nextents, 0);
	expect_ok(read_block(nsid, 2));
	unit_pattern(want, sizeof(want), 2 * BLOCK_BYTES, 1);
	expect_ok(memcmp(raw.memory->data, want, sizeof(want)));
	expect_eq(read_block(nsid, 3), NVME_SC_LBA_RANGE);
	expect_eq(read_block(nsid + 1, 0), NVME_SC_INVALID_NS);
	expect_eq(call_with_id(PROTO_LEASE_EXTENTS, id), -EPERM);
	expect_eq(call_with_id(PROTO_DOORBELLS, 0), -EPERM);
	expect_ok(call_with_id(PROTO_LEASE_PUT, id));
	expect_eq(call_with_id(PROTO_LEASE_PUT, id), -EINVAL);
	expect_eq(read_block(nsid, 0), NVME_SC_INVALID_NS);
}
END_TEST

START_TEST(a_write_lease_needs_a_descriptor_that_may_write_and_a_sane_range)
{
	expect_ok(raw_set_up(&raw, mine));
	expect_eq(reserve(O_RDONLY, 0, BLOCK_BYTES), -EBADF);
	expect_eq(reserve(O_RDWR | O_APPEND, 0, BLOCK_BYTES), -EINVAL);
	expect_eq(reserve(O_WRONLY, 0, 0), -EINVAL);
	expect_eq(reserve(O_WRONLY, UINT64_MAX, 2), -EFBIG);
	expect_eq(reserve(O_WRONLY, 0, PROTO_MAX_RESERVED_BYTES + 1), -EFBIG);
	expect_eq(reserve(O_WRONLY, 0, GIB), -ENOSPC);
	expect_ok(call(raw_lease(&raw, mine, O_RDWR)));
	expect_eq(run_command(GNV_OP_WRITE, raw.reply.lease.nsid, 0), NVME_SC_NS_WRITE_PROTECTED);
	expect_eq(call_with_id(PROTO_LEASE_OFFER, raw.reply.lease.id), -EINVAL);
}
END_TEST

START_TEST(a_client_publishes_only_what_it_wrote_and_reads_nothing_that_it_reserved)
{
	struct guard *guard;
	uint32_t nsid, id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(reserve(O_WRONLY, 10, 6 * BLOCK_BYTES));
	nsid = raw.reply.lease.nsid;
	id = raw.reply.lease.id;
	unit_pattern(raw.memory->data, BLOCK_BYTES, 4 * BLOCK_BYTES, 3);
	expect_ok(run_command(GNV_OP_WRITE, nsid, 4));
	expect_eq(read_block(nsid, 3), NVME_SCT_MEDIA << 8 | NVME_SC_ACCESS_DENIED);
	expect_eq(run_command(GNV_OP_WRITE, nsid, 0), NVME_SC_LBA_RANGE);
	expect_eq(run_command(GNV_OP_WRITE, nsid, 6), NVME_SC_LBA_RANGE);
	expect_eq(call_with_id(PROTO_LEASE_RECORD, id), -EPERM);
	expect_ok(call_with_id(PROTO_LEASE_OFFER, id));
	expect_eq(call_with_id(PROTO_LEASE_OFFER, id), -EINVAL);
	expect_eq(run_command(GNV_OP_WRITE, nsid, 4), NVME_SC_INVALID_NS);
	expect_eq(clients_publish(clients, mine, 6 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(call_with_id(PROTO_LEASE_OUTCOME, id), -EAGAIN);
	expect_ok(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard));
	clients_end_publish(clients, guard);
	expect_ok(call_with_id(PROTO_LEASE_OUTCOME, id));
	expect_eq(bed_stat(bed, mine).st_size, 5 * BLOCK_BYTES);
	bed_expect(bed, mine, 0, 3 * BLOCK_BYTES, 1);
	bed_expect(bed, mine, 3 * BLOCK_BYTES, BLOCK_BYTES, BED_ZEROS);
	bed_expect(bed, mine, 4 * BLOCK_BYTES, BLOCK_BYTES, 3);
}
END_TEST

START_TEST(a_client_that_spoils_its_own_buffer_does_not_blame_the_disk)
{
	struct gnv_sqe sqe = { GNV_OP_READ, .prp1 = RAW_IOVA_OF(data) };

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(call(raw_lease(&raw, mine, O_RDONLY)));
	sqe.nsid = raw.reply.lease.nsid;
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

START_TEST(memory_that_could_fault_is_refused)
{
	struct proto_request request = raw_map(2 * RAW_IOVA);
	int unsealed = memfd_create("unsealed", MFD_CLOEXEC);

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(ftruncate(unsealed, MIB));
	expect_eq(raw_call(&raw, request, unsealed), -EINVAL);
	expect_eq(raw_call(&raw, request, -1), -EINVAL);
	request.map.is_device = true;
	expect_eq(raw_call(&raw, request, unsealed), -EINVAL);
	request = raw_map(2 * RAW_IOVA);
	request.map.len_bytes += GNV_PAGE_BYTES;
	expect_eq(raw_call(&raw, request, raw.region.fd), -EINVAL);
	expect_eq(call((struct proto_request){ PROTO_UNMAP, .map.address = RAW_IOVA }), -EBUSY);
	/* Everyone's table of writers. */
	expect(mmap(NULL, GNV_PAGE_BYTES, PROT_WRITE, MAP_SHARED, raw.hello_fds.fd[1], 0) ==
	       MAP_FAILED);
	close(unsealed);
}
END_TEST

START_TEST(a_client_is_held_to_its_limits_and_others_are_served)
{
	struct raw_client other;

	expect_ok(raw_set_up(&raw, mine));
	for (unsigned i = 1; i < CLIENT_MAX_MAPPINGS; i++)
		expect_ok(raw_call(&raw, raw_map((i + 1) * RAW_IOVA), raw.region.fd));
	expect_eq(raw_call(&raw, raw_map(TIB), raw.region.fd), -ENOMEM);
	expect(strstr(raw.reply.text.text, "too many buffers"));
	for (unsigned i = 1; i < SOFT_MAX_QUEUES; i++)
		expect_ok(call(raw_queue()));
	expect_eq(call(raw_queue()), -EBUSY);
	for (unsigned i = 0; i < PROTO_MAX_LEASES; i++)
		expect_ok(call(raw_lease(&raw, mine, O_RDONLY)));
	expect_eq(call(raw_lease(&raw, mine, O_RDONLY)), -EMFILE);

	expect_ok(raw_connect(&other, clients));
	expect_ok(raw_set_up(&other, mine));
	expect_ok(raw_call(&other, raw_lease(&other, mine, O_RDONLY), -1));
	raw_close(&other);
}
END_TEST

START_TEST(a_message_of_the_wrong_size_ends_the_connection)
{
	char junk[2 * sizeof(struct proto_request)] = { 0 };

	expect_ok(raw_set_up(&raw, mine));
	expect_eq(call_with_id(1000, 0), -EOPNOTSUPP);
	expect_ok(proto_send(raw.sock, junk, _i ? sizeof(junk) : 3, NULL));
	expect_eq(call_with_id(PROTO_STATS, 0), -ENOTCONN);
}
END_TEST

START_TEST(the_daemon_stops_though_a_client_never_reads_its_replies)
{
	struct proto_request request = { .op = PROTO_STATS };

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(call(raw_lease(&raw, mine, O_RDONLY)));
	for (int nfull = 0; nfull < 20; nfull++, sleep_ns(NS_PER_MS))
		while (send(raw.sock, &request, sizeof(request), MSG_DONTWAIT) > 0)
			nfull = 0;
	clients_stop(clients);
	expect_ok(clients_start(&(struct clients_config){ bed->fs, (gid_t)-1, false }, &clients,
				NULL));
}
END_TEST

/* A read or a write of that eventfd by the daemon would now block for good. */
START_TEST(a_client_cannot_jam_the_daemon_through_its_eventfd)
{
	expect_ok(raw_set_up(&raw, mine));
	expect_ok(fcntl(raw.hello_fds.fd[2], F_SETFL, 0));
	expect_ok(eventfd_write(raw.hello_fds.fd[2], UINT64_MAX - 1));
	for (uint32_t i = 1; i < 20; i++, sleep_ns(NS_PER_MS))
		expect_ok(call_with_id(PROTO_POLL, i % 2));
	expect(fcntl(raw.hello_fds.fd[2], F_GETFL) == O_RDWR);
	expect_eq(poll(&(struct pollfd){ raw.hello_fds.fd[2], POLLOUT, 0 }, 1, 0), 0);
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
	id = raw.reply.lease.id;
	for (uint32_t block = 2; block <= 4; block += 2) {
		unit_pattern(raw.memory->data, BLOCK_BYTES, block * BLOCK_BYTES, 3);
		expect_ok(run_command(GNV_OP_WRITE, raw.reply.lease.nsid, block));
	}
	expect_ok(call_with_id(PROTO_LEASE_OFFER, id));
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
	expect_ok(call_with_id(PROTO_LEASE_PUT, id));
	write_back(6);
	bed_expect(bed, mine, 0, 16 * BLOCK_BYTES, 6);
}
END_TEST

START_TEST(an_offer_goes_with_its_lease)
{
	struct guard *guard;
	uint32_t id;

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(reserve(O_WRONLY, 4 * BLOCK_BYTES, BLOCK_BYTES));
	id = raw.reply.lease.id;
	expect_ok(run_command(GNV_OP_WRITE, raw.reply.lease.nsid, 4));
	expect_eq(call_with_id(PROTO_LEASE_OUTCOME, id), -EINVAL);
	expect_ok(call_with_id(PROTO_LEASE_OFFER, id));
	expect_ok(call_with_id(PROTO_LEASE_PUT, id));
	expect_eq(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(bed_stat(bed, mine).st_size, 3 * BLOCK_BYTES);
}
END_TEST

static uint32_t offer_block(uint32_t block)
{
	uint32_t id;

	expect_ok(reserve(O_WRONLY, (uint64_t)block * BLOCK_BYTES, BLOCK_BYTES));
	id = raw.reply.lease.id;
	expect_ok(run_command(GNV_OP_WRITE, raw.reply.lease.nsid, block));
	expect_ok(call_with_id(PROTO_LEASE_OFFER, id));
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
	struct proto_request request = { .op = PROTO_LEASE_OUTCOME,
					 .publish_flags = PROTO_PUBLISH_WITHDRAW };
	struct guard *guard;

	expect_ok(raw_set_up(&raw, mine));
	request.id = offer_block(4);
	expect_eq(call(request), -EAGAIN);
	expect_eq(clients_publish(clients, mine, 5 * BLOCK_BYTES, &guard), -EOPNOTSUPP);
	expect_eq(call_with_id(PROTO_LEASE_OUTCOME, request.id), -EAGAIN);
	expect_eq(bed_stat(bed, mine).st_size, 3 * BLOCK_BYTES);
}
END_TEST

const char unit_name[] = "clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_loop_test(tests, a_connection_starts_with_a_good_hello_or_ends, 0, 3);
	tcase_add_test(tests, the_daemon_takes_the_socket_that_any_thread_offers_and_nothing_else);
	tcase_add_test(tests, a_token_works_once_and_carries_its_access_mode);
	tcase_add_test(tests, a_client_reads_its_leased_blocks_and_no_others);
	tcase_add_test(tests, a_client_cannot_jam_the_daemon_through_its_eventfd);
	tcase_add_test(tests, a_write_lease_needs_a_descriptor_that_may_write_and_a_sane_range);
	tcase_add_test(tests,
		       a_client_publishes_only_what_it_wrote_and_reads_nothing_that_it_reserved);
	tcase_add_test(tests,
		       writeback_spares_what_was_published_until_the_kernel_has_read_it_again);
	tcase_add_test(tests, an_offer_goes_with_its_lease);
	tcase_add_test(tests, a_late_request_for_an_offer_is_not_taken_for_the_programs_own);
	tcase_add_test(tests, an_offer_that_its_client_gave_up_is_not_published_by_another);
	tcase_add_test(tests, a_client_that_spoils_its_own_buffer_does_not_blame_the_disk);
	tcase_add_test(tests, memory_that_could_fault_is_refused);
	tcase_add_test(tests, a_client_is_held_to_its_limits_and_others_are_served);
	tcase_add_loop_test(tests, a_message_of_the_wrong_size_ends_the_connection, 0, 2);
	tcase_add_test(tests, the_daemon_stops_though_a_client_never_reads_its_replies);
}
