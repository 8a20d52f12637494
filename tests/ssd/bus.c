/* The bus that leads to an emulated SSD. Since this file defines nvme_bus_open(), a program that is
 * linked with it never takes VFIO's from the driver's archive. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "tests/ssd/emulator.h"

#define SPIN_NS (50 * NS_PER_US)
#define LONGEST_NAP_NS (2 * NS_PER_MS)

struct emulator_machine emulator_machine = { .lock = PTHREAD_MUTEX_INITIALIZER };

static struct emulator *enter(struct nvme_bus *bus)
{
	pthread_mutex_lock(&emulator_machine.lock);
	return container_of(bus, struct emulator, bus);
}

static void leave(void)
{
	pthread_mutex_unlock(&emulator_machine.lock);
}

/* Publishes the count of mappings, and returns the control file that describes the machine. */
static const struct ssd_control *machine_control(void)
{
	struct emulator *ssd, *oldest = NULL;

	LIST_FOREACH(ssd, &emulator_machine.ssds, link) {
		ssd->control->mappings = emulator_machine.iommu.nregions;
		oldest = ssd;
	}
	if (!oldest)
		abort(); /* a mapping outlived the last controller */
	return oldest->control;
}

static void iommu_list_unusable(pci_range_visitor *avoid)
{
	pci_list_windows(getenv(SSD_FOLDER_VARIABLE), avoid);
	pthread_mutex_lock(&emulator_machine.lock);
	avoid(machine_control()->iova_end, UINT64_MAX);
	leave();
}

static int iommu_map(void *addr, uint64_t len_bytes, uint64_t iova)
{
	uint64_t limit_bytes;
	int err = -ENOMEM;

	pthread_mutex_lock(&emulator_machine.lock);
	limit_bytes = machine_control()->pin_limit_bytes;
	if (!limit_bytes || emulator_machine.mapped_bytes + len_bytes <= limit_bytes)
		err = soft_iommu_add(&emulator_machine.iommu, iova, addr, len_bytes);
	emulator_machine.mapped_bytes += err ? 0 : len_bytes;
	machine_control();
	leave();
	return err;
}

static void iommu_unmap(uint64_t iova, uint64_t len_bytes)
{
	struct soft_region *region;

	pthread_mutex_lock(&emulator_machine.lock);
	region = soft_iommu_find(&emulator_machine.iommu, iova, len_bytes);
	soft_iommu_remove(&emulator_machine.iommu, region);
	free(region);
	emulator_machine.mapped_bytes -= len_bytes;
	machine_control();
	leave();
}

static uint32_t bus_read(struct nvme_bus *bus, uint32_t reg)
{
	uint32_t value = emulator_read(enter(bus), reg);

	leave();
	return value;
}

static void bus_write(struct nvme_bus *bus, uint32_t reg, uint32_t value)
{
	emulator_write(enter(bus), reg, value);
	leave();
}

static int bus_set_master(struct nvme_bus *bus, bool on)
{
	enter(bus)->control->bus_master = on;
	leave();
	return 0;
}

static int bus_reset(struct nvme_bus *bus)
{
	struct emulator *ssd = enter(bus);
	int err = ssd->control->ignore_function_reset || ssd->control->pulled ? -ENOTTY : 0;

	if (!err) {
		ssd->control->ignore_disable = 0;
		ssd->control->function_resets++;
		emulator_power_on(ssd);
	}
	leave();
	return err;
}

static int bus_share(struct nvme_bus *bus, struct ssd_doorbells *out, struct diag *diag)
{
	const struct emulator *ssd = container_of(bus, struct emulator, bus);

	if (!ssd->control->doorbells_mappable)
		return diag_set(diag, -ENOTSUP, "the emulated SSD's doorbells cannot be mapped");
	out->fd = ssd->bar_fd;
	return 0;
}

static glob_t bus_list_locks(void)
{
	return sysfs_glob(getenv(SSD_FOLDER_VARIABLE), "/*.img");
}

/* A store to a doorbell can wake nobody, so this polls: less often the longer it has been idle. */
static void *serve(void *arg)
{
	uint64_t busy_ns = now_ns();

	for (;;) {
		struct emulator *ssd = enter(arg);
		bool stopping = ssd->stopping;
		uint64_t idle_ns;

		if (emulator_count_down(&ssd->control->wanted_back))
			eventfd_write(ssd->bus.request_fd, 1);
		if (emulator_count_down(&ssd->control->pcie_errors))
			eventfd_write(ssd->bus.error_fd, 1);
		if (emulator_step(ssd))
			busy_ns = now_ns();
		leave();
		if (stopping)
			return NULL;
		idle_ns = now_ns() - busy_ns;
		if (idle_ns > SPIN_NS)
			sleep_ns(MIN(idle_ns / 8, LONGEST_NAP_NS));
	}
}

static void bus_close(struct nvme_bus *bus)
{
	struct emulator *ssd = enter(bus);
	const int fds[] = { bus->irq_fd, bus->request_fd, bus->error_fd, ssd->bar_fd,
			    ssd->image_fd };

	ssd->stopping = true;
	if (ssd->has_thread) {
		emulator_power_on(ssd);
		ssd->control->decoding = 0;
		LIST_REMOVE(ssd, link);
		if (!emulator_machine.iommu.nregions)
			soft_iommu_clear(&emulator_machine.iommu);
	}
	leave();
	if (ssd->has_thread)
		pthread_join(ssd->thread, NULL);
	if (bus->bar)
		munmap(bus->bar, bus->bar_bytes);
	if (ssd->control)
		munmap(ssd->control, sizeof(*ssd->control));
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		if (fds[i] >= 0)
			close(fds[i]);
	nvme_lock_drop(&bus->lock);
	free(ssd);
}

static void *map_shared(int fd, size_t len_bytes)
{
	void *addr = mmap(NULL, len_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	return addr == MAP_FAILED ? NULL : addr;
}

static int open_files(struct emulator *ssd, const char *address, struct diag *diag)
{
	const char *folder = getenv(SSD_FOLDER_VARIABLE);
	char path[PATH_MAX];
	int fd;

	snprintf(path, sizeof(path), "%s/%s.ctl", folder ? folder : "", address);
	fd = folder ? open(path, O_RDWR | O_CLOEXEC) : -1;
	if (fd >= 0) {
		ssd->control = map_shared(fd, sizeof(*ssd->control));
		close(fd);
		snprintf(path, sizeof(path), "%s/%s.img", folder, address);
		ssd->image_fd = open(path, O_RDWR | O_CLOEXEC);
	}
	if (!ssd->control || ssd->image_fd < 0)
		return diag_set(diag, -ENODEV, "%s: no such emulated SSD in $" SSD_FOLDER_VARIABLE,
				address);
	ssd->image_bytes = (uint64_t)lseek(ssd->image_fd, 0, SEEK_END);
	return nvme_lock_take(&ssd->bus.lock, path, address, diag);
}

static int plug_in(struct emulator *ssd)
{
	struct ssd_control *control = ssd->control;
	struct nvme_bus *bus = &ssd->bus;
	uint64_t doorbells_bytes;
	int err;

	ssd->nqueues = (uint32_t)MIN(control->nqueues, SSD_MAX_QUEUES);
	doorbells_bytes = 2 * (ssd->nqueues + 1) * (UINT64_C(4) << control->dstrd);
	bus->bar_bytes =
		round_up(NVME_DOORBELLS_OFF_BYTES + doorbells_bytes, (uint64_t)getpagesize());
	bus->timeout_ns = control->timeout_ms * NS_PER_MS;
	bus->irq_fd = control->interrupts ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
	bus->request_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	bus->error_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	bus->pci_id = (uint32_t)control->pci_id;
	bus->checkup_ns = control->checkup_ms * NS_PER_MS;
	ssd->rests_until_ns = now_ns() + control->rest_after_open_ms * NS_PER_MS;
	ssd->bar_fd = memfd_create("emulated-bar", MFD_CLOEXEC);
	if (ssd->bar_fd < 0 || ftruncate(ssd->bar_fd, (off_t)bus->bar_bytes))
		return -errno;
	bus->bar = map_shared(ssd->bar_fd, bus->bar_bytes);
	if (!bus->bar)
		return -errno;

	enter(bus);
	control->bus_master = control->client_queues = control->commands_held = 0;
	control->decoding = 1;
	emulator_power_on(ssd);
	err = emulator_clock_start() ?: thread_start(&ssd->thread, "emulated-ssd", serve, bus);
	ssd->has_thread = !err;
	if (!err)
		LIST_INSERT_HEAD(&emulator_machine.ssds, ssd, link);
	leave();
	return err;
}

int nvme_bus_open(const char *address, struct nvme_bus **out, struct diag *diag)
{
	static const struct nvme_iommu iommu = { iommu_list_unusable, iommu_map, iommu_unmap };
	static const struct nvme_bus_ops ops = { bus_read,  bus_write, bus_set_master,
						 bus_reset, bus_share, bus_list_locks,
						 bus_close };
	struct emulator *ssd = calloc(1, sizeof(*ssd));
	int err;

	if (!ssd)
		return diag_set(diag, -ENOMEM, "%s: out of memory", address);
	ssd->bus = (struct nvme_bus){ .ops = &ops, .iommu = &iommu, .lock = { -1, -1 } };
	ssd->bus.nodes = nodes_only(0);
	ssd->bus.irq_fd = ssd->bus.request_fd = ssd->bus.error_fd = -1;
	ssd->bar_fd = ssd->image_fd = -1;
	TAILQ_INIT(&ssd->commands);
	TAILQ_INIT(&ssd->timed);
	err = open_files(ssd, address, diag);
	if (!err) {
		err = plug_in(ssd);
		if (err)
			diag_format(diag, "%s: %s", address, strerror(-err));
	}
	if (err) {
		bus_close(&ssd->bus);
		return err;
	}
	*out = &ssd->bus;
	return 0;
}
