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

int writes_reserve(struct client_lease *held, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
		   struct diag *diag)
{
	struct connection *conn = held->conn;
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
	held->writes->lease = lease;
	conn->reserved_bytes += len_bytes;
	return leases_adopt(held, lease);
}

void writes_release(struct connection *conn, struct client_writes *writes)
{
	conn->reserved_bytes -= writes->span.end_bytes - writes->span.off_bytes;
	write_lease_put(conn->clients->config.fs, writes->lease);
	writes_free(writes);
}

int writes_record(const struct client_lease *held, const struct proto_record *record,
		  const struct proto_request *request)
{
	uint64_t first = request->record.first, count = request->record.count;

	if (!held || !held->writes || first % 32 || first > held->writes->span.nblocks ||
	    count > MIN(held->writes->span.nblocks - first, PROTO_RECORD_BLOCKS))
		return -EINVAL;
	memcpy(held->writes->written + first / 32, record->written,
	       div_round_up(count, 32) * sizeof(uint32_t));
	memcpy(held->writes->crcs + first, record->crcs, count * sizeof(uint32_t));
	return 0;
}
