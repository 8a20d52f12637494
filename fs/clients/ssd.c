/* The `direct` and `relay` routes: queue pairs of the SSDs themselves, in the client's memory.
 * Such a client can read and write every block, so this guards against accidents only. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/crypto/crc32c.h"
#include "driver/nvme/ssd.h"
#include "driver/relay.h"
#include "driver/soft/iommu.h"
#include "fs/clients/internal.h"

struct route_queue {
	struct ssd_queue *queue;
	struct relay_queue relayed; /* if it has signals */
	struct soft_rings rings;    /* until it is stopped */
};

struct ssd_route {
	struct soft_iommu iommu;
	struct relay *relay;
	bool has_doorbells;
	struct route_queue *queues[PROTO_MAX_QUEUES];
};

struct ssd *ssd_route_member(const struct connection *conn, uint32_t member)
{
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);

	return conn->ssd && member < layout->nmembers ? ssd_from_block(layout->members[member])
						      : NULL;
}

static bool peer_in_group(const struct connection *conn, gid_t group)
{
	socklen_t len = 0;
	bool found = conn->peer.gid == group;
	gid_t *groups;

	getsockopt(conn->sock, SOL_SOCKET, SO_PEERGROUPS, NULL, &len);
	groups = len ? malloc(len) : NULL;
	if (groups && !getsockopt(conn->sock, SOL_SOCKET, SO_PEERGROUPS, groups, &len))
		for (size_t i = 0; i < len / sizeof(*groups); i++)
			found |= groups[i] == group;
	free(groups);
	return found;
}

bool ssd_route_allowed(const struct connection *conn, struct diag *why)
{
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);
	gid_t group = conn->clients->config.direct_group;

	for (uint32_t i = 0; i < layout->nmembers; i++)
		if (!ssd_from_block(layout->members[i]))
			return diag_set(
				why, false,
				"%s is not an NVMe controller bound to vfio-pci; for the direct path, "
				"`gpunvme bind` the SSDs and mount them by PCI address",
				layout->members[i]->name);
	if (conn->clients->config.no_direct)
		return diag_set(why, false,
				"the volume is mounted with nodirect; mount it without, for the "
				"direct path");
	if (caller_owns_volume(&conn->caller) || (group != (gid_t)-1 && peer_in_group(conn, group)))
		return true;
	return diag_set(why, false,
			"user %u may not drive the SSD, since the daemon does not see it have "
			"CAP_SYS_ADMIN; mount with direct_group=GID, and join that group",
			conn->peer.uid);
}

static int map(struct connection *conn, struct client_mapping *mapping, struct diag *diag)
{
	struct dma_region *region = &mapping->region;
	struct ssd *ssd = ssd_route_member(conn, 0);
	int err = ssd_map(ssd, region->ptr, region->len_bytes, &mapping->iova, diag);

	if (err)
		return err;
	err = soft_iommu_add(&conn->ssd->iommu, mapping->iova, region->ptr, region->len_bytes);
	if (err)
		ssd_unmap(ssd, mapping->iova);
	return err;
}

static int unmap(struct connection *conn, struct client_mapping *mapping)
{
	struct soft_region *region = soft_iommu_find(&conn->ssd->iommu, mapping->iova, 1);

	if (region->nqueues)
		return -EBUSY;
	soft_iommu_remove(&conn->ssd->iommu, region);
	free(region);
	ssd_unmap(ssd_route_member(conn, 0), mapping->iova);
	return 0;
}

static bool pin_rings(const struct soft_iommu *iommu, const struct proto_queue_spec *spec,
		      struct soft_rings *out)
{
	const struct soft_queue_spec rings = { spec->sq_iova, spec->cq_iova, spec->signals_iova,
					       spec->depth };

	return spec->signals_iova % alignof(struct signals) == 0 &&
	       soft_iommu_pin_rings(iommu, &rings, out);
}

static void start_relaying(struct ssd_route *route, struct route_queue *made,
			   const struct proto_queue_spec *spec)
{
	made->relayed = (struct relay_queue){
		.signals = (void *)soft_region_ptr(made->rings.signals, spec->signals_iova),
		.sq_doorbell = made->queue->sq_doorbell,
		.cq_doorbell = made->queue->cq_doorbell,
		.depth = spec->depth,
	};
	relay_add(route->relay, &made->relayed);
}

static int queue_create(struct connection *conn, const struct proto_queue_spec *spec,
			struct proto_queue *out, struct diag *diag)
{
	struct ssd_route *route = conn->ssd;
	struct ssd *ssd = ssd_route_member(conn, spec->member);
	struct route_queue *made;
	uint32_t id = 0;
	int err = -EINVAL;

	while (route->queues[id])
		if (++id == PROTO_MAX_QUEUES)
			return diag_set(diag, -EBUSY, "a process may have %u queues at most",
					PROTO_MAX_QUEUES);
	made = calloc(1, sizeof(*made));
	if (!made)
		return -ENOMEM;
	if (ssd && pin_rings(&route->iommu, spec, &made->rings))
		err = ssd_queue_create(ssd, spec->depth, spec->sq_iova, spec->cq_iova, &made->queue,
				       diag);
	if (err) {
		soft_iommu_unpin_rings(&made->rings);
		free(made);
		return err;
	}
	if (made->rings.signals)
		start_relaying(route, made, spec);
	route->queues[id] = made;
	*out = (struct proto_queue){ id, made->queue->sq_doorbell_off_bytes,
				     made->queue->cq_doorbell_off_bytes };
	return 0;
}

static int queue_stop(struct connection *conn, uint32_t id)
{
	struct route_queue *made = id < PROTO_MAX_QUEUES ? conn->ssd->queues[id] : NULL;

	if (!made)
		return -EINVAL;
	if (made->rings.signals)
		relay_remove(conn->ssd->relay, &made->relayed);
	ssd_queue_delete(made->queue);
	soft_iommu_unpin_rings(&made->rings);
	return 0;
}

static int queue_delete(struct connection *conn, uint32_t id)
{
	int err = queue_stop(conn, id);

	if (err)
		return err;
	ssd_queue_release(conn->ssd->queues[id]->queue);
	free(conn->ssd->queues[id]);
	conn->ssd->queues[id] = NULL;
	return 0;
}

static void set_polling(struct connection *conn, bool polling)
{
	relay_set_polling(conn->ssd->relay, polling);
}

/* A kernel of the client's may still ring a queue that it never deleted. If that ID were someone
 * else's by then, the old tail would run their old commands again. When the daemon stops instead,
 * the client's copy of the lock keeps the next one away. */
static void wait_for_exit(const struct connection *conn)
{
	struct pollfd watch[] = { { conn->pidfd, POLLIN, 0 },
				  { conn->clients->stop_fd, POLLIN, 0 } };

	while (poll(watch, ARRAY_SIZE(watch), -1) < 0)
		continue;
}

static void close_route(struct connection *conn)
{
	struct ssd_route *route = conn->ssd;

	relay_destroy(route->relay);
	if (route->has_doorbells && conn->nqueues)
		wait_for_exit(conn);
	for (uint32_t id = 0; id < PROTO_MAX_QUEUES; id++)
		queue_delete(conn, id);
	soft_iommu_clear(&route->iommu);
	free(route);
}

int ssd_route_doorbells(struct connection *conn, uint32_t member, struct proto_reply *reply,
			struct proto_fds *fds)
{
	struct ssd *ssd = ssd_route_member(conn, member);
	struct ssd_doorbells doorbells;
	int err;

	if (!ssd)
		return -EINVAL;
	if (conn->pidfd < 0)
		return diag_set(
			&reply->text, -ENOTSUP,
			"the daemon cannot see this process, so could not tell when it ends; "
			"run it in the daemon's PID namespace or one below");
	err = ssd_doorbells(ssd, &doorbells, &reply->text);
	if (err)
		return err;
	conn->ssd->has_doorbells = true;
	reply->doorbells.off_bytes = doorbells.off_bytes;
	reply->doorbells.len_bytes = doorbells.len_bytes;

	*fds = (struct proto_fds){ { doorbells.fd, ssd_lock_fd(ssd) }, 2 };
	return 0;
}

int ssd_route_labels(struct connection *conn, struct diag *diag)
{
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);
	alignas(BLOCK_BYTES) uint8_t label[BLOCK_BYTES];

	for (uint32_t i = 0; i < layout->nmembers; i++) {
		int err = block_read(layout->members[i], label, sizeof(label), 0);

		if (err)
			return diag_set(diag, -ENOTSUP, "%s: cannot read its label: %s",
					layout->members[i]->name, strerror(-err));
		conn->shared->transfer.crcs[i] = crc32c(label, sizeof(label));
	}
	return 0;
}

static int describe_member(struct block_dev *dev, struct proto_member *out, struct diag *diag)
{
	struct ssd *ssd = ssd_from_block(dev);
	const struct ssd_facts *facts = ssd_facts(ssd);
	struct ssd_status status;

	ssd_status(ssd, &status);
	if (!status.queues_free && !status.lost)
		return diag_set(
			diag, -EBUSY,
			"%s has no queue free (%u are held by other programs); close one of them",
			dev->name, status.queues_held);
	*out = (struct proto_member){
		.nsid = facts->nsid,
		.lba_shift = (uint32_t)__builtin_ctz(BLOCK_BYTES) - facts->lba_shift,
		.max_blocks = MIN(facts->max_blocks, GNV_PRP_ENTRIES),
		.max_depth = MIN(facts->max_depth, GNV_MAX_DEPTH),
		.crdt = { facts->crdt[0], facts->crdt[1], facts->crdt[2] },
	};
	return 0;
}

int ssd_route_open(struct connection *conn, struct proto_hello *hello, struct diag *diag)
{
	static const struct route_ops ops = {
		.map = map,
		.unmap = unmap,
		.queue_create = queue_create,
		.queue_stop = queue_stop,
		.queue_delete = queue_delete,
		.set_polling = set_polling,
		.close = close_route,
	};
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);
	struct ssd_route *route;
	int err;

	for (uint32_t i = 0; i < layout->nmembers; i++) {
		err = describe_member(layout->members[i], &conn->shared->transfer.members[i], diag);
		if (err)
			return err;
	}
	route = calloc(1, sizeof(*route));
	err = route ? relay_create(&route->relay) : -ENOMEM;
	if (err) {
		free(route);
		return err;
	}
	conn->ssd = route;
	conn->route = &ops;
	*hello = (struct proto_hello){
		.is_ssd = true,
		.nmembers = layout->nmembers,
		.stripe_shift = (uint32_t)__builtin_ctz(layout->stripe_blocks),
		.dma_align = sizeof(uint32_t),
		.member_first_block = layout->member_first_block,
		.sends_keys = lease_key(conn->clients->config.fs) != NULL,
	};
	return relay_wake_fd(route->relay);
}
