/* The daemon's connections, against a client that asks for what it should not have. */
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "tests/unit/clients_bed.h"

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

const char unit_name[] = "clients";

void unit_add_tests(TCase *tests)
{
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_loop_test(tests, a_connection_starts_with_a_good_hello_or_ends, 0, 3);
	tcase_add_test(tests, the_daemon_takes_the_socket_that_any_thread_offers_and_nothing_else);
	tcase_add_test(tests, a_token_for_a_hello_works_once_and_for_nothing_else);
	tcase_add_test(tests, memory_that_could_fault_is_refused);
	tcase_add_test(tests, a_client_is_held_to_its_limits_and_others_are_served);
	tcase_add_loop_test(tests, a_message_of_the_wrong_size_ends_the_connection, 0, 2);
	tcase_add_test(tests, the_daemon_stops_though_a_client_never_reads_its_replies);
	tcase_add_test(tests, a_client_cannot_jam_the_daemon_through_its_eventfd);
	tcase_add_test(tests, a_cancel_lets_go_of_what_the_last_request_made_and_no_more);
}
