/* Opens and closes a controller as a block device. */
#include "driver/nvme/open.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "driver/block/file.h"
#include "driver/nvme/ctrl.h"

static void announce_closing(struct block_dev *dev)
{
	const struct nvme_lock *lock = &ssd_from_block(dev)->bus->lock;

	if (lock->owner_fd >= 0)
		block_file_announce_closing(lock->owner_fd);
}

bool ssd_shut_down(struct ssd *ssd)
{
	if (!ssd->is_shut_down) {
		announce_closing(&ssd->dev); /* an SSD can take seconds to shut down */
		nvme_monitor_stop(ssd);
		nvme_service_stop(ssd);
		nvme_ctrl_shut_down(ssd);
		nvme_dma_free(ssd, &ssd->io.ring.memory);
		nvme_dma_free(ssd, &ssd->admin.memory);
		ssd->is_shut_down = true;
	}
	return nvme_lock_has_clients(&ssd->bus->lock);
}

/* Closing the bus turns the BAR off. */
static void close_bus(struct ssd *ssd)
{
	if (ssd_shut_down(ssd)) {
		nvme_log(ssd, "it is shut down, but stays open until no program has its doorbells "
			      "mapped");
		nvme_lock_await_clients(&ssd->bus->lock);
	}
	ssd->bus->ops->close(ssd->bus);
}

static void destroy(struct ssd *ssd)
{
	if (ssd->bus)
		close_bus(ssd);
	close_if_open(ssd->event_fd);
	close_if_open(ssd->io.wake_fd);
	pthread_mutex_destroy(&ssd->lock);
	pthread_mutex_destroy(&ssd->admin_lock);
	free(ssd);
}

static void close_dev(struct block_dev *dev)
{
	destroy(ssd_from_block(dev));
}

static int allow_writes(struct block_dev *dev, struct diag *diag)
{
	if (ssd_from_block(dev)->id.write_protected)
		return diag_set(diag, -EROFS, "%s: its namespace is write-protected", dev->name);
	return 0;
}

static int measure(struct block_dev *dev, uint64_t *size_bytes, struct diag *diag)
{
	struct ssd *ssd = ssd_from_block(dev);
	int err;

	pthread_mutex_lock(&ssd->admin_lock);
	err = nvme_ctrl_measure(ssd, size_bytes, diag);
	pthread_mutex_unlock(&ssd->admin_lock);
	return err;
}

static const struct block_ops ssd_ops = {
	.submit = nvme_io_submit,
	.announce_closing = announce_closing,
	.allow_writes = allow_writes,
	.measure = measure,
	.close = close_dev,
};

struct ssd *ssd_from_block(struct block_dev *dev)
{
	return dev->ops == &ssd_ops ? container_of(dev, struct ssd, dev) : NULL;
}

const struct ssd_facts *ssd_facts(const struct ssd *ssd)
{
	return &ssd->id.facts;
}

bool ssd_is_same_namespace(const struct ssd *a, const struct ssd *b)
{
	return a->id.is_shared && b->id.is_shared &&
	       !memcmp(&a->id.name, &b->id.name, sizeof(a->id.name));
}

int ssd_claim_namespace(struct ssd *ssd, struct diag *diag)
{
	struct diag other;

	if (!ssd->id.is_shared ||
	    !nvme_lock_mark(ssd->bus, crc32c(&ssd->id.name, sizeof(ssd->id.name)), &other))
		return 0;
	return diag_set(
		diag, -EBUSY,
		"%s: its namespace is mounted or in use through another controller; unmount "
		"it first (`fuser -v %s` names the program)",
		ssd->name, other.text);
}

static int count_queues(struct ssd *ssd, struct diag *diag)
{
	uint64_t pair_bytes = 2 * (uint64_t)ssd->doorbell_stride_bytes;
	uint64_t nio_doorbells = (ssd->bus->bar_bytes - NVME_DOORBELLS_OFF_BYTES) / pair_bytes - 1;
	uint32_t ngranted;
	int result = nvme_admin_ask_for_queues(ssd, &ngranted);

	if (result)
		return nvme_explain(ssd, result, "grant queues", diag);
	ssd->id.facts.nqueues = (uint32_t)MIN(ngranted, nio_doorbells) - 1;
	return 0;
}

/* No other thread knows of `ssd` until the last steps, so this takes no lock. */
static int bring_up(struct ssd *ssd, struct diag *diag)
{
	int err;

	ssd->dev.nodes = ssd->bus->nodes;
	nvme_dma_survey(ssd);
	sleep_ns(nvme_rest_after_open_ns(ssd->bus->pci_id));
	err = nvme_read_capabilities(ssd, diag);
	if (!err)
		err = nvme_ring_alloc(ssd, &ssd->admin, NVME_ADMIN_QID, NVME_RING_DEPTH, 0, 0,
				      diag);
	if (!err)
		err = nvme_ctrl_start(ssd, diag);
	if (!err)
		err = nvme_identify(ssd, &ssd->id, diag);
	if (!err && ssd->dev.writable)
		err = allow_writes(&ssd->dev, diag);
	if (!err)
		err = count_queues(ssd, diag);
	if (!err)
		err = nvme_io_alloc(ssd, diag);
	if (!err)
		err = nvme_ctrl_create_own_queue(ssd, diag);
	if (!err)
		err = nvme_io_probe(ssd, diag);
	ssd->dev.size_bytes = ssd->id.size_bytes;
	ssd->dev.shared = ssd->id.is_shared;
	if (!err)
		err = nvme_service_start(ssd, diag);
	return err ? err : nvme_monitor_start(ssd, diag);
}

int nvme_open(const char *name, const struct pci_address *address, unsigned flags,
	      struct block_dev **out, struct diag *diag)
{
	size_t name_bytes = strlen(name) + 1;
	size_t size_bytes = round_up(sizeof(struct ssd) + name_bytes, _Alignof(struct ssd));
	struct ssd *ssd = aligned_alloc(_Alignof(struct ssd), size_bytes);
	int err;

	if (!ssd)
		return diag_set(diag, -ENOMEM, "%s: out of memory", name);
	memset(ssd, 0, size_bytes);
	memcpy(ssd->name, name, name_bytes);
	memcpy(ssd->id.facts.address, address->text, sizeof(address->text));
	ssd->dev = (struct block_dev){
		.ops = &ssd_ops,
		.name = ssd->name,
		.mem_align = 1,
		.fd = -1,
		.writable = flags & BLOCK_OPEN_WRITE,
	};
	pthread_mutex_init(&ssd->admin_lock, NULL);
	pthread_mutex_init(&ssd->lock, NULL);
	ssd->monitor.stop_fd = -1;
	ssd->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	ssd->io.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (ssd->event_fd < 0 || ssd->io.wake_fd < 0)
		err = diag_set(diag, -errno, "%s: %s", name, strerror(errno));
	else
		err = nvme_bus_open(address->text, &ssd->bus, diag);
	if (!err)
		err = bring_up(ssd, diag);
	if (err) {
		destroy(ssd);
		return err;
	}
	*out = &ssd->dev;
	return 0;
}
