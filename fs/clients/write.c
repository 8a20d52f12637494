/* A client's write leases: taking one, and what has been written through it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"
#include "fs/core/data/write_lease.h"

static void writes_free(struct client_writes *writes)
{
	free(writes->written);
	free(writes->fresh);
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
	writes->fresh = calloc(span.nblocks / 32 + 2, sizeof(*writes->fresh));
	if (!writes->written || !writes->crcs || !writes->fresh) {
		writes_free(writes);
		return NULL;
	}
	for (uint32_t i = 0; (ssd = ssd_route_member(conn, i)); i++)
		writes->ncrashes[i] = ssd_count_crashes(ssd);
	return writes;
}

int writes_explain(int err, struct diag *diag)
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
		return writes_explain(err, diag);
	held->writes = writes_create(conn, gnv_span_of(off_bytes, len_bytes));
	if (!held->writes) {
		write_lease_put(fs, lease);
		return -ENOMEM;
	}
	held->lease = lease;
	conn->reserved_bytes += len_bytes;
	return 0;
}

void writes_release(struct client_lease *held)
{
	const struct gnv_span *span = &held->writes->span;

	publish_release(&held->writes->offer);
	held->conn->reserved_bytes -= span->end_bytes - span->off_bytes;
	write_lease_put(held->conn->clients->config.fs, held->lease);
	writes_free(held->writes);
	held->writes = NULL;
}

static bool is_unpublished(const struct client_lease *held)
{
	return held && held->writes && !held->writes->offer.held;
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
