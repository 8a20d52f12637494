/* Grants a request's leases: of open files, of files by name, and of new files. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "fs/clients/internal.h"
#include "fs/core/volume/key.h"

struct taking {
	struct connection *conn;
	enum proto_lease_kind kind;
	struct proto_take *transfer;
	struct proto_want *wants; /* a copy, which the client can't change */
	struct lease_wish *wishes;
	uint32_t nextents, ncrcs; /* in the transfer so far */
	struct diag why;
};

int take_check_access(const struct grant *grant, bool writes, struct diag *diag)
{
	int mode = grant->oflags & O_ACCMODE;

	if (grant->kind != GRANT_FILE || (mode != O_RDWR && mode != (writes ? O_WRONLY : O_RDONLY)))
		return diag_set(diag, -EBADF, "the file is not open for %s",
				writes ? "writing" : "reading");
	if (writes && grant->oflags & O_APPEND)
		return diag_set(diag, -EINVAL, "the file was opened for appending");
	return 0;
}

int take_refuse(struct diag *diag)
{
	return diag_set(diag, -EMFILE,
			"a process may hold %u files and views, of %u extents in all; release some",
			PROTO_MAX_LEASES, CLIENT_MAX_EXTENTS);
}

/* Spares the client a request for a short lease's checksums. A failure is left for that request. */
static uint32_t export_checksums(struct taking *taking, const struct lease *lease)
{
	uint64_t room = MIN(ARRAY_SIZE(taking->transfer->crcs) - taking->ncrcs, PROTO_INLINE_CRCS),
		 nblocks = 0;
	uint32_t first = taking->ncrcs;

	for (uint64_t i = 0; i < lease->nextents && nblocks <= room; i++)
		nblocks += lease->extents[i].nblocks;
	if (nblocks > room)
		return PROTO_ABSENT;
	for (uint64_t i = 0; i < lease->nextents; taking->ncrcs += lease->extents[i++].nblocks)
		if (lease_checksums(taking->conn->clients->config.fs, lease, &lease->extents[i],
				    taking->transfer->crcs + taking->ncrcs))
			return PROTO_ABSENT;
	return first;
}

/* Describes a lease that the client now has. */
static struct proto_granted hand_out(struct taking *taking, const struct client_lease *held)
{
	const struct lease *lease = held->lease;
	struct connection *conn = taking->conn;
	struct proto_granted granted = {
		.id = held->id,
		.nsid = held->nsid,
		.ino = lease->ino,
		.size_bytes = lease->size_bytes,
		.first_block = lease->first_block,
		.end_block = lease->end_block,
		.nextents = conn->ssd ? lease->nextents : 0,
		.first_extent = PROTO_ABSENT,
		.first_crc = PROTO_ABSENT,
	};

	conn->made[conn->nmade++] = held->id;
	if (!conn->ssd || lease->nextents > PROTO_INLINE_EXTENTS - taking->nextents)
		return granted;
	granted.first_extent = taking->nextents;
	leases_export_extents(conn, lease->extents, lease->nextents,
			      taking->transfer->extents + taking->nextents);
	taking->nextents += lease->nextents;
	if (held->verify)
		granted.first_crc = export_checksums(taking, lease);
	return granted;
}

static int make_wishes(struct taking *taking, const struct proto_want *wants, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		struct client_lease *held = leases_create(taking->conn, taking->kind);

		taking->wishes[i] = (struct lease_wish){
			.off_bytes = wants[i].off_bytes,
			.len_bytes =
				taking->kind == PROTO_LEASE_WATCH ? 0 : MAX(wants[i].len_bytes, 1),
			.from_bytes = wants[i].from_bytes,
			.to_bytes = wants[i].to_bytes,
			.stale = taking->kind == PROTO_LEASE_SNAPSHOT ? NULL : leases_note_stale,
			.ctx = held,
		};
		if (!held) {
			while (i--)
				leases_put(taking->conn,
					   ((struct client_lease *)taking->wishes[i].ctx)->id);
			return -EMFILE;
		}
		held->verify = !wants[i].no_verify;
	}
	return 0;
}

/* Grants all of one file's wants from `first` on, or none. */
static int take_reads(struct taking *taking, uint64_t ino, uint32_t first, uint32_t count)
{
	struct connection *conn = taking->conn;
	int64_t room = leases_make_room(conn);
	int err = room < 0 ? -EMFILE : make_wishes(taking, taking->wants + first, count);
	struct proto_granted granted = { 0 };

	if (err)
		return take_refuse(&taking->why);
	err = lease_take_many(conn->clients->config.fs, ino, taking->wishes, count, (uint64_t)room);
	for (struct lease_wish *wish = taking->wishes; wish < taking->wishes + count; wish++) {
		int refused = wish->lease ? leases_adopt(wish->ctx, wish->lease) : 0;

		err = err ?: refused;
	}
	for (uint32_t i = 0; i < count; i++) {
		struct client_lease *held = taking->wishes[i].ctx;

		if (err || !held->lease)
			leases_put(conn, held->id);
		else
			granted = hand_out(taking, held);
		taking->transfer->granted[first + i] = granted;
	}
	return err == -EMFILE ? take_refuse(&taking->why) : err;
}

static int take_named(struct taking *taking, const struct grant *grant, uint32_t index)
{
	struct clients *clients = taking->conn->clients;
	char name[NAME_MAX + 1] = "";
	struct lease *found;
	bool referenced;
	int err;

	if (index >= PROTO_MAX_NAMES)
		return -EINVAL;
	memcpy(name, taking->transfer->names[index], NAME_MAX);
	err = names_find(clients, grant, name, &found, &referenced);
	if (err)
		return err;
	/* Only a descriptor can have the kernel send what was stored through a mapping. */
	err = referenced && gnv_load_acquire(&clients->public->writers[found->ino % PROTO_WRITERS])
		      ? -EACCES
		      : take_reads(taking, found->ino, index, 1);
	taking->transfer->granted[index].referenced = referenced;
	lease_put(clients->config.fs, found);
	return err;
}

/* `dir` is that of a new file, or 0. */
static int take_write(struct taking *taking, uint64_t ino, uint64_t dir, uint32_t index)
{
	const struct proto_want *want = &taking->wants[index];
	struct connection *conn = taking->conn;
	struct client_lease *held =
		leases_make_room(conn) < 0 ? NULL : leases_create(conn, PROTO_LEASE_WRITE);
	int err;

	if (!held)
		return take_refuse(&taking->why);
	err = writes_reserve(held, ino, want->off_bytes, want->len_bytes, &taking->why);
	if (err) {
		leases_put(conn, held->id);
		return err;
	}
	held->writes->dir = dir;
	taking->transfer->granted[index] = hand_out(taking, held);
	return 0;
}

/* The file has no name, so it goes with its lease unless it is installed. */
static int take_new(struct taking *taking, const struct grant *grant, uint32_t index)
{
	struct fs *fs = taking->conn->clients->config.fs;
	struct stat st;
	int err = writes_explain(fs_create(fs, grant->ino, NULL, &grant->like, &st), &taking->why);

	if (err)
		return err;
	err = take_write(taking, st.st_ino, grant->ino, index);
	fs_forget(fs, st.st_ino, 1);
	return err;
}

static bool is_same_file(const struct proto_want *want, const struct proto_want *other)
{
	return !memcmp(&want->token, &other->token, sizeof(want->token)) &&
	       want->no_verify == other->no_verify;
}

/* Serves the want at `first`, and lowers *count to how many it served with it. */
static int take_some(struct taking *taking, uint32_t first, uint32_t *count)
{
	const struct proto_want *want = &taking->wants[first];
	bool writes = taking->kind == PROTO_LEASE_WRITE;
	uint32_t most = *count;
	struct grant grant;
	int err = tokens_redeem(taking->conn->clients, &want->token, &grant);

	*count = 1;
	if (grant.kind == (writes ? GRANT_CREATE : GRANT_FIND))
		return writes ? take_new(taking, &grant, first) : take_named(taking, &grant, first);
	err = err ?: take_check_access(&grant, writes, &taking->why);
	if (err || writes)
		return err ?: take_write(taking, grant.ino, 0, first);
	while (*count < most && is_same_file(want, want + *count))
		++*count;
	return take_reads(taking, grant.ino, first, *count);
}

/* Each in a message of its own, so that it goes from locked memory to locked memory. */
static int send_keys(struct connection *conn)
{
	const struct fs_key *key = lease_key(conn->clients->config.fs);
	int err = 0;

	for (uint32_t i = 0; key && conn->ssd && i < conn->nmade && !err; i++) {
		struct cipher *cipher = cipher_take();

		key_derive(key, leases_find(conn, conn->made[i])->lease->ino,
			   cipher_spare_key(cipher));
		err = proto_send(conn->sock, cipher_spare_key(cipher), sizeof(struct cipher_key),
				 NULL);
		cipher_put(cipher);
	}
	return err;
}

static void take_all(struct taking *taking, uint32_t nwants, struct diag *diag)
{
	bool failed = false;

	memcpy(taking->wants, taking->transfer->wants, nwants * sizeof(*taking->wants));
	for (uint32_t first = 0, count; first < nwants; first += count) {
		int err;

		count = nwants - first;
		*taking->why.text = '\0';
		err = take_some(taking, first, &count);
		for (uint32_t i = first; err && i < first + count; i++)
			taking->transfer->granted[i] = (struct proto_granted){ .err = err };
		if (err && !failed)
			diag_format(diag, "%s", taking->why.text);
		failed |= err != 0;
	}
}

int take_leases(struct connection *conn, const struct proto_request *request, struct diag *diag)
{
	struct taking taking = { conn, request->list.kind,
				 .transfer = &conn->shared->transfer.take };
	uint32_t count = request->list.count;
	struct lease_wish *wishes;
	struct proto_want *wants;
	int err = -ENOMEM;

	if (!count || count > PROTO_MAX_LIST || request->list.kind > PROTO_LEASE_CURRENT)
		return -EINVAL;
	taking.wants = wants = malloc(count * sizeof(*wants));
	taking.wishes = wishes = malloc(count * sizeof(*wishes));
	if (wants && wishes) {
		take_all(&taking, count, diag);
		err = send_keys(conn);
	}
	free(wants);
	free(wishes);
	return err;
}
