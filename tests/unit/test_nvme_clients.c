/* The queue pairs, doorbells and DMA mappings that the NVMe driver gives to clients. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver/nvme/ctrl.h"
#include "tests/ssd/rig.h"

const char unit_name[] = "nvme_clients";

static struct rig rig;
static struct client client;

static void make(void)
{
	rig_make(&rig, "0000:01:00.0");
}

static void finish(void)
{
	client_close(&client);
	ck_assert_uint_eq(rig_status(&rig).mappings, 0);
	ck_assert_uint_eq(rig_status(&rig).mapped_bytes, 0);
	rig_close(&rig);
}

static const uint32_t grants[] = { 1, 2, 8 };

START_TEST(gives_out_the_queues_that_the_ssd_grants_and_then_a_reason)
{
	static struct client others[7];
	uint32_t nothers = grants[_i] - 1;

	make();
	rig.control->nqueues = grants[_i];
	rig_open(&rig);
	ck_assert_uint_eq(ssd_facts(rig.ssd)->nqueues, nothers);
	for (uint32_t i = 0; i < nothers; i++) {
		ck_assert_uint_eq(rig_status(&rig).queues_free, nothers - i);
		client_open(&others[i], &rig, 16);
	}
	client_map(&client, &rig);
	ck_assert_int_eq(client_try_create(&client, 16), -EBUSY);
	rig_expect_message(&rig, "no queue is free");
	ck_assert_uint_eq(rig_status(&rig).queues_live, nothers);
	ck_assert_uint_eq(rig_status(&rig).mappings, nothers + 1);
	rig_expect_readable(&rig);
	for (uint32_t i = 0; i < nothers; i++) {
		client_expect_readable(&others[i]);
		ck_assert_uint_eq(rig.control->commands[others[i].queue->id], 1);
		client_close(&others[i]);
	}
	ck_assert_int_eq(client_try_create(&client, 16), nothers ? 0 : -EBUSY);
	finish();
}

START_TEST(refuses_a_queue_of_a_shape_that_the_ssd_would)
{
	struct ssd_queue *queue;

	make();
	rig.control->depth_limit = 100;
	rig_open(&rig);
	client_map(&client, &rig);
	ck_assert_int_eq(client_try_create(&client, 1), -EINVAL);
	ck_assert_int_eq(client_try_create(&client, 128), -EINVAL);
	rig_expect_message(&rig, "2 to 64 entries");
	ck_assert_int_eq(ssd_queue_create(rig.ssd, 2, client.data.iova + 64, client.chain.iova,
					  &queue, NULL),
			 -EINVAL);
	finish();
}

START_TEST(a_ring_that_spans_scattered_pages_fills_wraps_and_keeps_its_order)
{
	enum {
		DEPTH = 1024,
		SECTOR = 512
	};

	make();
	rig.control->cqr = 1;
	rig.control->reorder = 9;
	rig_open(&rig);
	client_open(&client, &rig, DEPTH);
	client.q.next_position = client.q.tail = client.q.head = 0U - 2 * DEPTH;
	for (uint64_t lap = 0; lap < 4; lap++) {
		for (uint32_t slot = 0; slot < DEPTH - 1; slot++)
			client_send(&client, slot, GNV_OP_READ, lap * MIB + slot * SECTOR, SECTOR,
				    slot * SECTOR);
		RIG_AWAIT(rig.control->client_reads == (lap + 1) * (DEPTH - 1)); /* the CQ fills */
		for (uint32_t slot = 0; slot < DEPTH - 1; slot++)
			ck_assert_uint_eq(client_wait(&client, slot), 0);
		rig_expect_pattern(client.data.ptr, (DEPTH - 1) * SECTOR, lap * MIB, RIG_SALT);
	}
	finish();
}

/* With the first page partly used, these lists end before, at and after a page's last entry. */
START_TEST(transfers_of_512_to_514_pages_work_at_every_dword_offset)
{
	uint32_t len_bytes = (uint32_t)_i * GNV_PAGE_BYTES;
	uint8_t *want = malloc(len_bytes);

	make();
	rig.control->mdts = 0;
	rig_open(&rig);
	client_open(&client, &rig, 2);
	unit_pattern(want, len_bytes, MIB, RIG_SALT);
	for (uint32_t off = GNV_PAGE_BYTES; off < 2 * GNV_PAGE_BYTES; off += 4) {
		client_send(&client, 0, GNV_OP_READ, MIB, len_bytes, off);
		if (client_wait(&client, 0) || memcmp(client.data.ptr + off, want, len_bytes) != 0)
			ck_abort_msg("wrong at offset %u", off);
		rig_expect_guard(client.data.ptr, off);
		rig_expect_guard(client.data.ptr + off + len_bytes, GNV_PAGE_BYTES);
		memset(client.data.ptr + off, RIG_GUARD, 4);
	}
	free(want);
	finish();
}

START_TEST(mixed_reads_and_writes_survive_late_prp_fetches)
{
	enum {
		NSLOTS = 15,
		LEN = 9 * BLOCK_BYTES
	};

	make();
	rig.control->late_prp = 1;
	rig.control->reorder = 3;
	rig_open(&rig);
	client_open(&client, &rig, NSLOTS + 1);
	rig.control->stall = 1;
	unit_pattern(client.data.ptr + 4, NSLOTS * LEN, 0, 11);
	for (uint32_t slot = 0; slot < NSLOTS; slot++)
		client_send(&client, slot, slot % 2 ? GNV_OP_WRITE : GNV_OP_READ, slot * LEN, LEN,
			    4 + slot * LEN);
	RIG_AWAIT(rig.control->commands_held == NSLOTS);
	rig.control->stall = 0;
	for (uint32_t slot = 0; slot < NSLOTS; slot++) {
		uint64_t salt = slot % 2 ? 11 : RIG_SALT;

		ck_assert_uint_eq(client_wait(&client, slot), 0);
		rig_expect_pattern(client.data.ptr + 4 + slot * LEN, LEN, slot * LEN, salt);
		rig_expect_medium(&rig, LEN, slot * LEN, salt);
	}
	finish();
}

START_TEST(another_process_rings_through_the_shared_doorbells)
{
	struct ssd_doorbells bells;
	uint32_t unused;
	int status;
	pid_t child;

	make();
	rig.control->dstrd = 9; /* so that the queue's doorbells are not on the first page */
	rig_open(&rig);
	client_open(&client, &rig, 4);
	ck_assert_int_eq(ssd_doorbells(rig.ssd, &bells, NULL), 0);
	ck_assert_uint_ge(bells.len_bytes, 2 * 17 * 2048);
	ck_assert_uint_eq(client.queue->cq_doorbell_off_bytes,
			  client.queue->sq_doorbell_off_bytes + 2048);
	client.q.sq_doorbell = &unused;
	client_send(&client, 0, GNV_OP_READ, 0, BLOCK_BYTES, 0);
	child = fork();
	if (!child) {
		char *mapped = mmap(NULL, bells.len_bytes, PROT_WRITE, MAP_SHARED, bells.fd,
				    (off_t)bells.off_bytes);

		gnv_store_doorbell((uint32_t *)(mapped + client.queue->sq_doorbell_off_bytes), 1);
		_exit(0);
	}
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
	ck_assert_uint_eq(client_wait(&client, 0), 0);
	rig_expect_pattern(client.data.ptr, BLOCK_BYTES, 0, RIG_SALT);
	finish();
}

START_TEST(a_client_with_the_lock_keeps_the_bar_on_and_the_next_owner_off)
{
	pthread_t closing;
	int held;

	make();
	rig_open(&rig);
	held = dup(ssd_lock_fd(rig.ssd));
	closing = rig_start_closing(&rig);
	ck_assert_uint_eq(rig.control->shutdowns, 1);
	ck_assert_uint_eq(rig.control->bus_master, 0);
	ck_assert_int_eq(rig_try_open(&rig, 0), -EBUSY);
	rig_expect_message(&rig, "a client of an earlier mount still has its doorbells mapped");
	ck_assert_uint_eq(rig.control->enables, 1);
	ck_assert_uint_eq(rig.control->decoding, 1);
	close(held);
	pthread_join(closing, NULL);
	ck_assert_uint_eq(rig.control->decoding, 0);
	rig_open(&rig);
	rig_close(&rig);
}

START_TEST(one_mapping_serves_every_controller)
{
	struct rig second;

	make();
	rig_open(&rig);
	client_map(&client, &rig);
	rig_make(&second, "0000:02:00.0");
	rig_open(&second);
	rig_close(&rig);
	client.rig = &second;
	ck_assert_int_eq(client_try_create(&client, 8), 0);
	client_expect_readable(&client);
	client_close(&client);
	rig_close(&second);
}

START_TEST(an_address_comes_back_only_after_all_the_others)
{
	enum {
		ROOM = 16 * MIB,
		STEP = 128 * KIB
	};
	void *page = aligned_alloc(64 * KIB, 64 * KIB);
	uint64_t kept, iova, first, last;
	unsigned count = 0;

	make();
	rig.control->iova_end = 4 * GIB + ROOM;
	rig_open(&rig);
	ck_assert_int_eq(ssd_map(rig.ssd, page, 64 * KIB, &kept, NULL), 0);
	ck_assert_int_eq(ssd_map(rig.ssd, page, 64 * KIB, &first, NULL), 0);
	ssd_unmap(rig.ssd, first);
	for (last = first, iova = 0; iova != first; last = iova, count++) {
		ck_assert_int_eq(ssd_map(rig.ssd, page, 64 * KIB, &iova, NULL), 0);
		ck_assert(iova >= 4 * GIB && iova < 4 * GIB + ROOM && iova != kept && iova != last);
		ssd_unmap(rig.ssd, iova);
	}
	ck_assert_uint_ge(count, (ROOM - 5 * MIB) / STEP);
	ck_assert_int_eq(ssd_map(rig.ssd, page, ROOM, &iova, &rig.diag), -ENOSPC);
	ck_assert_int_eq(ssd_map(rig.ssd, page, 100, &iova, &rig.diag), -EINVAL);
	ssd_unmap(rig.ssd, kept);
	ck_assert_uint_eq(rig_status(&rig).mappings, 0);
	rig_close(&rig);
	free(page);
}

START_TEST(clients_that_come_and_go_do_not_spread_the_iommus_page_tables)
{
	void *arena = mmap(NULL, GIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t iova, last = 0;
	unsigned nlaps = 0;

	make();
	rig.control->iova_end = 64 * TIB;
	rig_open(&rig);
	for (int i = 0; i < 200; i++, last = iova) {
		ck_assert_int_eq(ssd_map(rig.ssd, arena, GIB, &iova, NULL), 0);
		ck_assert_uint_lt(iova, 70 * GIB);
		nlaps += iova <= last;
		ssd_unmap(rig.ssd, iova);
	}
	ck_assert_uint_eq(nlaps, 3);
	rig_close(&rig);
	munmap(arena, GIB);
}

/* A bridge's window, a BAR inside it, one beyond it, and ports, which are no memory. */
static const char resources[] = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n"
				"0x00000000fe000000 0x000000013fffffff 0x0000000000102201\n"
				"0x0000000110000000 0x0000000110003fff 0x0000000000140204\n"
				"0x0000000140000000 0x00000001ffffffff 0x0000000000040101\n"
				"0x0000000200000000 0x00000021ffffffff 0x000000000014220c\n";

START_TEST(addresses_keep_clear_of_pci_windows_and_bars)
{
	static const char *const folders[] = { "sys", "sys/bus", "sys/bus/pci",
					       "sys/bus/pci/devices",
					       "sys/bus/pci/devices/0000:00:01.0" };
	void *arena = mmap(NULL, GIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	unsigned nbetween = 0, nabove = 0;
	FILE *file;

	make();
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++)
		ck_assert_int_eq(mkdir(unit_path(folders[i]), 0700), 0);
	file = fopen(unit_path("sys/bus/pci/devices/0000:00:01.0/resource"), "we");
	fputs(resources, file);
	fclose(file);
	rig_open(&rig);
	ck_assert_uint_ge(rig.ssd->admin.memory.iova, 5 * GIB);
	for (int i = 0; i < 100; i++) {
		uint64_t iova;

		ck_assert_int_eq(ssd_map(rig.ssd, arena, GIB, &iova, NULL), 0);
		nbetween += iova >= 5 * GIB && iova + GIB <= 8 * GIB;
		nabove += iova >= 136 * GIB;
		ssd_unmap(rig.ssd, iova);
	}
	ck_assert_uint_eq(nbetween, 4); /* two in each lap, and a window does not shorten the lap */
	ck_assert_uint_eq(nabove, 96);
	rig_expect_readable(&rig);
	rig_close(&rig);
	munmap(arena, GIB);
}

START_TEST(the_locked_memory_limit_is_named_with_its_fix)
{
	struct rlimit limit = { 64 * KIB, 64 * KIB };
	uint64_t iova;

	make();
	rig_open(&rig);
	client_map(&client, &rig);
	rig.control->pin_limit_bytes = 1;
	ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
	ck_assert_int_eq(ssd_map(rig.ssd, client.data.ptr, MIB, &iova, &rig.diag), -ENOMEM);
	rig_expect_message(&rig, "1 MiB more for DMA within the locked-memory limit of 64 KiB");
	rig_expect_message(&rig, "ulimit -l");
	finish();
}

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, gives_out_the_queues_that_the_ssd_grants_and_then_a_reason, 0,
			    ARRAY_SIZE(grants));
	tcase_add_test(tests, refuses_a_queue_of_a_shape_that_the_ssd_would);
	tcase_add_test(tests, a_ring_that_spans_scattered_pages_fills_wraps_and_keeps_its_order);
	tcase_add_loop_test(tests, transfers_of_512_to_514_pages_work_at_every_dword_offset, 512,
			    515);
	tcase_add_test(tests, mixed_reads_and_writes_survive_late_prp_fetches);
	tcase_add_test(tests, another_process_rings_through_the_shared_doorbells);
	tcase_add_test(tests, a_client_with_the_lock_keeps_the_bar_on_and_the_next_owner_off);
	tcase_add_test(tests, one_mapping_serves_every_controller);
	tcase_add_test(tests, an_address_comes_back_only_after_all_the_others);
	tcase_add_test(tests, clients_that_come_and_go_do_not_spread_the_iommus_page_tables);
	tcase_add_test(tests, addresses_keep_clear_of_pci_windows_and_bars);
	tcase_add_test(tests, the_locked_memory_limit_is_named_with_its_fix);
}
