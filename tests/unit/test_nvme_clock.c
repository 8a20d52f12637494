/* The server model's own limits: loads whose times can be worked out on paper. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/ssd/clock.h"
#include "tests/ssd/rig.h"

#define MAX_SSDS 8

const char unit_name[] = "nvme_clock";

/* Each SSD gets `count` commands at once. A link's byte takes 1/63.015 ns. */
static const struct load {
	unsigned nssds, count;
	uint8_t opcode;
	uint32_t len_bytes;
	uint64_t end_us; /* rounded up */
} loads[] = {
	{ 1, 1, GNV_OP_READ, 4 * KIB, 81 },     /* the latency, and 0.4 */
	{ 1, 900, GNV_OP_READ, 512, 381 },      /* 300 at 3M a second */
	{ 4, 900, GNV_OP_READ, 512, 381 },      /* side by side */
	{ 1, 64, GNV_OP_READ, 128 * KIB, 682 }, /* 599.2 at 14 GB/s, and 2.3 on the link */
	{ 1, 64, GNV_OP_WRITE, 128 * KIB, 682 },
	/* The link: 0.3 for the first on its SSD, then 4,000 times 16 * 280 + 88 + 40 bytes. */
	{ 8, 500, GNV_OP_READ, 4 * KIB, 373 },
	/* 9.4, then 128 times 512 * 280 + 88 + 40 bytes and a PRP list of 272. */
	{ 8, 16, GNV_OP_READ, 128 * KIB, 382 },
};

static struct rig rigs[MAX_SSDS];
static struct client clients[MAX_SSDS];

static struct ssd_clock *plug_in(unsigned nssds)
{
	static char addresses[MAX_SSDS][32];
	int fd = open(unit_path(SSD_CLOCK_FILE), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	struct ssd_clock *clock;

	for (unsigned i = 0; i < nssds; i++) {
		snprintf(addresses[i], sizeof(addresses[i]), "0000:%02x:00.0", i + 1);
		rig_make(&rigs[i], addresses[i]);
		rig_open(&rigs[i]);
		client_open(&clients[i], &rigs[i], 1024);
	}
	clock = mmap(NULL, sizeof(*clock), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ck_assert(clock != MAP_FAILED);
	close(fd);
	return clock;
}

static void unplug(unsigned nssds)
{
	for (unsigned i = 0; i < nssds; i++) {
		client_close(&clients[i]);
		rig_close(&rigs[i]);
	}
}

static uint64_t run_us(struct ssd_clock *clock, const struct load *load)
{
	uint64_t us = 0;

	clock->nfetched = clock->ncompleted = 0;
	ssd_clock_advance(clock, 0);
	for (unsigned i = 0; i < load->nssds * load->count; i++)
		client_send(&clients[i % load->nssds], i / load->nssds, load->opcode, MIB,
			    load->len_bytes, 0);
	for (; clock->ncompleted < (uint64_t)load->nssds * load->count; us++)
		ssd_clock_advance(clock, us * NS_PER_US);
	ssd_clock_stop(clock);
	for (unsigned i = 0; i < load->nssds * load->count; i++)
		ck_assert_uint_eq(client_wait(&clients[i % load->nssds], i / load->nssds), 0);
	return us - 1;
}

START_TEST(a_known_load_takes_the_known_time_in_every_run)
{
	const struct load *load = &loads[_i];
	struct ssd_clock *clock = plug_in(load->nssds);

	unit_pattern(clients[0].data.ptr, load->len_bytes, MIB, RIG_SALT + 1);
	ck_assert_uint_eq(run_us(clock, load), load->end_us);
	ck_assert_uint_eq(run_us(clock, load), load->end_us);
	ck_assert_uint_eq(clock->most_out, (uint64_t)load->nssds * load->count);
	if (load->opcode == GNV_OP_READ)
		rig_expect_pattern(clients[0].data.ptr, load->len_bytes, MIB, RIG_SALT);
	else
		rig_expect_medium(&rigs[0], load->len_bytes, MIB, RIG_SALT + 1);
	unplug(load->nssds);
}
END_TEST

START_TEST(the_limit_is_the_lesser_of_the_ssds_and_the_links)
{
	ck_assert_double_eq_tol(model_limit(4, 4 * KIB), 12e6, 1);
	ck_assert_double_eq_tol(model_limit(16, 512), 48e6, 1);
	ck_assert_double_eq_tol(model_limit(16, 4 * KIB), 13.675e6, 1e3);
	ck_assert_double_eq_tol(model_limit(1, 512 * KIB) * 512 * KIB, 14e9, 1);
	ck_assert_double_eq_tol(model_limit(16, 512 * KIB) * 512 * KIB, 57.49e9, 1e7);
}
END_TEST

START_TEST(a_command_waits_for_the_clock_until_that_is_stopped)
{
	struct ssd_clock *clock = plug_in(1);

	ssd_clock_advance(clock, 0);
	client_send(&clients[0], 0, GNV_OP_READ, MIB, 4 * KIB, 0);
	ssd_clock_advance(clock, 0);
	rig_expect_readable(&rigs[0]);
	rig_expect_guard(clients[0].data.ptr, 4 * KIB);
	ssd_clock_stop(clock);
	ck_assert_uint_eq(client_wait(&clients[0], 0), 0);
	unplug(1);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_known_load_takes_the_known_time_in_every_run, 0,
			    ARRAY_SIZE(loads));
	tcase_add_test(tests, the_limit_is_the_lesser_of_the_ssds_and_the_links);
	tcase_add_test(tests, a_command_waits_for_the_clock_until_that_is_stopped);
}
