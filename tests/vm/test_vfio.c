/* The NVMe driver on the kernel's VFIO and QEMU's controllers. It runs in the guest. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver/nvme/ctrl.h"
#include "tests/ssd/rig.h"

const char unit_name[] = "vfio";

static struct rig rigs[] = { { .address = "00:04.0" }, { .address = "00:05.0" } };
static struct client client;

/* Opens an SSD, and puts the pattern where the rig's checks read it. */
static void start(struct rig *rig)
{
	static char buf[MIB / 4];
	const uint64_t offsets[] = { 5 * MIB, RIG_BYTES - sizeof(buf) };

	rig_open(rig);
	for (size_t i = 0; i < ARRAY_SIZE(offsets); i++) {
		unit_pattern(buf, sizeof(buf), offsets[i], RIG_SALT);
		ck_assert_int_eq(block_write(rig->dev, buf, sizeof(buf), offsets[i]), 0);
	}
	ck_assert_int_eq(block_flush(rig->dev), 0);
}

static void *map_bar(void)
{
	const char *path = getenv("BAR1");
	int fd = open(path ? path : "", O_RDWR | O_CLOEXEC);
	void *bar = mmap(NULL, CLIENT_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	ck_assert_msg(bar != MAP_FAILED, "%s: %s", path, strerror(errno));
	close(fd);
	return bar;
}

START_TEST(both_controllers_run_queues_in_one_mapping_of_a_peers_bar)
{
	start(&rigs[0]);
	client_adopt(&client, &rigs[0], map_bar());
	start(&rigs[1]);
	for (size_t i = 0; i < ARRAY_SIZE(rigs); i++) {
		ck_assert_uint_eq(ssd_facts(rigs[i].ssd)->lba_shift, i ? 12 : 9);
		ck_assert_mem_eq(rigs[i].ssd->id.name.serial, i ? "ssd2 " : "ssd1 ", 5);
		ck_assert_int_ge(rigs[i].ssd->bus->irq_fd, 0);
		client.rig = &rigs[i];
		ck_assert_int_eq(client_try_create(&client, 64), 0);
		client_expect_readable(&client);
		ssd_queue_release(client.queue);
		client.queue = NULL;
	}
	block_close(rigs[0].dev);
	client_close(&client);
	rig_expect_readable(&rigs[1]);
	block_close(rigs[1].dev);
}

START_TEST(a_reset_kills_client_queues_and_leaves_their_doorbells_harmless)
{
	struct rig *rig = &rigs[0];
	struct nvme_bus *bus;

	start(rig);
	bus = rig->ssd->bus;
	client_open(&client, rig, 8);
	client_expect_readable(&client);
	ck_assert(ssd_queue_is_live(client.queue));
	ck_assert_int_eq(bus->ops->reset(bus), 0); /* the last resort, behind the driver's back */
	ck_assert_int_eq(ssd_reset(rig->ssd), 0);
	ck_assert(!ssd_queue_is_live(client.queue));
	*client.queue->sq_doorbell = 1;
	rig_expect_readable(rig);
	ck_assert_int_eq(bus->ops->set_master(bus, false), 0);
	*client.queue->sq_doorbell = 1;
	ck_assert_int_eq(ssd_reset(rig->ssd), 0);
	ssd_queue_release(client.queue);
	ck_assert_int_eq(client_try_create(&client, 8), 0);
	client_expect_readable(&client);
	client_close(&client);
	block_close(rig->dev);
}

START_TEST(mapped_doorbells_ring_and_keep_the_next_owner_off)
{
	struct rig *rig = &rigs[1];
	struct ssd_doorbells bells;
	pthread_t closing;
	char *mapped;
	int lock;

	rig_keep_log();
	start(rig);
	client_open(&client, rig, 8);
	if (getenv("STRICT_IOMEM")) {
		struct diag diag;

		ck_assert_int_eq(ssd_doorbells(rig->ssd, &bells, &diag), -ENOTSUP);
		ck_assert_ptr_nonnull(strstr(diag.text, "iomem=relaxed"));
		client_close(&client);
		block_close(rig->dev);
		return;
	}
	ck_assert(!nvme_lock_has_clients(&rig->ssd->bus->lock));
	ck_assert_int_eq(ssd_doorbells(rig->ssd, &bells, NULL), 0);
	mapped = mmap(NULL, bells.len_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, bells.fd,
		      (off_t)bells.off_bytes);
	ck_assert(mapped != MAP_FAILED);
	lock = dup(ssd_lock_fd(rig->ssd));
	client.q.sq_doorbell = (uint32_t *)(mapped + client.queue->sq_doorbell_off_bytes);
	client.q.cq_doorbell = (uint32_t *)(mapped + client.queue->cq_doorbell_off_bytes);
	for (int i = 0; i < 20; i++)
		client_expect_readable(&client);
	client_close(&client);
	closing = rig_start_closing(rig);

	gnv_store_doorbell(client.q.sq_doorbell, 1);
	ck_assert_int_eq(rig_try_open(rig, 0), -EBUSY);
	rig_expect_message(rig, "a client of an earlier mount");
	munmap(mapped, bells.len_bytes);
	close(lock);
	pthread_join(closing, NULL);
	rig_open(rig);
	rig_expect_readable(rig);
	block_close(rig->dev);
}

START_TEST(a_killed_owner_leaves_a_controller_that_opens)
{
	int status;
	pid_t child = fork();

	if (!child) {
		start(&rigs[0]);
		client_open(&client, &rigs[0], 8);
		raise(SIGKILL);
	}
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, SIGKILL);
	rig_open(&rigs[0]);
	rig_expect_readable(&rigs[0]);
	block_close(rigs[0].dev);
}

START_TEST(memory_that_was_unmapped_is_out_of_reach)
{
	uint8_t *page = aligned_alloc(BLOCK_BYTES, BLOCK_BYTES);
	uint64_t iova;

	start(&rigs[0]);
	client_open(&client, &rigs[0], 8);
	ck_assert_int_eq(ssd_map(rigs[0].ssd, page, BLOCK_BYTES, &iova, NULL), 0);
	client_send(&client, 0, GNV_OP_READ, 5 * MIB, BLOCK_BYTES, iova - client.data.iova);
	ck_assert_uint_eq(client_wait(&client, 0), 0);
	rig_expect_pattern(page, BLOCK_BYTES, 5 * MIB, RIG_SALT);
	ssd_unmap(rigs[0].ssd, iova);
	memset(page, RIG_GUARD, BLOCK_BYTES);
	client_send(&client, 0, GNV_OP_READ, 5 * MIB, BLOCK_BYTES, iova - client.data.iova);
	client_wait(&client, 0);
	rig_expect_guard(page, BLOCK_BYTES);
	client_close(&client);
	block_close(rigs[0].dev);
	free(page);
}

void unit_add_tests(TCase *tests)
{
	if (getenv("EXPECT_IOMMU_FAULT")) {
		tcase_add_test(tests, memory_that_was_unmapped_is_out_of_reach);
		return;
	}
	tcase_add_test(tests, both_controllers_run_queues_in_one_mapping_of_a_peers_bar);
	tcase_add_test(tests, a_reset_kills_client_queues_and_leaves_their_doorbells_harmless);
	tcase_add_test(tests, mapped_doorbells_ring_and_keep_the_next_owner_off);
	tcase_add_test(tests, a_killed_owner_leaves_a_controller_that_opens);
}
