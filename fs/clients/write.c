/* A client's write leases: what has been written through one, and publishing it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"
#include "fs/core/data/write_lease.h"
#include "fs/core/fs.h"

static void writes_free(struct client_writes *writes)
{
	free(writes->written);
	free(writes->crcs);
	free(writes);
}

/* Large allocations take memory only where they are touched. */
static struct client_writes *writes_create(const struct connection *conn, struct gnv_span span)
{
	struct client_writes *writes = calloc(1, sizeof(*writes));
	struct ssd *ssd;

	if (!writes)
		return NULL;
	writes->span = span;
	writes->written = calloc(span.nblocks / 32 + 1, sizeof(*writes->written));
	writes->crcs = calloc(span.nblocks + 1, sizeof(*writes->crcs));
	if (!writes->written || !writes->crcs) {
		writes_free(writes);
		return NULL;
	}
	for (uint32_t i = 0; (ssd = ssd_route_member(conn, i)); i++)
		writes->ncrashes[i] = ssd_count_crashes(ssd);
	return writes;
}

static int explain(int err, struct diag *diag)
{
	if (err == -ENOSPC)
		return diag_set(
			diag, err,
			"the volume is full; new blocks are written before the old ones are freed");
	if (err == -E2BIG)
		return diag_set(diag, err,
				"the range is in over %u pieces; write it in smaller parts",
				WRITE_LEASE_MAX_RUNS);
	return err < 0 ? diag_set(diag, err, "cannot write the file: %s", strerror(-err)) : 0;
}

int writes_reserve(struct client_lease *held, uint64_t ino, const struct proto_request *request,
		   struct diag *diag)
{
	struct connection *conn = held->conn;
	uint64_t off_bytes = request->lease.off_bytes, len_bytes = request->lease.len_bytes;
	struct fs *fs = conn->clients->config.fs;
	struct lease *lease;
	int err;

	if (len_bytes > PROTO_MAX_RESERVED_BYTES - conn->reserved_bytes)
		return diag_set(diag, -EFBIG, "a process may have 1 TiB in write views at most");
	err = write_lease_take(fs, ino, off_bytes, len_bytes, &lease);
	if (err)
		return explain(err, diag);
	held->writes = writes_create(conn, gnv_span_of(off_bytes, len_bytes));
	if (!held->writes) {
		write_lease_put(fs, lease);
		return -ENOMEM;
	}
	held->lease = lease;
	conn->reserved_bytes += len_bytes;
	return 0;
}

static void tell_kernel(const struct client_lease *held)
{
	const struct gnv_span *span = &held->writes->span;
	struct clients *clients = held->conn->clients;

	pthread_rwlock_rdlock(&clients->invalidate_lock);
	if (clients->invalidate)
		clients->invalidate(clients->invalidate_ctx, held->lease->ino, span->off_bytes,
				    span->end_bytes - span->off_bytes);
	pthread_rwlock_unlock(&clients->invalidate_lock);
}

void writes_release(struct client_lease *held)
{
	const struct gnv_span *span = &held->writes->span;

	if (edges_unguard(held->conn->clients, &held->writes->guard))
		tell_kernel(held);
	held->conn->reserved_bytes -= span->end_bytes - span->off_bytes;
	write_lease_put(held->conn->clients->config.fs, held->lease);
	writes_free(held->writes);
	held->writes = NULL;
}

static bool is_unpublished(const struct client_lease *held)
{
	return held && held->writes && !held->writes->published;
}

int writes_record(const struct client_lease *held, const struct proto_record *record,
		  const struct proto_request *request)
{
	uint64_t first = request->record.first, count = request->record.count;

	if (!is_unpublished(held) || first % 32 || first > held->writes->span.nblocks ||
	    count > MIN(held->writes->span.nblocks - first, PROTO_RECORD_BLOCKS))
		return -EINVAL;
	memcpy(held->writes->written + first / 32, record->written,
	       div_round_up(count, 32) * sizeof(uint32_t));
	memcpy(held->writes->crcs + first, record->crcs, count * sizeof(uint32_t));
	return 0;
}

/* The client's writes may be in an SSD's volatile cache. From here on its driver answers for them
 * as for its own, so that no flush succeeds if they are lost. */
static int adopt_cached_writes(const struct client_lease *held, struct diag *diag)
{
	struct ssd *ssd;

	for (uint32_t i = 0; (ssd = ssd_route_member(held->conn, i)); i++)
		if (!ssd_adopt_writes(ssd, held->writes->ncrashes[i]))
			return diag_set(
				diag, -ECONNRESET,
				"%s crashed, and may have lost what was written; write it again",
				ssd_facts(ssd)->address);
	return 0;
}

static int publish(struct client_lease *held, uint32_t flags, struct diag *diag)
{
	struct connection *conn = held->conn;
	struct fs *fs = conn->clients->config.fs;
	const struct write_lease_result result = {
		.written = held->writes->written,
		.crcs = held->writes->crcs,
		.head = flags & PROTO_PUBLISH_HEAD ? conn->shared->transfer.edges.head : NULL,
		.tail = flags & PROTO_PUBLISH_TAIL ? conn->shared->transfer.edges.tail : NULL,
		.drop_set_ids = conn->peer.uid != 0,
	};
	int err = fs_drop_capabilities(fs, held->lease->ino);

	return explain(err ?: write_lease_publish(fs, held->lease, &result), diag);
}

int writes_publish(struct client_lease *held, const struct proto_request *request,
		   struct diag *diag)
{
	int err;

	if (!is_unpublished(held))
		return -EINVAL;
	route_detach(held);
	held->writes->published = true;
	edges_guard(held->conn->clients, &held->writes->guard, held->lease->ino,
		    &held->writes->span, request->publish_flags);
	err = adopt_cached_writes(held, diag) ?: publish(held, request->publish_flags, diag);
	edges_settle(&held->writes->guard, !err);
	if (!err)
		tell_kernel(held);
	return err;
}

void clients_set_invalidate(struct clients *clients, clients_invalidate_fn *invalidate, void *ctx)
{
	pthread_rwlock_wrlock(&clients->invalidate_lock);
	clients->invalidate = invalidate;
	clients->invalidate_ctx = ctx;
	pthread_rwlock_unlock(&clients->invalidate_lock);
}
