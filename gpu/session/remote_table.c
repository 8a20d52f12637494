/* A lease's checksums: fetched in chunks as they are needed, or by the daemon into a view's table.
 */
#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"
#include "gpu/session/remote.h"

#define CHUNK_CRCS PROTO_INLINE_CRCS /* fetched at a time: 16 MiB of the file */

/* The last extent whose checksums start at or before `crc`. */
static uint64_t extent_of_crc(const struct gnv_map *map, uint64_t crc)
{
	uint64_t low = 0, high = map->nextents;

	while (high - low > 1) {
		uint64_t middle = (low + high) / 2;

		*(map->extents[middle].first_crc <= crc ? &low : &high) = middle;
	}
	return low;
}

static struct proto_request request_for(const struct remote_lease *held, enum proto_op op,
					uint64_t first, uint64_t count)
{
	struct proto_request request = { .op = op, .id = held->id };

	request.fetch.first_extent = extent_of_crc(&held->lease.map, first);
	request.fetch.skip_blocks = first - held->extents[request.fetch.first_extent].first_crc;
	request.fetch.count = count;
	return request;
}

/* Needs the connection's lock. */
static int fetch_chunk(struct remote *remote, struct remote_lease *held, uint64_t chunk)
{
	uint64_t first = chunk * CHUNK_CRCS, count = MIN(held->lease.ncrcs - first, CHUNK_CRCS);
	struct proto_request request = request_for(held, PROTO_LEASE_CHECKSUMS, first, count);
	struct proto_reply reply;
	int err = remote_call_locked(remote, &request, &reply, NULL);

	if (err)
		return err;
	memcpy(held->crcs + first, remote->shared->transfer.crcs, count * sizeof(uint32_t));
	held->chunk_loaded[chunk] = true;
	return 0;
}

static int load_crcs(struct lease *lease, uint64_t first, uint64_t count)
{
	struct remote *remote = remote_of(lease->session);
	struct remote_lease *held = remote_lease_of(lease);
	int err = 0;

	for (uint64_t chunk = first / CHUNK_CRCS; chunk * CHUNK_CRCS < first + count && !err;
	     chunk++) {
		if (held->chunk_loaded[chunk])
			continue;
		err = remote_lock(remote);
		if (err)
			break;
		if (!held->chunk_loaded[chunk])
			err = fetch_chunk(remote, held, chunk);
		remote_unlock(remote);
	}
	return err;
}

static int fill_crcs(struct lease *lease, uint64_t first, uint64_t count, int fd,
		     uint64_t off_bytes)
{
	int err = 0;

	for (uint64_t done = 0; done < count && !err; done += PROTO_TABLE_CRCS) {
		struct proto_request request =
			request_for(remote_lease_of(lease), PROTO_LEASE_TABLE, first + done,
				    MIN(count - done, PROTO_TABLE_CRCS));
		struct proto_reply reply;

		request.fetch.table_off_bytes = off_bytes + done * sizeof(uint32_t);
		err = remote_call(remote_of(lease->session), &request, fd, &reply, NULL);
	}
	return err;
}

/* Large allocations take memory only where they are touched. */
int remote_table_create(struct remote_lease *held)
{
	struct lease *lease = &held->lease;

	held->crcs = reallocarray(NULL, lease->ncrcs + 1, sizeof(*held->crcs));
	held->chunk_loaded = calloc(lease->ncrcs / CHUNK_CRCS + 1, sizeof(*held->chunk_loaded));
	if (!held->crcs || !held->chunk_loaded)
		return fail_errno(-ENOMEM, "cannot hold the file's checksums");
	lease->map.crcs = held->crcs;
	lease->load_crcs = load_crcs;
	lease->fill_crcs = fill_crcs;
	return 0;
}
