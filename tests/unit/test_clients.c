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
	expect_ok(clients_start(&(struct clients_config){ bed->fs, (gid_t)-1, .no_direct = false },
				&clients, NULL));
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
	return raw_take(&raw, PROTO_LEASE_WRITE,
			(struct proto_want){ raw_token(&raw, mine, oflags), off_bytes,
					     .len_bytes = len_bytes });
}

#define WHOLE_OFFER (PROTO_PIECE_FIRST | PROTO_PIECE_LAST)

static int offer_lease(uint32_t id)
{
	raw_pack(&raw,
		 (struct proto_piece){ raw_token(&raw, mine, O_WRONLY), 0, id,
				       .flags = WHOLE_OFFER | PROTO_PIECE_LEASE },
		 "", 0);
	return raw_send_pieces(&raw, PROTO_OFFER);
}

static uint64_t count_leases(void)
{
	expect_ok(call_with_id(PROTO_STATS, 0));
	return raw.reply.stats.leases;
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

START_TEST(a_token_for_a_hello_works_once_and_for_nothing_else)
{
	struct proto_request hello = { PROTO_HELLO, .hello.version = PROTO_VERSION };
	struct proto_want want = { .len_bytes = 1 };
	struct raw_client other;

	tokens_issue(clients, &(struct grant){ .ino = mine, .oflags = O_RDWR }, &hello.hello.token);
	tokens_issue(clients, &(struct grant){ .ino = mine, .oflags = O_RDWR }, &want.token);
	expect_ok(call(hello));
	expect_eq(raw_take(&raw, PROTO_LEASE_CURRENT, want), -EBADF);
	expect_ok(raw_connect(&other, clients));
	expect_eq(raw_call(&other, hello, -1), -ESTALE);
	raw_close(&other);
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
	expect_eq(read_block(nsid, 3), NVME_SCT_MEDIA << 8 | NVME_SC_ACCESS_DENIED);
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
		expect_ok(raw_lease(&raw, mine, O_RDONLY));
	expect_eq(raw_lease(&raw, mine, O_RDONLY), -EMFILE);

	expect_ok(raw_connect(&other, clients));
	expect_ok(raw_set_up(&other, mine));
	expect_ok(raw_lease(&other, mine, O_RDONLY));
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
	expect_ok(raw_lease(&raw, mine, O_RDONLY));
	for (int nfull = 0; nfull < 20; nfull++, sleep_ns(NS_PER_MS))
		while (send(raw.sock, &request, sizeof(request), MSG_DONTWAIT) > 0)
			nfull = 0;
	raw.pass = 0;
	clients_stop(clients);
	expect_ok(clients_start(&(struct clients_config){ bed->fs, (gid_t)-1, .no_direct = false },
				&clients, NULL));
	raw.clients = clients;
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

static struct proto_lease_state *state_of(uint32_t id)
{
	return &raw.shared->leases[id];
}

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

START_TEST(a_cancel_lets_go_of_what_the_last_request_made_and_no_more)
{
	const struct proto_request cancel = { PROTO_CANCEL, .one_way = true };

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(raw_lease(&raw, mine, O_RDONLY));
	expect_ok(raw_lease(&raw, mine, O_RDONLY) ?: call(cancel) ?: call(cancel));
	expect_ok(call(raw_queue()) ?: call(cancel));
	expect_ok(raw_call(&raw, raw_map(2 * RAW_IOVA), raw.region.fd) ?: call(cancel));
	expect_eq(count_leases(), 1);
	expect(raw.reply.stats.queues == 1 && raw.reply.stats.mappings == 1);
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

static struct attach_token template_token(uint64_t dir, uint64_t age_ns)
{
	struct attach_reply attach;

	clients_attach_template(clients, dir, &(struct fs_new){ S_IFREG | 0666, 022, 7, .gid = 8 },
				now_ns() - age_ns, &attach);
	return attach.token;
}

static int install(struct attach_token token, uint32_t id, const char *name)
{
	char following[64] = "x";

	strcat(following, name);
	raw_pack(
		&raw,
		(struct proto_piece){ token, 0, id,
				      .flags = WHOLE_OFFER | PROTO_PIECE_LEASE | PROTO_PIECE_TAIL },
		following, strlen(following));
	return raw_send_pieces(&raw, PROTO_INSTALL);
}

static uint32_t take_new(uint64_t dir)
{
	expect_ok(raw_take(&raw, PROTO_LEASE_WRITE,
			   (struct proto_want){ template_token(dir, 0), 0, .len_bytes = 1 }));
	return raw.granted.id;
}

START_TEST(a_new_file_is_installed_only_in_the_folder_of_a_fresh_template)
{
	uint64_t dir = bed_make(bed, FS_ROOT_INO, "dir", S_IFDIR | 0755);
	struct attach_reply folder;
	struct attach_token before;
	uint32_t id;

	expect_ok(raw_set_up(&raw, mine));
	clients_attach_folder(clients, dir, 0, &folder);
	expect_eq(raw_take(&raw, PROTO_LEASE_WRITE,
			   (struct proto_want){ folder.token, 0, .len_bytes = 1 }),
		  -EBADF);
	expect_eq(raw_take(&raw, PROTO_LEASE_CURRENT,
			   (struct proto_want){ .token = template_token(dir, 0) }),
		  -EBADF);
	expect_ok(reserve(O_RDWR, 0, 1));
	expect_eq(install(template_token(dir, 0), raw.granted.id, "old"), -EINVAL);
	expect_eq(install(template_token(dir, 0), take_new(dir), "../out"), -EINVAL);
	id = take_new(dir);
	expect_eq(install(folder.token, id, "new"), -EINVAL);
	expect_eq(install(template_token(FS_ROOT_INO, 0), id, "new"), -EINVAL);
	expect_eq(install(template_token(dir, 11 * NS_PER_S), id, "new"), -ESTALE);
	before = template_token(dir, 0);
	clients_revoke_folder(clients, dir);
	expect_eq(install(before, id, "new"), -ESTALE);
	expect_eq(install(template_token(dir, NS_PER_S), id, "new"), -ESTALE);
	expect_ok(install(template_token(dir, 0), id, "new"));
	expect_eq(install(template_token(dir, 0), id, "again"), -EINVAL);
	expect_eq(bed_stat(bed, bed_find(bed, dir, "new")).st_mode, S_IFREG | 0644);
	expect_eq(bed_stat(bed, bed_find(bed, dir, "new")).st_uid, 7);
}
END_TEST

START_TEST(a_file_that_the_kernel_knows_is_not_replaced_and_a_parked_one_goes_with_its_client)
{
	struct stat known;
	char parked[32];

	expect_ok(raw_set_up(&raw, mine));
	expect_ok(fs_lookup(bed->fs, FS_ROOT_INO, "secret", &known));
	expect_ok(install(template_token(FS_ROOT_INO, 0), take_new(FS_ROOT_INO), "secret"));
	snprintf(parked, sizeof(parked), PROTO_PARKED_NAME, raw.offered.parked_ino);
	expect_eq(bed_find(bed, FS_ROOT_INO, "secret"), known.st_ino);
	expect_eq(bed_find(bed, FS_ROOT_INO, parked), raw.offered.parked_ino);
	raw_close(&raw);
	expect(raw_await_nothing_held(clients));
	expect_eq(bed_find(bed, FS_ROOT_INO, parked), 0);
	fs_forget(bed->fs, known.st_ino, 1);
	expect_ok(raw_connect(&raw, clients));
}
END_TEST

START_TEST(a_name_is_found_only_where_the_permission_is_plain)
{
	static const struct {
		mode_t dir, file;
		uid_t uid;
		int err;
	} cases[] = {
		{ 0700, 0400, 0, 0 },       { 0700, 0244, 0, -EACCES }, { 0655, 0644, 0, -EACCES },
		{ 0711, 0644, 5, 0 },       { 0711, 0604, 5, -EACCES }, { 0711, 0640, 5, -EACCES },
		{ 0701, 0644, 5, -EACCES },
	};
	struct attach_reply folder;

	expect_ok(raw_set_up(&raw, mine));
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		expect_ok(fs_setattr(bed->fs, FS_ROOT_INO,
				     &(struct stat){ .st_mode = cases[i].dir },
				     FS_SET_MODE | FS_SET_UID, NULL));
		expect_ok(fs_setattr(bed->fs, mine, &(struct stat){ .st_mode = cases[i].file },
				     FS_SET_MODE | FS_SET_UID, NULL));
		clients_attach_folder(clients, FS_ROOT_INO, cases[i].uid, &folder);
		strcpy(raw.shared->transfer.take.names[0], "mine");
		expect_eq(raw_take(&raw, PROTO_LEASE_SNAPSHOT,
				   (struct proto_want){ folder.token, 0, .len_bytes = 1 }),
			  cases[i].err);
	}
}
END_TEST

const char unit_name[] = "clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_loop_test(tests, a_connection_starts_with_a_good_hello_or_ends, 0, 3);
	tcase_add_test(tests, the_daemon_takes_the_socket_that_any_thread_offers_and_nothing_else);
	tcase_add_test(tests, a_token_works_while_its_file_is_open_and_carries_its_access_mode);
	tcase_add_test(tests, a_token_for_a_hello_works_once_and_for_nothing_else);
	tcase_add_test(tests, a_client_reads_its_leased_blocks_and_no_others);
	tcase_add_test(tests, a_client_cannot_jam_the_daemon_through_its_eventfd);
	tcase_add_test(tests, a_write_lease_needs_a_descriptor_that_may_write_and_a_sane_range);
	tcase_add_test(tests,
		       a_client_publishes_only_what_it_wrote_and_reads_nothing_that_it_reserved);
	tcase_add_test(tests,
		       writeback_spares_what_was_published_until_the_kernel_has_read_it_again);
	tcase_add_test(tests, an_offer_goes_when_it_is_put);
	tcase_add_test(tests, a_late_request_for_an_offer_is_not_taken_for_the_programs_own);
	tcase_add_test(tests, an_offer_that_its_client_gave_up_is_not_published_by_another);
	tcase_add_test(tests, a_client_that_spoils_its_own_buffer_does_not_blame_the_disk);
	tcase_add_test(tests, a_lease_of_a_range_serves_that_range_and_outlasts_writes_to_others);
	tcase_add_test(tests, a_watch_hears_of_any_change_and_moves_the_futex);
	tcase_add_test(tests, a_cancel_lets_go_of_what_the_last_request_made_and_no_more);
	tcase_add_test(tests, bytes_are_offered_in_order_by_one_who_may_write_and_are_guarded);
	tcase_add_test(tests, a_new_file_is_installed_only_in_the_folder_of_a_fresh_template);
	tcase_add_test(
		tests,
		a_file_that_the_kernel_knows_is_not_replaced_and_a_parked_one_goes_with_its_client);
	tcase_add_test(tests, a_name_is_found_only_where_the_permission_is_plain);
	tcase_add_test(tests, memory_that_could_fault_is_refused);
	tcase_add_test(tests, a_client_is_held_to_its_limits_and_others_are_served);
	tcase_add_loop_test(tests, a_message_of_the_wrong_size_ends_the_connection, 0, 2);
	tcase_add_test(tests, the_daemon_stops_though_a_client_never_reads_its_replies);
}
