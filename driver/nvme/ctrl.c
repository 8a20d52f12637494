/* Starts, resets and stops a controller. */
#include "driver/nvme/ctrl.h"

#include <errno.h>
#include <nvme/types.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/util.h"

#define CC_ENABLE (1U << NVME_CC_EN_SHIFT)
/* The NVM command set, 4 KiB pages and round-robin arbitration are all zeros. */
#define CC_SETTINGS (6U << NVME_CC_IOSQES_SHIFT | 4U << NVME_CC_IOCQES_SHIFT)
#define CSTS_READY (1U << NVME_CSTS_RDY_SHIFT)
#define CSTS_FATAL (1U << NVME_CSTS_CFS_SHIFT)
#define CSTS_SHUTDOWN ((uint32_t)NVME_CSTS_SHST_MASK << NVME_CSTS_SHST_SHIFT)
#define CSTS_SHUT_DOWN ((uint32_t)NVME_CSTS_SHST_CMPLT << NVME_CSTS_SHST_SHIFT)
#define SETTLE_NS (100 * NS_PER_US) /* some SSDs miss a CC.EN that comes sooner after a disable */

static uint32_t reg_read(struct ssd *ssd, uint32_t reg)
{
	return ssd->bus->ops->read(ssd->bus, reg);
}

static void reg_write(struct ssd *ssd, uint32_t reg, uint32_t value)
{
	ssd->bus->ops->write(ssd->bus, reg, value);
}

static void reg_write64(struct ssd *ssd, uint32_t reg, uint64_t value)
{
	reg_write(ssd, reg, (uint32_t)value);
	reg_write(ssd, reg + 4, (uint32_t)(value >> 32));
}

bool nvme_ctrl_is_up(struct ssd *ssd)
{
	return (reg_read(ssd, NVME_REG_CSTS) & (CSTS_READY | CSTS_FATAL)) == CSTS_READY;
}

int nvme_ctrl_health(struct ssd *ssd)
{
	uint32_t status = reg_read(ssd, NVME_REG_CSTS);

	if (status == UINT32_MAX)
		return -ENODEV;
	return status & CSTS_FATAL ? -EIO : 0;
}

/* An SSD that is resetting may read as all ones, so it counts as gone only when the time is up. */
static int await_status(struct ssd *ssd, uint32_t mask, uint32_t want, uint64_t timeout_ns)
{
	uint64_t deadline_ns = now_ns() + timeout_ns;

	for (;; sleep_ns(NS_PER_MS)) {
		bool late = now_ns() > deadline_ns;
		uint32_t status = reg_read(ssd, NVME_REG_CSTS);

		if (status != UINT32_MAX && (status & mask) == want)
			return 0;
		if (late && status == UINT32_MAX)
			return -ENODEV;
		if (late)
			return status & CSTS_FATAL ? -EIO : -ETIMEDOUT;
	}
}

int nvme_ctrl_await_registers(struct ssd *ssd)
{
	return await_status(ssd, 0, 0, ssd->ready_timeout_ns);
}

static int disable(struct ssd *ssd)
{
	if (nvme_ctrl_await_registers(ssd)) /* until then a write would be lost */
		return -ENODEV;
	/* Clearing the bit is undefined while the controller is still coming up. */
	if (reg_read(ssd, NVME_REG_CC) & CC_ENABLE && !nvme_ctrl_health(ssd))
		await_status(ssd, CSTS_READY, CSTS_READY, ssd->ready_timeout_ns);
	reg_write(ssd, NVME_REG_CC, 0);
	sleep_ns(nvme_rest_after_disable_ns(ssd->bus->pci_id));
	return await_status(ssd, CSTS_READY | CSTS_FATAL, 0, ssd->ready_timeout_ns);
}

/* A client that gets the doorbells after the check has no queue to ring until the reset is over. */
static bool reset_function(struct ssd *ssd)
{
	if (nvme_lock_has_clients(&ssd->bus->lock)) {
		nvme_log(ssd,
			 "it needs a PCI function reset, which is not safe while a program has "
			 "its doorbells mapped");
		return false;
	}
	if (ssd->bus->ops->reset(ssd->bus))
		return false;
	sleep_ns(nvme_rest_after_open_ns(ssd->bus->pci_id));
	return true;
}

/* On success the controller has no queues, and no command is running. Only firmware that was up,
 * and obeyed, is trusted to have kept its write cache; any other has `*crashed`. */
static int stop(struct ssd *ssd, bool *crashed)
{
	bool was_up = nvme_ctrl_is_up(ssd);
	int err = disable(ssd);

	*crashed = err || !was_up;
	ssd->enabled = false;
	if (err && err != -ENODEV && reset_function(ssd))
		err = disable(ssd);
	return err;
}

static int enable(struct ssd *ssd)
{
	int err = ssd->bus->ops->set_master(ssd->bus, true);

	if (err)
		return -ENODEV;
	sleep_ns(SETTLE_NS);
	nvme_ring_rewind(&ssd->admin);
	reg_write(ssd, NVME_REG_AQA, (NVME_RING_DEPTH - 1) << 16 | (NVME_RING_DEPTH - 1));
	reg_write64(ssd, NVME_REG_ASQ, ssd->admin.sq_iova);
	reg_write64(ssd, NVME_REG_ACQ, ssd->admin.cq_iova);
	reg_write(ssd, NVME_REG_CC, CC_SETTINGS);
	reg_write(ssd, NVME_REG_CC, CC_SETTINGS | CC_ENABLE);
	err = await_status(ssd, CSTS_READY, CSTS_READY, ssd->ready_timeout_ns);
	ssd->enabled = !err;
	return err;
}

int nvme_ctrl_start(struct ssd *ssd, struct diag *diag)
{
	bool crashed;
	int err = stop(ssd, &crashed);

	if (!err)
		err = enable(ssd);
	return err ? nvme_explain(ssd, err, "start", diag) : 0;
}

int nvme_ctrl_create_own_queue(struct ssd *ssd, struct diag *diag)
{
	struct nvme_ring *ring = &ssd->io.ring;
	int result;

	nvme_ring_rewind(ring);
	result = nvme_admin_create_pair(ssd, NVME_OWN_QID, ring->q.depth, ring->sq_iova,
					ring->cq_iova);
	return result ? nvme_explain(ssd, result, "make a queue", diag) : 0;
}

static bool is_the_same_medium(const struct nvme_identity *was, const struct nvme_identity *now)
{
	return !memcmp(was->name.serial, now->name.serial, sizeof(was->name.serial)) &&
	       was->facts.nsid == now->facts.nsid && was->facts.lba_shift == now->facts.lba_shift &&
	       was->facts.max_blocks <= now->facts.max_blocks && was->size_bytes <= now->size_bytes;
}

int nvme_ctrl_measure(struct ssd *ssd, uint64_t *size_bytes, struct diag *diag)
{
	struct nvme_identity now = { 0 };
	int err = ssd->status.lost ? nvme_explain(ssd, -ENODEV, "identify itself", diag)
				   : nvme_identify(ssd, &now, diag);

	if (!err && !is_the_same_medium(&ssd->id, &now))
		err = diag_set(diag, -EIO, "%s: its namespace has shrunk or been replaced",
			       ssd->name);
	if (err) {
		nvme_ctrl_reset(ssd, false); /* a command may still be running */
		return err;
	}
	pthread_mutex_lock(&ssd->lock);
	*size_bytes = ssd->id.size_bytes = now.size_bytes;
	pthread_mutex_unlock(&ssd->lock);
	return 0;
}

static bool restart(struct ssd *ssd)
{
	struct nvme_identity now = { 0 };
	uint32_t ngranted;

	return !enable(ssd) && !nvme_identify(ssd, &now, NULL) &&
	       is_the_same_medium(&ssd->id, &now) && !nvme_admin_ask_for_queues(ssd, &ngranted) &&
	       !nvme_ctrl_create_own_queue(ssd, NULL);
}

/* No DMA can follow. Needs `lock`. */
static void bury_queues(struct ssd *ssd)
{
	nvme_clients_kill(ssd);
	__atomic_store_n(&ssd->generation, ssd->generation + 1, __ATOMIC_RELEASE);
	eventfd_write(ssd->event_fd, 1);
}

int nvme_ctrl_reset(struct ssd *ssd, bool stalled)
{
	bool works, crashed;

	if (ssd->status.lost)
		return -ENODEV;
	pthread_mutex_lock(&ssd->lock);
	ssd->io.running = false;
	ssd->status.resets++;
	pthread_mutex_unlock(&ssd->lock);

	works = !stop(ssd, &crashed);
	if (works) {
		/* Clients hear now, since an SSD can take many seconds to come back. */
		pthread_mutex_lock(&ssd->lock);
		bury_queues(ssd);
		pthread_mutex_unlock(&ssd->lock);
		works = restart(ssd);
	}
	if (!works) {
		ssd->enabled = false;
		reg_write(ssd, NVME_REG_CC, 0);
		ssd->bus->ops->set_master(ssd->bus, false);
	}
	nvme_log(ssd,
		 works ? "it was reset, and works again"
		       : "it is lost, and all I/O fails; see dmesg, then unmount and mount again");

	pthread_mutex_lock(&ssd->lock);
	if (!works) {
		ssd->status.lost = true;
		bury_queues(ssd);
	}
	nvme_io_resume(ssd, stalled, crashed);
	pthread_mutex_unlock(&ssd->lock);
	return works ? 0 : -ENODEV;
}

void nvme_ctrl_shut_down(struct ssd *ssd)
{
	if (ssd->enabled && !nvme_ctrl_health(ssd)) {
		if (ssd->io.running)
			nvme_admin_delete_pair(ssd, NVME_OWN_QID);
		reg_write(ssd, NVME_REG_CC,
			  CC_SETTINGS | CC_ENABLE | NVME_CC_SHN_NORMAL << NVME_CC_SHN_SHIFT);
		await_status(ssd, CSTS_SHUTDOWN, CSTS_SHUT_DOWN, ssd->bus->timeout_ns);
	}
	ssd->bus->ops->set_master(ssd->bus, false);
}

int ssd_reset(struct ssd *ssd)
{
	int err;

	pthread_mutex_lock(&ssd->admin_lock);
	err = nvme_ctrl_reset(ssd, false);
	pthread_mutex_unlock(&ssd->admin_lock);
	return err;
}

uint64_t ssd_generation(const struct ssd *ssd)
{
	return __atomic_load_n(&ssd->generation, __ATOMIC_ACQUIRE);
}

int ssd_event_fd(const struct ssd *ssd)
{
	return ssd->event_fd;
}

void ssd_status(struct ssd *ssd, struct ssd_status *out)
{
	pthread_mutex_lock(&ssd->lock);
	*out = ssd->status;
	pthread_mutex_unlock(&ssd->lock);
	out->queues_free = out->lost ? 0 : ssd->id.facts.nqueues - out->queues_held;
	nvme_dma_count(out);
}
