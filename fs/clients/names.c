/* Finding and installing files by name, with no request from the kernel.
 *
 * The kernel has opened the folder, so only the name's last part is ours to judge. A name that the
 * kernel may have cached as present changes only through the kernel, which could otherwise rename
 * one file and believe it another. So a new file that would replace such a one is parked under
 * another name, for its client to rename. A name that may be cached as absent is dropped from the
 * cache. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "fs/clients/internal.h"

static bool begin_unseen(void *ctx)
{
	(void)ctx;
	return true;
}

static void forget_unseen(void *ctx, uint64_t dir, const char *name)
{
	(void)ctx, (void)dir, (void)name;
}

static int end_unseen(void *ctx)
{
	(void)ctx;
	return 0;
}

void names_init(struct clients *clients)
{
	static const struct clients_kernel none = { begin_unseen, forget_unseen, end_unseen };

	if (!clients->config.kernel)
		clients->config.kernel = &none;
	for (unsigned i = 0; i < FOLDER_LOCKS; i++)
		clients->folder_locks[i] =
			(pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

/* With the lock, so that whoever finds a file here can also open it. */
int names_find(struct clients *clients, const struct grant *grant, const char *name,
	       struct lease **out, bool *referenced)
{
	pthread_rwlock_t *lock = &clients->folder_locks[grant->ino % FOLDER_LOCKS];
	int err;

	pthread_rwlock_rdlock(lock);
	err = lease_find(clients->config.fs, grant->ino, name, grant->like.uid, out, referenced);
	pthread_rwlock_unlock(lock);
	return err;
}

static int give_name(struct clients *clients, uint64_t ino, uint64_t dir, const char *name,
		     bool replaces)
{
	const struct clients_config *config = &clients->config;
	pthread_rwlock_t *lock = &clients->folder_locks[dir % FOLDER_LOCKS];
	int err;

	pthread_rwlock_wrlock(lock);
	err = fs_install(config->fs, ino, dir, name, replaces);
	if (!err)
		config->kernel->forget(config->ctx, dir, name);
	pthread_rwlock_unlock(lock);
	return err;
}

static int name_or_park(struct client_lease *held, uint64_t dir, const char *name,
			struct proto_offered *out)
{
	uint64_t ino = held->tally.ino;
	char parked[32];
	int err = give_name(held->conn->clients, ino, dir, name, true);

	if (err != -EEXIST)
		return err;
	snprintf(parked, sizeof(parked), PROTO_PARKED_NAME, ino);
	err = give_name(held->conn->clients, ino, dir, parked, false);
	if (!err) {
		held->parked_dir = dir;
		out->parked_ino = ino;
	}
	return err;
}

/* A token that is over leaves the lease as it was. */
static int install(struct offer *offer, const struct proto_piece *piece, struct stream *following,
		   uint64_t *dir, struct proto_offered *out)
{
	struct client_lease *held = leases_find(offer->conn, piece->lease);
	char name[NAME_MAX + 1] = "";
	struct grant grant;
	int err = tokens_redeem(offer->conn->clients, &piece->token, &grant);

	if (err)
		return err;
	if (grant.kind != GRANT_CREATE || !(piece->flags & PROTO_PIECE_LEASE) || !held ||
	    !held->writes || held->writes->dir != grant.ino)
		return -EINVAL;
	offer->guard.ino = held->lease->ino;
	err = offer_add(offer, piece, following);
	if (err || following->left_bytes > NAME_MAX)
		return err ?: -ENAMETOOLONG;
	memcpy(name, following->at, following->left_bytes);
	*dir = grant.ino;
	return offer_apply(offer)
		       ?: writes_explain(name_or_park(held, grant.ino, name, out), &offer->why);
}

int names_install(struct connection *conn, const struct proto_request *request, struct diag *diag)
{
	const struct clients_config *config = &conn->clients->config;
	struct proto_offer *transfer = &conn->shared->transfer.offer;
	struct stream following, stream = { transfer->stream, sizeof(transfer->stream) };
	uint64_t last_dir = 0;
	bool failed = false;

	if (request->list.count > PROTO_MAX_LIST)
		return -EINVAL;
	if (!config->kernel->begin(config->ctx))
		return diag_set(diag, -ENOTCONN, "the volume is being unmounted");
	for (uint32_t i = 0; i < request->list.count; i++) {
		struct offer offer = { .conn = conn };
		struct proto_offered offered = { 0 };
		struct proto_piece piece;
		uint64_t dir = last_dir;

		offered.err = stream_read_piece(&stream, &piece, &following)
				      ?: install(&offer, &piece, &following, &dir, &offered);
		transfer->offered[i] = offered;
		offer_clear(&offer);
		if (offered.err && !failed)
			diag_format(diag, "%s", offer.why.text);
		failed |= offered.err != 0;
		if (last_dir && dir != last_dir)
			config->kernel->forget(config->ctx, last_dir, NULL);
		last_dir = dir;
	}
	if (last_dir)
		config->kernel->forget(config->ctx, last_dir, NULL);
	return writes_explain(config->kernel->end(config->ctx), diag);
}

/* Its client has renamed it by now, unless that failed or the client has died. */
void names_unpark(struct clients *clients, uint64_t dir, uint64_t ino)
{
	const struct clients_config *config = &clients->config;
	char parked[32];
	struct stat st;

	snprintf(parked, sizeof(parked), PROTO_PARKED_NAME, ino);
	if (fs_lookup(config->fs, dir, parked, &st))
		return;
	fs_forget(config->fs, st.st_ino, 1);
	if (st.st_ino != ino || fs_unlink(config->fs, dir, parked) ||
	    !config->kernel->begin(config->ctx))
		return;
	config->kernel->forget(config->ctx, dir, parked);
	config->kernel->forget(config->ctx, dir, NULL);
	config->kernel->end(config->ctx);
}
