/* The NVMe driver and the habits of real SSDs: retries, slow starts, limits and warnings. */
#include <errno.h>
#include <nvme/types.h>
#include <stdlib.h>
#include <string.h>

#include "tests/ssd/rig.h"

const char unit_name[] = "nvme_habits";

#define CRD(n) ((n) << GNV_STATUS_CRD_SHIFT)

static struct rig rig;
static uint8_t buf[MIB];

static void make(void)
{
	rig_make(&rig, "0000:01:00.0");
}

static void refuse(uint64_t ncommands, uint64_t status)
{
	rig.control->refusal_status = status;
	rig.control->refusals = ncommands;
}

static const struct {
	uint32_t status, nrefusals, nleft;
	int result;
} retries[] = {
	{ NVME_SC_INTERNAL, 5, 0, 0 },
	{ NVME_SC_INTERNAL, 7, 1, -EIO },
	{ NVME_SC_INTERNAL | NVME_SC_DNR, 3, 2, -EIO },
	{ NVME_SC_NS_NOT_READY, 7, 0, 0 },
	{ NVME_SC_NS_NOT_READY | NVME_SC_DNR, 3, 2, -EIO },
};

START_TEST(a_failure_is_retried_five_times_unless_it_has_dnr)
{
	make();
	rig_open(&rig);
	unit_pattern(buf, 128 * KIB, 0, 5);
	refuse(retries[_i].nrefusals, retries[_i].status);
	ck_assert_int_eq(block_write(rig.dev, buf, 128 * KIB, 0), retries[_i].result);
	ck_assert_uint_eq(rig.control->refusals, retries[_i].nleft);
	rig_expect_medium(&rig, 128 * KIB, 0, retries[_i].result ? RIG_SALT : 5);
	ck_assert_uint_eq(rig_status(&rig).errors, retries[_i].result != 0);
	ck_assert_uint_eq(rig_status(&rig).resets, 0);
	rig_close(&rig);
}

START_TEST(admin_commands_are_retried_too)
{
	make();
	rig.control->faulty_queues = SSD_FAULTY_ADMIN;
	refuse(5, NVME_SC_CMD_INTERRUPTED);
	rig_open(&rig);
	ck_assert_uint_eq(rig.control->refusals, 0);
	rig_close(&rig);
}

/* The delays add up to more than a command may be out, and come after a reset, which clears ACRE.
 */
START_TEST(a_retry_keeps_the_delay_that_the_ssd_asks_for)
{
	uint64_t start_ns;

	make();
	rig.control->timeout_ms = 900;
	rig.control->crdt1 = 1;
	rig.control->crdt2 = 5;
	rig_open(&rig);
	ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	refuse(2, NVME_SC_CMD_INTERRUPTED | CRD(2));
	start_ns = now_ns();
	rig_expect_readable(&rig);
	ck_assert_uint_ge(now_ns() - start_ns, NS_PER_S);
	ck_assert_uint_eq(rig_status(&rig).resets, 1);
	rig_close(&rig);
}

static void *read_all(void *unused)
{
	ck_assert_int_eq(block_read(rig.dev, buf, sizeof(buf), 0), 0);
	rig_expect_pattern(buf, sizeof(buf), 0, RIG_SALT);
	return unused;
}

START_TEST(commands_that_wait_for_a_retry_come_through_a_reset)
{
	pthread_t thread;

	make();
	rig_open(&rig);
	refuse(UINT64_MAX, NVME_SC_NS_NOT_READY);
	ck_assert_int_eq(pthread_create(&thread, NULL, read_all, NULL), 0);
	RIG_AWAIT(rig.control->refusals < UINT64_MAX - 16);
	ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	rig.control->refusals = 0;
	pthread_join(thread, NULL);
	rig_close(&rig);
}

START_TEST(opening_waits_for_a_namespace_that_is_not_ready_but_not_for_ever)
{
	make();
	refuse(14, NVME_SC_NS_NOT_READY); /* more than two probes' ordinary retries */
	rig_open(&rig);
	rig_close(&rig);

	rig.control->timeout_ms = 1000;
	refuse(UINT64_MAX, NVME_SC_NS_NOT_READY);
	ck_assert_int_eq(rig_try_open(&rig, 0), -EIO);
	rig_expect_message(&rig, "its namespace is not ready");
}

START_TEST(registers_may_read_as_ones_while_the_ssd_resets)
{
	make();
	rig.control->absent_reads = rig.control->absent_after_cc = 5;
	rig_open(&rig);
	rig.control->absent_reads = 5 * (uint64_t)_i;
	ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	ck_assert_uint_eq(rig.control->enables, 2);
	ck_assert_uint_eq(rig.control->function_resets, 0);
	rig_expect_readable(&rig);
	rig_close(&rig);
}

START_TEST(models_that_need_a_rest_get_it)
{
	make();
	rig.control->pci_id = _i ? 0x144da822 : 0x80860953;
	rig.control->rest_after_open_ms = _i ? 0 : 2000;
	rig.control->rest_after_disable_ms = _i ? 2300 : 0;
	rig_open(&rig);
	ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	rig_close(&rig);
}

static const uint32_t discard_limits[][3] = { { 100, 0, 21 }, { 0, 512, 4 }, { 1024, 256, 8 } };

START_TEST(a_discard_keeps_to_the_ssds_limits)
{
	struct block_req discard = { .op = BLOCK_DISCARD, .off_bytes = MIB, .len_bytes = MIB };
	static const uint8_t zeros[MIB];

	make();
	rig.control->dmrsl = discard_limits[_i][0];
	rig.control->dmsl = discard_limits[_i][1];
	rig_open(&rig);
	discard.dev = rig.dev;
	ck_assert_int_eq(block_run(&discard, 1), 0);
	ck_assert_uint_eq(rig.control->deallocations, discard_limits[_i][2]);
	ck_assert_int_eq(block_read(rig.dev, buf, MIB, MIB), 0);
	ck_assert(!memcmp(buf, zeros, MIB));
	rig_expect_medium(&rig, MIB, 0, RIG_SALT);
	rig_expect_medium(&rig, MIB, 2 * MIB, RIG_SALT);
	rig_close(&rig);
}

static void expect_success(struct block_req *req)
{
	ck_assert_int_eq(req->result, 0);
}

START_TEST(few_discards_are_in_flight_and_a_read_does_not_wait_behind_the_rest)
{
	struct block_req *reqs = calloc(201, sizeof(*reqs));
	struct block_queue *queue;

	make();
	rig_open(&rig);
	rig.control->stall = 1;
	ck_assert_int_eq(block_queue_create(&queue), 0);
	for (uint64_t i = 0; i <= 200; i++) {
		reqs[i] = (struct block_req){ .dev = rig.dev,
					      .op = i < 200 ? BLOCK_DISCARD : BLOCK_READ,
					      .off_bytes = i * BLOCK_BYTES,
					      .len_bytes = BLOCK_BYTES,
					      .buf = buf,
					      .done = expect_success };
		block_queue_add(queue, &reqs[i]);
	}
	block_queue_poll(queue, false);
	RIG_AWAIT(rig.control->commands_held >= 5);
	sleep_ns(20 * NS_PER_MS);
	ck_assert_uint_eq(rig.control->commands_held, 5);
	rig.control->stall = 0;
	block_queue_destroy(queue);
	free(reqs);
	ck_assert_uint_eq(rig.control->deallocations, 200);
	rig_expect_pattern(buf, BLOCK_BYTES, 200 * BLOCK_BYTES, RIG_SALT);
	rig_close(&rig);
}

static void await_checkups(void)
{
	uint64_t before = rig.control->smart_reads;

	RIG_AWAIT(rig.control->smart_reads >= before + 3);
}

START_TEST(each_critical_warning_is_logged_once_when_it_appears)
{
	make();
	rig.control->checkup_ms = 5;
	rig.control->critical_warning = NVME_SMART_CRIT_SPARE;
	rig_open(&rig);
	ck_assert_uint_eq(rig_count_logged("0000:01:00.0: SMART critical warning 0x01: its spare"),
			  1);
	for (unsigned i = 1; i <= 2; i++) {
		rig.control->critical_warning |= NVME_SMART_CRIT_TEMPERATURE;
		await_checkups();
		rig.control->critical_warning = NVME_SMART_CRIT_SPARE;
		await_checkups();
		ck_assert_uint_eq(rig_count_logged("too hot"), i);
		ck_assert_uint_eq(rig_count_logged("SMART"), 1 + i);
	}
	rig_close(&rig);
}

/* The driver is idle, so nothing else would make it look. */
START_TEST(a_pcie_error_is_logged_and_costs_a_reset_only_if_the_ssd_has_stopped)
{
	make();
	rig.control->checkup_ms = 3600000;
	rig_open(&rig);
	rig.control->fatal = (uint64_t)_i;
	rig.control->pcie_errors = 1;
	RIG_AWAIT(_i ? rig_count_logged("it was reset") : rig.control->smart_reads == 2);
	ck_assert_uint_eq(rig_count_logged("uncorrectable PCIe error"), 1);
	rig_expect_readable(&rig);
	ck_assert_uint_eq(rig_status(&rig).resets, _i);
	rig_close(&rig);
}

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_failure_is_retried_five_times_unless_it_has_dnr, 0,
			    ARRAY_SIZE(retries));
	tcase_add_test(tests, admin_commands_are_retried_too);
	tcase_add_test(tests, a_retry_keeps_the_delay_that_the_ssd_asks_for);
	tcase_add_test(tests, commands_that_wait_for_a_retry_come_through_a_reset);
	tcase_add_test(tests, opening_waits_for_a_namespace_that_is_not_ready_but_not_for_ever);
	tcase_add_loop_test(tests, registers_may_read_as_ones_while_the_ssd_resets, 0, 2);
	tcase_add_loop_test(tests, models_that_need_a_rest_get_it, 0, 2);
	tcase_add_loop_test(tests, a_discard_keeps_to_the_ssds_limits, 0,
			    ARRAY_SIZE(discard_limits));
	tcase_add_test(tests, few_discards_are_in_flight_and_a_read_does_not_wait_behind_the_rest);
	tcase_add_test(tests, each_critical_warning_is_logged_once_when_it_appears);
	tcase_add_loop_test(
		tests, a_pcie_error_is_logged_and_costs_a_reset_only_if_the_ssd_has_stopped, 0, 2);
}
