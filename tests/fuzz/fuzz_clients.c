/* Fuzzes the daemon's socket and its queues. An input is a list of steps for one client, each a
 * sound request or command that the input then spoils. Afterwards the daemon must hold nothing. */
#include <stdlib.h>
#include <string.h>

#include "fs/clients/internal.h"
#include "fs/core/fs.h"
#include "tests/unit/raw_client.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct input {
	const uint8_t *data;
	size_t left;
};

static struct fs *fs;
static struct clients *clients;
static uint64_t ino;
static char contents[5 * BLOCK_BYTES];

static void require(bool ok)
{
	if (!ok)
		abort();
}

static void copy_in_memory(struct block_dev *dev, struct block_req *req)
{
	static char bytes[FS_MIN_DEVICE_BYTES];

	require(req->off_bytes + req->len_bytes <= dev->size_bytes);
	if (req->op == BLOCK_READ)
		memcpy(req->buf, bytes + req->off_bytes, req->len_bytes);
	else if (req->op == BLOCK_WRITE)
		memcpy(bytes + req->off_bytes, req->buf, req->len_bytes);
	block_complete(req, 0);
}

static void start_daemon(void)
{
	static const struct block_ops ops = { .submit = copy_in_memory };
	static struct block_dev dev = { &ops, "memory", FS_MIN_DEVICE_BYTES,
					512,  -1,       .writable = true };
	struct block_dev *devs[] = { &dev };
	struct stat st;

	require(!fs_format(devs, 1, &(struct fs_format_options){ 0 }, NULL, NULL));
	require(!fs_open(devs, 1, &(struct fs_options){ 0 }, &fs, NULL));
	require(!fs_create(fs, FS_ROOT_INO, "file", &(struct fs_new){ .mode = S_IFREG | 0600 },
			   &st));
	ino = st.st_ino;
	for (uint64_t i = 0; i < 20; i++)
		require(fs_write(fs, ino, contents, sizeof(contents), i * 7 * BLOCK_BYTES + i) > 0);
	require(!clients_start(&(struct clients_config){ .fs = fs, .direct_group = (gid_t)-1 },
			       &clients, NULL));
}

static uint8_t next(struct input *input)
{
	if (!input->left)
		return 0;
	input->left--;
	return *input->data++;
}

static void spoil(struct input *input, void *object, size_t len_bytes)
{
	for (unsigned count = next(input) % 8; count; count--) {
		size_t at = next(input) % len_bytes;

		((uint8_t *)object)[at] ^= next(input);
	}
}

static struct attach_token some_token(struct raw_client *raw, struct input *input)
{
	struct attach_reply attach;
	uint8_t kind = next(input) % 8;

	if (kind < 5)
		return raw_token(raw, ino - (kind == 4), kind ? kind - 1 : O_RDWR);
	if (kind == 5)
		clients_attach_folder(clients, FS_ROOT_INO, 0, &attach);
	else
		clients_attach_template(clients, FS_ROOT_INO,
					&(struct fs_new){ .mode = S_IFREG | 0600 }, now_ns(),
					&attach);
	return attach.token;
}

static struct proto_request make_wants(struct raw_client *raw, struct input *input)
{
	struct proto_request request = { PROTO_LEASE_TAKE,
					 .list = { 1 + next(input) % 3U, (1U + next(input)) % 4 } };
	struct proto_take *take = &raw->shared->transfer.take;
	struct attach_token token = some_token(raw, input);

	for (uint32_t i = 0; i < request.list.count; i++) {
		take->wants[i] =
			(struct proto_want){ token, .to_bytes = next(input) * UINT64_C(4096) };
		take->wants[i].off_bytes = next(input) * UINT64_C(2500);
		take->wants[i].len_bytes = 1 + next(input) * UINT64_C(512);
		strcpy(take->names[i], next(input) % 2 ? "file" : "new");
	}
	spoil(input, take->wants, request.list.count * sizeof(*take->wants));
	return request;
}

/* The name "file" has a reference, so what is installed under it is parked. */
static struct proto_request make_pieces(struct raw_client *raw, struct input *input, uint8_t op)
{
	struct proto_request request = { op, .list.count = 1 + next(input) % 3U };
	struct proto_piece piece = { .token = some_token(raw, input) };

	for (uint32_t i = 0; i < request.list.count; i++) {
		bool has_lease = op == PROTO_INSTALL || next(input) % 2;

		piece.off_bytes += 5000 + next(input) * UINT64_C(100);
		piece.lease = 1 + next(input) % 3U;
		piece.flags = (i ? 0 : PROTO_PIECE_FIRST) |
			      (i + 1 < request.list.count ? 0 : PROTO_PIECE_LAST) |
			      (has_lease ? PROTO_PIECE_LEASE : 0);
		if (op == PROTO_INSTALL) {
			raw_pack(raw, piece, next(input) % 2 ? "file" : "new", 4);
			continue;
		}
		piece.flags |= next(input) & (PROTO_PIECE_HEAD | PROTO_PIECE_TAIL);
		raw_pack(raw, piece, contents, has_lease ? 2 * BLOCK_BYTES : 1 + next(input) * 19U);
	}
	spoil(input, raw->shared->transfer.offer.stream, sizeof(piece));
	raw->packed_bytes = raw->npacked = 0;
	return request;
}

/* As the client's fallocate would, with a page written back under the guard. */
static void publish(uint64_t end_bytes)
{
	struct guard *guard;

	if (clients_publish(clients, ino, end_bytes, &guard))
		return;
	guards_note_fill(clients_guards(clients), ino, end_bytes / 2, BLOCK_BYTES * 3);
	guards_write_back(clients_guards(clients), ino, contents, sizeof(contents), end_bytes / 2);
	clients_end_publish(clients, guard);
}

static void send_request(struct raw_client *raw, struct input *input, uint8_t op)
{
	struct proto_request request = { op, next(input) % 4, .map.address = RAW_IOVA };

	if (op == PROTO_HELLO)
		request = raw_hello(raw, ino);
	else if (op == PROTO_MAP)
		request = raw_map(RAW_IOVA + request.id * sizeof(struct raw_memory));
	else if (op == PROTO_QUEUE_CREATE)
		request = raw_queue();
	else if (op == PROTO_LEASE_TAKE && raw->shared)
		request = make_wants(raw, input);
	else if ((op == PROTO_OFFER || op == PROTO_INSTALL) && raw->shared)
		request = make_pieces(raw, input, op);
	spoil(input, &request, sizeof(request));
	raw_call(raw, request, next(input) % 8 == 7 ? -1 : raw->region.fd);
	if (op == PROTO_OFFER && raw->shared && next(input) % 4)
		publish(raw->shared->transfer.offer.offered[0].end_bytes);
}

static void send_command(struct raw_client *raw, struct input *input)
{
	struct gnv_sqe sqe = { GNV_OP_READ, .nsid = 1, .prp1 = RAW_IOVA_OF(data) + GNV_PAGE_BYTES,
			       .prp2 = RAW_IOVA_OF(data) };
	uint64_t *list = (uint64_t *)raw->memory->data;

	sqe.nsid += next(input) % 2;
	sqe.opcode = sqe.nsid == 1 ? GNV_OP_READ : GNV_OP_WRITE;
	sqe.cdw10 = next(input);
	sqe.cdw12 = next(input) % 16;
	for (uint64_t i = 0; i < 16; i++)
		list[i] = RAW_IOVA_OF(data) + (i + 2) * GNV_PAGE_BYTES;
	spoil(input, &sqe, sizeof(sqe));
	spoil(input, list, 16 * sizeof(*list));
	raw_ring(raw, &sqe);
}

/* The client may have reserved all the space. */
static void change_file(struct input *input)
{
	ssize_t result = fs_write(fs, ino, contents, 1, next(input) * UINT64_C(999));

	require(result == 1 || result == -ENOSPC);
}

/* The search for leaks follows each input, and can miss the pointers of a thread that is ending. */
static void await_threads(void)
{
	for (bool joined = false; !joined; sleep_ns(NS_PER_US)) {
		pthread_mutex_lock(&clients->lock);
		joined = LIST_EMPTY(&clients->connections);
		pthread_mutex_unlock(&clients->lock);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, MIN(size, 512) };
	struct raw_client raw;

	if (!clients)
		start_daemon();
	require(!raw_connect(&raw, clients));
	if (next(&input) % 16 != 15)
		require(!raw_set_up(&raw, ino) && !raw_lease(&raw, ino, O_RDONLY));
	while (input.left) {
		static const uint8_t favourites[] = { PROTO_LEASE_TAKE, PROTO_LEASE_TAKE,
						      PROTO_OFFER, PROTO_INSTALL };
		uint8_t step = next(&input) % 32;

		if (step <= PROTO_STATS + 1)
			send_request(&raw, &input, step);
		else if (step >= 28)
			send_request(&raw, &input, favourites[step - 28]);
		else if (step == 23 && raw.shared)
			raw_put(&raw, next(&input) % 8);
		else if (step == 24 && raw.shared)
			spoil(&input, &raw.shared->asleep, 16 * sizeof(uint32_t));
		else if (step == 20)
			spoil(&input, &raw.memory->signals, sizeof(raw.memory->signals));
		else if (step == 21)
			change_file(&input);
		else if (step == 22)
			proto_send(raw.sock, contents, next(&input) % sizeof(struct proto_request),
				   NULL);
		else
			send_command(&raw, &input);
	}
	raw_close(&raw);
	require(raw_await_nothing_held(clients));
	await_threads();
	/* What was published must not fill the volume for the next input. */
	fs_unlink(fs, FS_ROOT_INO, "new");
	require(!fs_setattr(fs, ino, &(struct stat){ .st_size = MIB }, FS_SET_SIZE, NULL));
	return 0;
}
