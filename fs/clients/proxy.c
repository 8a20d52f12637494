/* The `proxy` route: a software controller for each client, on which a lease is a namespace whose
 * LBAs are the file's blocks. So a client cannot name a block that is not its own. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/clients/internal.h"
#include "fs/core/volume/key.h"

_Static_assert(sizeof(struct lease_extent) == offsetof(struct gnv_extent, first_crc), "same start");

static const struct lease_extent *find_extent(const struct lease *lease, uint64_t file_block)
{
	uint64_t i = gnv_extent_search(lease->extents, sizeof(*lease->extents) / sizeof(uint64_t),
				       lease->nextents, file_block);

	return i < lease->nextents ? &lease->extents[i] : NULL;
}

static void locate(struct soft_namespace *ns, struct soft_run *run)
{
	struct client_lease *held = container_of(ns, struct client_lease, ns);
	const struct lease_extent *extent = find_extent(held->lease, run->block);
	struct clients *clients = held->conn->clients;
	const struct lease_layout *layout = lease_layout(clients->config.fs);
	uint64_t into, adjacent;
	uint32_t member = 0;

	if (!extent || extent->file_block > run->block) {
		run->dev = NULL;
		if (extent)
			run->nblocks = MIN(run->nblocks, extent->file_block - run->block);
		return;
	}
	into = run->block - extent->file_block;
	run->tag = extent->block + into;
	adjacent = lease_locate(layout, run->tag, &run->dev, &run->off_bytes);
	run->nblocks = MIN(run->nblocks, MIN(adjacent, extent->nblocks - into));
	while (layout->members[member] != run->dev)
		member++;
	run->counters = &clients->devices[member];
	if (!held->writes)
		atomic_fetch_add_explicit(&clients->proxy_blocks, run->nblocks,
					  memory_order_relaxed);
}

static struct fs *fs_of(struct soft_namespace *ns)
{
	return container_of(ns, struct client_lease, ns)->conn->clients->config.fs;
}

static void prefetch(struct soft_namespace *ns, const struct soft_run *run, struct block_queue *io)
{
	lease_prefetch(fs_of(ns), io, run->tag, run->nblocks);
}

static bool is_waiting(struct soft_namespace *ns, const struct soft_run *run,
		       const struct block_queue *io)
{
	return lease_checksums_are_coming(fs_of(ns), io, run->tag, run->nblocks);
}

/* The client can write to `data`, so only a copy of our own is evidence against the disk. */
static int read_again(const struct client_lease *held, const struct soft_run *run,
		      const struct lease_extent *extent, void *data)
{
	size_t len_bytes = run->nblocks * BLOCK_BYTES;
	void *copy = aligned_alloc(BLOCK_BYTES, len_bytes);
	int err = copy ? block_read(run->dev, copy, len_bytes, run->off_bytes) : -ENOMEM;

	if (!err)
		err = lease_verify(held->conn->clients->config.fs, held->lease, extent, copy);
	if (!err)
		memcpy(data, copy, len_bytes);
	free(copy);
	return err;
}

/* Ciphertext is out of the client's reach, or it could have any of its choice decrypted. */
static int open_run(struct soft_namespace *ns, const struct soft_run *run, void *dst,
		    const void *src)
{
	struct client_lease *held = container_of(ns, struct client_lease, ns);
	struct lease_extent extent = { run->block, run->tag, run->nblocks };
	struct fs *fs = fs_of(ns);
	uint32_t crcs[SOFT_MAX_BLOCKS];
	uint64_t ngood;
	int err = held->verify ? lease_checksums(fs, held->lease, &extent, crcs) : 0;

	if (err)
		return err;
	ngood = key_open_blocks(lease_key(fs), held->lease->ino, run->block, dst, src, run->nblocks,
				held->verify ? crcs : NULL);
	if (ngood == run->nblocks)
		return 0;
	if (!lease_key(fs))
		return read_again(held, run, &extent, dst);
	extent = (struct lease_extent){ run->block + ngood, run->tag + ngood, 1 };
	return lease_verify(fs, held->lease, &extent, (const char *)src + ngood * BLOCK_BYTES)
		       ?: -EIO;
}

static int verify(struct soft_namespace *ns, const struct soft_run *run, void *data)
{
	return open_run(ns, run, data, data);
}

static void mark_written(struct client_writes *writes, const struct soft_run *run, bool written)
{
	uint64_t first = run->block - writes->span.first_block;

	/* Another of the controller's threads may have a run in the same word. */
	for (uint64_t i = first, end = first + run->nblocks, count; i < end; i += count) {
		uint32_t bits;

		count = MIN(end - i, 32 - i % 32);
		bits = UINT32_MAX >> (32 - count) << i % 32;
		if (written)
			__atomic_fetch_or(&writes->written[i / 32], bits, __ATOMIC_RELAXED);
		else
			__atomic_fetch_and(&writes->written[i / 32], ~bits, __ATOMIC_RELAXED);
	}
}

/* A client that changes `data` meanwhile spoils only blocks that it could have overwritten. */
static int seal(struct soft_namespace *ns, const struct soft_run *run, void *data)
{
	struct client_writes *writes = container_of(ns, struct client_lease, ns)->writes;
	uint32_t *crcs = writes->crcs + (run->block - writes->span.first_block);

	for (uint64_t i = 0; i < run->nblocks; i++)
		crcs[i] = crc32c_block(data, i, run->nblocks);
	return lease_may_write(fs_of(ns));
}

static void wrote(struct soft_namespace *ns, const struct soft_run *run, bool succeeded)
{
	mark_written(container_of(ns, struct client_lease, ns)->writes, run, succeeded);
}

static int encrypt(struct soft_namespace *ns, const struct soft_run *run, void *dst,
		   const void *src)
{
	struct client_lease *held = container_of(ns, struct client_lease, ns);
	struct cipher *cipher = key_cipher(lease_key(fs_of(ns)), held->lease->ino, CIPHER_ENCRYPT);
	int err = cipher_seal(cipher, run->block, dst, src, run->nblocks,
			      held->writes->crcs + (run->block - held->writes->span.first_block));

	cipher_put(cipher);
	return err ?: lease_may_write(fs_of(ns));
}

static int add_lease(struct connection *conn, struct client_lease *held)
{
	const struct lease *lease = held->lease;
	int nsid;

	held->ns = (struct soft_namespace){
		.size_bytes = lease->end_block == UINT64_MAX ? lease->size_bytes
							     : lease->end_block * BLOCK_BYTES,
		.first_block = lease->first_block,
		.locate = locate,
		.verify = held->verify ? verify : NULL,
		.seal = seal,
		.wrote = wrote,
	};
	if (held->verify && !held->writes) {
		held->ns.prefetch = prefetch;
		held->ns.is_waiting = is_waiting;
	}
	if (lease_key(conn->clients->config.fs))
		held->ns.convert = held->writes ? encrypt : open_run;
	if (held->writes)
		soft_namespace_for_writes(&held->ns, &held->writes->span);
	nsid = soft_attach(conn->soft, &held->ns);
	if (nsid < 0)
		return nsid;
	held->nsid = (uint32_t)nsid;
	return 0;
}

static void detach(struct connection *conn, struct client_lease *held)
{
	soft_detach(conn->soft, held->nsid);
}

static int map(struct connection *conn, struct client_mapping *mapping, struct diag *diag)
{
	(void)diag;
	return soft_map(conn->soft, mapping->iova, mapping->region.ptr, mapping->region.len_bytes);
}

static int unmap(struct connection *conn, struct client_mapping *mapping)
{
	return soft_unmap(conn->soft, mapping->iova);
}

static int queue_create(struct connection *conn, const struct proto_queue_spec *spec,
			struct proto_queue *out, struct diag *diag)
{
	struct soft_queue_spec soft = { spec->sq_iova, spec->cq_iova, spec->signals_iova,
					spec->depth };
	int id = soft_queue_create(conn->soft, &soft);

	if (id == -EBUSY)
		return diag_set(diag, id, "a process may have %u queues at most", SOFT_MAX_QUEUES);
	if (id < 0)
		return id;
	out->id = (uint32_t)id;
	return 0;
}

static int queue_stop(struct connection *conn, uint32_t id)
{
	return soft_queue_stop(conn->soft, id);
}

static int queue_delete(struct connection *conn, uint32_t id)
{
	return soft_queue_delete(conn->soft, id);
}

static void set_polling(struct connection *conn, bool polling)
{
	soft_set_polling(conn->soft, polling);
}

static void close_route(struct connection *conn)
{
	soft_destroy(conn->soft);
}

int proxy_route_open(struct connection *conn, struct proto_hello *hello)
{
	static const struct route_ops ops = {
		.map = map,
		.unmap = unmap,
		.queue_create = queue_create,
		.queue_stop = queue_stop,
		.queue_delete = queue_delete,
		.set_polling = set_polling,
		.add_lease = add_lease,
		.detach = detach,
		.close = close_route,
	};
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);
	int err = soft_create(0, &conn->soft);

	if (err)
		return err;
	conn->route = &ops;
	*hello = (struct proto_hello){ .nmembers = 1, .dma_align = sizeof(uint32_t) };
	hello->no_uring = !soft_has_uring(conn->soft);
	for (uint32_t i = 0; i < layout->nmembers; i++) {
		hello->dma_align = MAX(hello->dma_align, layout->members[i]->mem_align);
		hello->buffered |= layout->members[i]->buffered;
	}
	conn->shared->transfer.members[0] = PROTO_SOFT_MEMBER;
	return soft_wake_fd(conn->soft);
}
