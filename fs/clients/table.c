/* Gives a client on the SSDs' own queues a lease's tables: its extents, and its checksums. */
#include <errno.h>

#include "common/util.h"
#include "fs/clients/internal.h"

/* The lease that a fetch names, if its first extent exists. */
static const struct lease *fetched(const struct connection *conn,
				   const struct proto_request *request)
{
	const struct client_lease *held = leases_find(conn, request->id);

	if (!held || !held->lease || request->fetch.first_extent >= held->lease->nextents)
		return NULL;
	return held->lease;
}

int table_fetch_extents(struct connection *conn, const struct proto_request *request)
{
	const struct lease *lease = fetched(conn, request);
	uint64_t first = request->fetch.first_extent, count = request->fetch.count;

	if (!lease || count > lease->nextents - first ||
	    count > ARRAY_SIZE(conn->shared->transfer.extents))
		return -EINVAL;
	leases_export_extents(conn, lease->extents + first, count, conn->shared->transfer.extents);
	return 0;
}

static int copy_checksums(struct connection *conn, const struct proto_request *request,
			  uint32_t *crcs)
{
	const struct lease *lease = fetched(conn, request);
	uint64_t skip = request->fetch.skip_blocks, left = request->fetch.count;

	if (!lease)
		return -EINVAL;
	for (uint64_t i = request->fetch.first_extent; left; i++, skip = 0) {
		struct lease_extent run;
		int err;

		if (i == lease->nextents || skip >= lease->extents[i].nblocks)
			return -EINVAL;
		run.file_block = lease->extents[i].file_block + skip;
		run.block = lease->extents[i].block + skip;
		run.nblocks = MIN(left, lease->extents[i].nblocks - skip);
		err = lease_checksums(conn->clients->config.fs, lease, &run, crcs);
		if (err)
			return err;
		crcs += run.nblocks;
		left -= run.nblocks;
	}
	return 0;
}

int table_fetch_checksums(struct connection *conn, const struct proto_request *request)
{
	if (request->fetch.count > ARRAY_SIZE(conn->shared->transfer.crcs))
		return -EINVAL;
	return copy_checksums(conn, request, conn->shared->transfer.crcs);
}

/* The memory is only written, and is mapped for this request alone. */
int table_fill(struct connection *conn, const struct proto_request *request,
	       const struct proto_fds *fds)
{
	uint64_t off_bytes = request->fetch.table_off_bytes, count = request->fetch.count;
	struct dma_region table;
	int err;

	if (fds->count != 1 || count > PROTO_TABLE_CRCS || off_bytes > ram_bytes() ||
	    off_bytes % sizeof(uint32_t))
		return -EINVAL;
	err = dma_attach(&table, fds->fd[0], off_bytes + count * sizeof(uint32_t), true);
	if (err)
		return err;
	err = copy_checksums(conn, request, (uint32_t *)(table.ptr + off_bytes));
	dma_release(&table);
	return err;
}
