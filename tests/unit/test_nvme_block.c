/* The NVMe driver behind the block interface, on emulated SSDs of every shape. */
#include <dirent.h>
#include <errno.h>
#include <nvme/types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver/nvme/ctrl.h"
#include "driver/nvme/pci.h"
#include "tests/ssd/rig.h"

const char unit_name[] = "nvme_block";

static struct rig rig;

static void make(void)
{
	rig_make(&rig, "0000:01:00.0");
}

/* Writes and reads back through an odd address, and checks the medium and the neighbours. */
static void round_trip(uint64_t off_bytes, uint64_t len_bytes, uint64_t salt)
{
	uint8_t *buf = malloc(len_bytes + 2);

	unit_pattern(buf + 1, len_bytes, off_bytes, salt);
	ck_assert_int_eq(block_write(rig.dev, buf + 1, len_bytes, off_bytes), 0);
	rig_expect_medium(&rig, len_bytes, off_bytes, salt);
	memset(buf, RIG_GUARD, len_bytes + 2);
	ck_assert_int_eq(block_read(rig.dev, buf + 1, len_bytes, off_bytes), 0);
	rig_expect_pattern(buf + 1, len_bytes, off_bytes, salt);
	rig_expect_guard(buf, 1);
	rig_expect_guard(buf + 1 + len_bytes, 1);
	free(buf);
}

/* Both the driver's queue and a client's, each at the limits that the facts give. */
static void exercise(void)
{
	const struct ssd_facts *facts = ssd_facts(rig.ssd);
	uint32_t len_bytes = MIN(facts->max_blocks, GNV_PRP_ENTRIES) * BLOCK_BYTES;
	struct client client;

	round_trip(BLOCK_BYTES, BLOCK_BYTES, 1);
	round_trip(3 * BLOCK_BYTES, 2 * MIB + 3 * BLOCK_BYTES, 2);
	rig_expect_medium(&rig, BLOCK_BYTES, 2 * BLOCK_BYTES, RIG_SALT);
	rig_expect_medium(&rig, BLOCK_BYTES, 2 * MIB + 6 * BLOCK_BYTES, RIG_SALT);
	client_open(&client, &rig, MIN(facts->max_depth, GNV_MAX_DEPTH));
	client_send(&client, 0, GNV_OP_READ, 4 * MIB, len_bytes, 0);
	ck_assert_uint_eq(client_wait(&client, 0), 0);
	rig_expect_pattern(client.data.ptr, len_bytes, 4 * MIB, RIG_SALT);
	client_close(&client);
	rig_close(&rig);
}

static const uint32_t depths[][2] = { { 2, 2 }, { 128, 128 }, { 1000, 512 }, { 65536, 65536 } };

START_TEST(works_at_any_depth_limit)
{
	make();
	rig.control->depth_limit = depths[_i][0];
	rig_open(&rig);
	ck_assert_uint_eq(ssd_facts(rig.ssd)->max_depth, depths[_i][1]);
	exercise();
}

static const struct {
	uint32_t mdts, lba_shift, max_blocks;
} limits[] = {
	{ 0, 9, 8192 }, { 0, 12, 65536 }, { 1, 9, 2 },       { 1, 12, 2 },
	{ 7, 9, 128 },  { 7, 12, 128 },   { 40, 10, 16384 },
};

START_TEST(works_with_any_transfer_limit_and_sector_size)
{
	make();
	rig.control->mdts = limits[_i].mdts;
	rig.control->lba_shift = limits[_i].lba_shift;
	rig_open(&rig);
	ck_assert_uint_eq(ssd_facts(rig.ssd)->max_blocks, limits[_i].max_blocks);
	ck_assert_uint_eq(ssd_facts(rig.ssd)->lba_shift, limits[_i].lba_shift);
	ck_assert_uint_eq(rig.dev->size_bytes, RIG_BYTES);
	exercise();
}

START_TEST(works_with_any_doorbell_stride)
{
	make();
	rig.control->dstrd = (uint64_t)_i;
	rig.control->cqr = _i % 2;
	rig_open(&rig);
	exercise();
}

START_TEST(works_without_interrupts_on_a_namespace_other_than_the_first)
{
	make();
	rig.control->interrupts = 0;
	rig.control->nsid = 5;
	rig_open(&rig);
	ck_assert_uint_eq(ssd_facts(rig.ssd)->nsid, 5);
	exercise();
}

static void *hammer(void *arg)
{
	uint64_t base = (uintptr_t)arg * MIB, state = base;

	for (int i = 0; i < 40; i++) {
		uint64_t nblocks = 1 + unit_random(&state) % (i % 2 ? 3 : 128);

		round_trip(base + unit_random(&state) % 128 * BLOCK_BYTES, nblocks * BLOCK_BYTES,
			   unit_random(&state));
	}
	return NULL;
}

/* The second run also resets the controller under the threads. */
START_TEST(many_threads_get_right_bytes_from_reordered_commands_with_late_prp_fetches)
{
	pthread_t threads[8];

	make();
	rig.control->reorder = 1 + (uint64_t)_i;
	rig.control->late_prp = 1;
	rig.control->delay_us = 50;
	rig_open(&rig);
	for (uintptr_t i = 0; i < ARRAY_SIZE(threads); i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, hammer, (void *)i), 0);
	for (int i = 0; i < 20 * _i; i++) {
		ck_assert_int_eq(ssd_reset(rig.ssd), 0);
		sleep_ns(NS_PER_MS);
	}
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	rig_close(&rig);
}

START_TEST(rings_wrap_ten_thousand_times_and_their_counters_wrap_too)
{
	enum {
		NREQS = 1000,
		NROUNDS = 20
	};
	struct block_req *reqs = calloc(NREQS, sizeof(*reqs));
	uint8_t *buf = malloc(NREQS * BLOCK_BYTES);
	struct gnv_queue *q;

	make();
	rig.control->depth_limit = 2;
	rig_open(&rig);
	q = &rig.ssd->io.ring.q;
	pthread_mutex_lock(&rig.ssd->lock);
	q->next_position = q->tail = q->head -= 400; /* whole pairs of laps, so the phase stays */
	pthread_mutex_unlock(&rig.ssd->lock);
	for (int round = 0; round < NROUNDS; round++) {
		memset(buf, 0, NREQS * BLOCK_BYTES);
		for (uint64_t i = 0; i < NREQS; i++)
			reqs[i] = (struct block_req){ .dev = rig.dev,
						      .off_bytes = i * BLOCK_BYTES,
						      .len_bytes = BLOCK_BYTES,
						      .buf = buf + i * BLOCK_BYTES };
		ck_assert_int_eq(block_run(reqs, NREQS), 0);
		rig_expect_pattern(buf, NREQS * BLOCK_BYTES, 0, RIG_SALT);
	}
	ck_assert_uint_eq(rig_status(&rig).commands, NREQS * NROUNDS);
	ck_assert_uint_eq(rig_status(&rig).resets, 0);
	rig_close(&rig);
	free(buf);
	free(reqs);
}

START_TEST(addresses_sectors_past_two_to_the_32)
{
	make();
	ck_assert_int_eq(truncate(rig.image, 3 * TIB), 0);
	rig_open(&rig);
	round_trip(2 * TIB + MIB, 3 * BLOCK_BYTES, 3);
	rig_expect_medium(&rig, BLOCK_BYTES, MIB, RIG_SALT);
	rig_close(&rig);
}

START_TEST(flushes_and_deallocates_only_where_the_ssd_has_the_command)
{
	struct block_req discard = { .op = BLOCK_DISCARD,
				     .off_bytes = MIB,
				     .len_bytes = 2 * GIB + MIB };
	struct stat st;

	make();
	ck_assert_int_eq(truncate(rig.image, 3 * GIB), 0);
	rig.control->write_cache = rig.control->deallocate = (uint64_t)_i;
	rig_open(&rig);
	discard.dev = rig.dev;
	ck_assert_int_eq(block_flush(rig.dev), 0);
	ck_assert_int_eq(block_run(&discard, 1), 0);
	ck_assert_uint_eq(rig.control->flushes, _i);
	ck_assert_uint_eq(rig.control->deallocations, 3 * _i);
	ck_assert_int_eq(stat(rig.image, &st), 0);
	ck_assert_int_eq(st.st_blocks * 512 < (blkcnt_t)(2 * MIB), _i);
	rig_expect_medium(&rig, MIB, 0, RIG_SALT);
	rig_close(&rig);
}

START_TEST(refuses_requests_past_the_end_and_writes_of_a_reader)
{
	char buf[2 * BLOCK_BYTES] = { 0 };

	make();
	rig_open(&rig);
	ck_assert_int_eq(block_read(rig.dev, buf, sizeof(buf), RIG_BYTES - BLOCK_BYTES), -ENODATA);
	ck_assert_int_eq(block_write(rig.dev, buf, sizeof(buf), 0 - (uint64_t)BLOCK_BYTES),
			 -ENOSPC);
	ck_assert_int_eq(block_read(rig.dev, buf, 512, 0), -EINVAL);
	ck_assert_int_eq(block_read(rig.dev, buf, 0, 0), 0);
	rig_close(&rig);

	rig.control->write_protected = 1;
	ck_assert_int_eq(rig_try_open(&rig, BLOCK_OPEN_WRITE), -EROFS);
	rig_expect_message(&rig, "write-protected");
	ck_assert_int_eq(rig_try_open(&rig, 0), 0);
	ck_assert_int_eq(block_write(rig.dev, buf, sizeof(buf), 0), -EROFS);
	rig_expect_readable(&rig);
	ck_assert_uint_eq(rig.control->writes, 0);
	rig_close(&rig);
}

#define AT(field) offsetof(struct ssd_control, field)

static const struct {
	size_t field;
	uint64_t value;
	int err;
	const char *words;
} refusals[] = {
	{ AT(metadata_bytes), 8, -ENOTSUP, "8 bytes of metadata" },
	{ AT(protection), 1, -ENOTSUP, "protection information" },
	{ AT(lba_shift), 13, -ENOTSUP, "sectors are 2^13 bytes" },
	{ AT(lba_shift), 8, -ENOTSUP, "sectors are 2^8 bytes" },
	{ AT(mpsmin), 4, -ENOTSUP, "memory page is 64 KiB" },
	{ AT(depth_limit), 1, -ENOTSUP, "no room for an I/O queue" },
	{ AT(nsid), 0, -ENXIO, "no namespace" },
	{ AT(pin_limit_bytes), 64 * KIB, -ENOMEM, "" },
	{ AT(pulled), 1, -ENODEV, "all ones" },
	{ AT(never_ready), 1, -ETIMEDOUT, "failed to start" },
	{ AT(misdirect_dma), 1, -EIO, "its DMA did not arrive" },
	{ AT(bad_nlbas), RIG_BYTES, -EIO, "refused to read (NVMe status 0x281)" },
	{ AT(refused_admin_opcode), nvme_admin_create_sq, -EIO, "refused to make a queue" },
};

START_TEST(refuses_an_ssd_that_it_cannot_use_and_says_why)
{
	make();
	*(_Atomic uint64_t *)((char *)rig.control + refusals[_i].field) = refusals[_i].value;
	ck_assert_int_eq(rig_try_open(&rig, BLOCK_OPEN_WRITE), refusals[_i].err);
	rig_expect_message(&rig, refusals[_i].words);
	ck_assert_uint_eq(rig.control->mappings, 0);
	ck_assert_uint_eq(rig.control->bus_master, 0);
	ck_assert_uint_eq(rig.control->writes, 0);

	ssd_control_init(rig.control);
	rig_open(&rig);
	rig_close(&rig);
}

START_TEST(catches_identify_data_that_went_elsewhere)
{
	make();
	rig.control->faulty_queues = SSD_FAULTY_ADMIN;
	rig.control->misdirect_dma = 1;
	ck_assert_int_eq(rig_try_open(&rig, 0), -EIO);
	rig_expect_message(&rig, "failed to identify itself: it reported success");
}

START_TEST(closing_shuts_the_ssd_down_and_leaves_no_mapping)
{
	make();
	rig_open(&rig);
	rig_close(&rig);
	ck_assert_uint_eq(rig.control->shutdowns, 1);
	ck_assert_uint_eq(rig.control->mappings, 0);
}

/* How often the driver's thread has gone to sleep. */
static long count_sleeps(void)
{
	DIR *tasks = opendir("/proc/self/task");
	struct dirent *task;
	long nsleeps = -1;

	ck_assert_ptr_nonnull(tasks);
	while ((task = readdir(tasks))) {
		char *path, line[256];
		FILE *status;

		if (strcmp(sysfs_read("", "/proc/self/task/%s/comm", task->d_name).text,
			   "gnv-nvme") != 0)
			continue;
		ck_assert_int_gt(asprintf(&path, "/proc/self/task/%s/status", task->d_name), 0);
		status = fopen(path, "re");
		while (fgets(line, sizeof(line), status))
			if (!strncmp(line, "voluntary_ctxt_switches:", 24))
				nsleeps = strtol(line + 24, NULL, 10);
		fclose(status);
		free(path);
	}
	closedir(tasks);
	ck_assert_int_ge(nsleeps, 0);
	return nsleeps;
}

static bool sleeps_through(uint64_t ns)
{
	long before = count_sleeps();

	sleep_ns(ns);
	return count_sleeps() == before;
}

START_TEST(its_thread_does_not_wake_when_idle)
{
	make();
	rig.control->interrupts = (uint64_t)_i;
	rig_open(&rig);
	rig_expect_readable(&rig);
	RIG_AWAIT(sleeps_through(100 * NS_PER_MS));
	rig_expect_readable(&rig);
	rig_close(&rig);
}

START_TEST(tells_pci_addresses_from_file_names)
{
	static const char *const files[] = {
		"",         "01:00",      "./01:00.0",        "01:00.8",
		"01:20.0",  "1:00.0",     "0000:01:00.0x",    "0x:00.0",
		"01:00.0 ", "00:01:00.0", "123456789:01:00.0"
	};
	struct pci_address address;
	struct block_dev *dev;

	for (size_t i = 0; i < ARRAY_SIZE(files); i++)
		ck_assert_msg(!pci_parse_address(files[i], NULL), "%s", files[i]);
	ck_assert(pci_parse_address("10000:C1:1F.7", &address));
	ck_assert_str_eq(address.text, "10000:c1:1f.7");

	make();
	ck_assert_int_eq(block_open("01:00.0", 0, &dev, NULL), 0);
	ck_assert_str_eq(dev->name, "01:00.0");
	ck_assert_str_eq(ssd_facts(ssd_from_block(dev))->address, "0000:01:00.0");
	block_close(dev);
	ck_assert_int_eq(block_open(rig.image, 0, &dev, NULL), 0);
	ck_assert_ptr_null(ssd_from_block(dev));
	block_close(dev);
}

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, works_at_any_depth_limit, 0, ARRAY_SIZE(depths));
	tcase_add_loop_test(tests, works_with_any_transfer_limit_and_sector_size, 0,
			    ARRAY_SIZE(limits));
	tcase_add_loop_test(tests, works_with_any_doorbell_stride, 0, 5);
	tcase_add_test(tests, works_without_interrupts_on_a_namespace_other_than_the_first);
	tcase_add_loop_test(
		tests, many_threads_get_right_bytes_from_reordered_commands_with_late_prp_fetches,
		0, 2);
	tcase_add_test(tests, rings_wrap_ten_thousand_times_and_their_counters_wrap_too);
	tcase_add_test(tests, addresses_sectors_past_two_to_the_32);
	tcase_add_loop_test(tests, flushes_and_deallocates_only_where_the_ssd_has_the_command, 0,
			    2);
	tcase_add_test(tests, refuses_requests_past_the_end_and_writes_of_a_reader);
	tcase_add_loop_test(tests, refuses_an_ssd_that_it_cannot_use_and_says_why, 0,
			    ARRAY_SIZE(refusals));
	tcase_add_test(tests, catches_identify_data_that_went_elsewhere);
	tcase_add_test(tests, closing_shuts_the_ssd_down_and_leaves_no_mapping);
	tcase_add_loop_test(tests, its_thread_does_not_wake_when_idle, 0, 2);
	tcase_add_test(tests, tells_pci_addresses_from_file_names);
}
