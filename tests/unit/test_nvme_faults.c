/* The NVMe driver when the SSD misbehaves. No DMA may ever follow the release of its memory. */
#include <errno.h>
#include <nvme/types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "driver/nvme/ctrl.h"
#include "tests/ssd/rig.h"

const char unit_name[] = "nvme_faults";

/* Short, and yet longer than a loaded machine keeps a healthy SSD's thread waiting. */
#define TIMEOUT_MS 400

static struct rig rig;
static struct client client;
static uint8_t buf[MIB];

static void start(uint64_t timeout_ms)
{
	rig_make(&rig, "0000:01:00.0");
	if (timeout_ms)
		rig.control->timeout_ms = timeout_ms;
	rig.control->nqueues = 2;
	rig_open(&rig);
	client_open(&client, &rig, 8);
}

static void finish(void)
{
	client_close(&client);
	rig_close(&rig);
}

static void expect_resets(uint64_t nresets)
{
	eventfd_t count = 0;

	ck_assert_uint_eq(rig_status(&rig).resets, nresets);
	ck_assert_uint_ge(ssd_generation(rig.ssd), nresets);
	eventfd_read(ssd_event_fd(rig.ssd), &count);
	ck_assert_uint_eq(count, ssd_generation(rig.ssd));
	ck_assert_int_eq(count == 0, nresets == 0);
	ck_assert(!nresets || !ssd_queue_is_live(client.queue));
}

static void expect_lost(void)
{
	ck_assert(rig_status(&rig).lost);
	ck_assert_uint_eq(rig_status(&rig).queues_free, 0);
	ck_assert_uint_eq(rig.control->bus_master, 0);
	expect_resets(1);
	ck_assert_int_eq(block_read(rig.dev, buf, BLOCK_BYTES, 0), -ENODEV);
	ck_assert_int_eq(block_flush(rig.dev), -ENODEV);
	ck_assert_int_eq(ssd_reset(rig.ssd), -ENODEV);
	*client.queue->sq_doorbell = 1;
	ssd_queue_release(client.queue);
	ck_assert_int_eq(client_try_create(&client, 8), -ENODEV);
}

START_TEST(a_media_error_fails_its_own_request_and_no_other)
{
	enum {
		NREQS = 8
	};
	struct block_req *reqs = calloc(NREQS, sizeof(*reqs));

	start(0);
	rig.control->bad_lba = 2 * 128 * KIB / 512 + 9;
	rig.control->bad_nlbas = 1;
	for (uint64_t i = 0; i < NREQS; i++)
		reqs[i] = (struct block_req){ .dev = rig.dev,
					      .off_bytes = i * 128 * KIB,
					      .len_bytes = 128 * KIB,
					      .buf = buf + i * 128 * KIB };
	ck_assert_int_eq(block_run(reqs, NREQS), -EIO);
	for (size_t i = 0; i < NREQS; i++) {
		ck_assert_int_eq(reqs[i].result, i == 2 ? -EIO : 0);
		if (i != 2)
			rig_expect_pattern(reqs[i].buf, 128 * KIB, reqs[i].off_bytes, RIG_SALT);
	}
	rig.control->bad_nlbas = 0;
	rig.control->fail_command = 3;
	ck_assert_int_eq(block_write(rig.dev, buf, sizeof(buf), 0), -EIO);
	free(reqs);
	ck_assert_uint_eq(rig_status(&rig).errors, 2);
	expect_resets(0);
	finish();
}

START_TEST(a_bad_first_sector_does_not_keep_the_ssd_closed)
{
	rig_make(&rig, "0000:01:00.0");
	rig.control->bad_nlbas = 1;
	rig_open(&rig);
	rig_expect_readable(&rig);
	rig_close(&rig);
}

START_TEST(a_dropped_completion_costs_a_reset_and_no_error)
{
	start(TIMEOUT_MS);
	rig.control->drop_completions = 1;
	ck_assert_int_eq(block_read(rig.dev, buf, sizeof(buf), 0), 0);
	rig_expect_pattern(buf, sizeof(buf), 0, RIG_SALT);
	ck_assert_uint_eq(rig_status(&rig).timeouts, 1);
	expect_resets(1);
	finish();
}

/* The third run holds the command back, and would do its DMA afterwards if it were let. */
START_TEST(a_command_that_never_completes_times_out_after_resets)
{
	_Atomic uint64_t *fault;

	start(TIMEOUT_MS);
	fault = _i == 0 ? &rig.control->drop_doorbells
			: (_i == 1 ? &rig.control->drop_completions : &rig.control->stall);
	*fault = UINT64_MAX;
	memset(buf, RIG_GUARD, BLOCK_BYTES);
	ck_assert_int_eq(block_read(rig.dev, buf, BLOCK_BYTES, 0), -ETIMEDOUT);
	ck_assert_uint_eq(rig.control->commands_held, 0);
	expect_resets(3);
	*fault = 0;
	rig_expect_readable(&rig);
	rig_expect_guard(buf, BLOCK_BYTES);
	finish();
}

START_TEST(a_fatal_status_is_met_with_a_reset_and_requests_go_on)
{
	start(0);
	rig.control->fatal = 1;
	rig.control->ignore_disable = (uint64_t)_i;
	unit_pattern(buf, sizeof(buf), 0, 5);
	ck_assert_int_eq(block_write(rig.dev, buf, sizeof(buf), 0), 0);
	rig_expect_medium(&rig, sizeof(buf), 0, 5);
	ck_assert_uint_eq(rig.control->function_resets, _i);
	ck_assert_uint_eq(rig_status(&rig).timeouts, 0);
	expect_resets(1);
	finish();
}

static const struct {
	bool fatal, ignores_disable, restarts_itself, flushed, no_cache;
	int result;
} cache_cases[] = {
	{ .fatal = true, .result = -EIO },           { .ignores_disable = true, .result = -EIO },
	{ .restarts_itself = true, .result = -EIO }, { .fatal = true, .flushed = true },
	{ .fatal = true, .no_cache = true },         { .result = 0 },
};

START_TEST(no_flush_vouches_for_writes_that_a_crash_may_have_lost)
{
	rig_make(&rig, "0000:01:00.0");
	rig.control->write_cache = !cache_cases[_i].no_cache;
	rig_open(&rig);
	ck_assert_int_eq(block_write(rig.dev, buf, BLOCK_BYTES, 0), 0);
	if (cache_cases[_i].flushed)
		ck_assert_int_eq(block_flush(rig.dev), 0);
	if (cache_cases[_i].restarts_itself)
		rig.ssd->bus->ops->write(rig.ssd->bus, NVME_REG_CC, 0);
	rig.control->ignore_disable = cache_cases[_i].ignores_disable;
	rig.control->fatal = cache_cases[_i].fatal;
	if (!cache_cases[_i].fatal) /* otherwise the first flush is in flight for the reset */
		ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	for (int i = 0; i < 2; i++) {
		ck_assert_int_eq(block_flush(rig.dev), cache_cases[_i].result);
		rig_expect_readable(&rig);
	}
	ck_assert_uint_eq(rig_status(&rig).resets, 1);
	rig_close(&rig);
}

/* A client that has timed out deletes its queue, which is how an idle driver hears of trouble. */
START_TEST(a_deletion_resets_a_controller_that_has_crashed_or_does_not_answer)
{
	start(TIMEOUT_MS);
	rig.control->faulty_queues = SSD_FAULTY_ADMIN;
	*(_i ? &rig.control->drop_completions : &rig.control->fatal) = 1;
	ssd_queue_delete(client.queue);
	ck_assert_uint_eq(rig_status(&rig).timeouts, _i);
	expect_resets(1);
	rig_expect_readable(&rig);
	finish();
}

static void *pull_when_busy(void *unused)
{
	RIG_AWAIT(rig.control->commands_held);
	rig.control->pulled = 1;
	return unused;
}

START_TEST(a_pulled_ssd_fails_what_is_in_flight_and_all_that_follows)
{
	void *large = malloc(RIG_BYTES); /* more than the driver has in flight at once */
	pthread_t thread;

	start(0);
	rig.control->stall = 1;
	ck_assert_int_eq(pthread_create(&thread, NULL, pull_when_busy, NULL), 0);
	ck_assert_int_eq(block_read(rig.dev, large, RIG_BYTES, 0), -ENODEV);
	pthread_join(thread, NULL);
	free(large);
	expect_lost();
	finish();
}

START_TEST(an_ssd_that_comes_back_as_another_is_not_written_to)
{
	start(0);
	if (_i)
		rig.control->serial = 2;
	else
		rig.control->lba_shift = 12;
	rig.control->fatal = 1;
	ck_assert_int_eq(block_write(rig.dev, buf, BLOCK_BYTES, MIB), -ENODEV);
	ck_assert_uint_eq(rig.control->writes, 0);
	expect_lost();
	finish();
}

enum {
	COMPLIES,
	REFUSES,
	NEEDS_FUNCTION_RESET,
	IGNORES_EVERYTHING
};

START_TEST(no_dma_follows_a_deletion_whatever_it_takes)
{
	start(0);
	rig.control->faulty_queues = SSD_FAULTY_CLIENTS;
	rig.control->stall = 1;
	client_send(&client, 0, GNV_OP_READ, 0, BLOCK_BYTES, 0);
	client_send(&client, 1, GNV_OP_WRITE, 0, BLOCK_BYTES, BLOCK_BYTES);
	RIG_AWAIT(rig.control->commands_held == 2);
	if (_i >= REFUSES)
		rig.control->refused_admin_opcode = nvme_admin_delete_sq;
	rig.control->ignore_disable = _i >= NEEDS_FUNCTION_RESET;
	rig.control->ignore_function_reset = _i >= IGNORES_EVERYTHING;

	ssd_queue_delete(client.queue);
	ck_assert(!ssd_queue_is_live(client.queue));
	ck_assert_uint_eq(rig_status(&rig).queues_live, 0);
	ck_assert_uint_eq(rig_status(&rig).queues_held, 1);
	rig.control->stall = 0;
	sleep_ns(20 * NS_PER_MS);
	rig_expect_guard(client.data.ptr, BLOCK_BYTES);
	rig_expect_medium(&rig, BLOCK_BYTES, 0, RIG_SALT);
	ck_assert_uint_eq(rig.control->function_resets, _i == NEEDS_FUNCTION_RESET);
	if (_i == IGNORES_EVERYTHING) {
		expect_lost();
	} else {
		expect_resets(_i != COMPLIES);
		rig_expect_readable(&rig);
	}
	finish();
}

/* The first run's client has let go of the doorbells again. */
START_TEST(a_client_with_the_doorbells_forbids_a_function_reset_and_still_no_dma_follows)
{
	int held;

	start(0);
	held = dup(ssd_lock_fd(rig.ssd));
	if (!_i)
		close(held);
	rig.control->faulty_queues = SSD_FAULTY_CLIENTS;
	rig.control->stall = 1;
	client_send(&client, 0, GNV_OP_READ, 0, BLOCK_BYTES, 0);
	RIG_AWAIT(rig.control->commands_held);
	rig.control->refused_admin_opcode = nvme_admin_delete_sq;
	rig.control->ignore_disable = 1;

	ssd_queue_delete(client.queue);
	rig.control->stall = 0;
	sleep_ns(20 * NS_PER_MS);
	rig_expect_guard(client.data.ptr, BLOCK_BYTES);
	ck_assert_uint_eq(rig.control->function_resets, !_i);
	if (_i) {
		expect_lost();
		ck_assert_uint_eq(rig_count_logged("not safe while a program has its doorbells"),
				  1);
		close(held);
	} else {
		/* One who gets the doorbells after that check counts too. */
		held = dup(ssd_lock_fd(rig.ssd));
		ck_assert(nvme_lock_has_clients(&rig.ssd->bus->lock));
		ck_assert(nvme_lock_has_clients(&rig.ssd->bus->lock));
		close(held);
	}
	finish();
}

START_TEST(an_old_tail_runs_nothing_after_a_reset)
{
	static struct client next;

	start(0);
	client_send(&client, 0, GNV_OP_WRITE, 0, BLOCK_BYTES, 0);
	ck_assert_uint_eq(client_wait(&client, 0), 0);
	unit_pattern(buf, BLOCK_BYTES, 0, 5);
	ck_assert_int_eq(block_write(rig.dev, buf, BLOCK_BYTES, 0), 0);
	ck_assert_int_eq(ssd_reset(rig.ssd), 0);
	expect_resets(1);

	/* The one client ID stays taken, so there is no queue for the old doorbell to ring. */
	client_map(&next, &rig);
	ck_assert_int_eq(client_try_create(&next, 8), -EBUSY);
	*client.queue->sq_doorbell = 1;
	rig_expect_readable(&rig);
	client_close(&client);
	ck_assert_int_eq(client_try_create(&next, 8), 0);
	client_expect_readable(&next);
	ck_assert_uint_eq(rig.control->commands[next.queue->id], 2);
	rig_expect_medium(&rig, BLOCK_BYTES, 0, 5);
	client_close(&next);
	rig_close(&rig);
}

START_TEST(a_queue_that_was_half_made_leaves_nothing_behind)
{
	start(0);
	ssd_queue_release(client.queue);
	rig.control->refused_admin_opcode = nvme_admin_create_sq;
	ck_assert_int_eq(client_try_create(&client, 8), -EIO);
	rig_expect_message(&rig, "refused to make a queue");
	rig.control->refused_admin_opcode = UINT64_MAX;
	ck_assert_int_eq(client_try_create(&client, 8), 0);
	client_expect_readable(&client);
	expect_resets(0);
	finish();
}

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_media_error_fails_its_own_request_and_no_other);
	tcase_add_test(tests, a_bad_first_sector_does_not_keep_the_ssd_closed);
	tcase_add_test(tests, a_dropped_completion_costs_a_reset_and_no_error);
	tcase_add_loop_test(tests, a_command_that_never_completes_times_out_after_resets, 0, 3);
	tcase_add_loop_test(tests, a_fatal_status_is_met_with_a_reset_and_requests_go_on, 0, 2);
	tcase_add_loop_test(tests, no_flush_vouches_for_writes_that_a_crash_may_have_lost, 0,
			    ARRAY_SIZE(cache_cases));
	tcase_add_loop_test(
		tests, a_deletion_resets_a_controller_that_has_crashed_or_does_not_answer, 0, 2);
	tcase_add_test(tests, a_pulled_ssd_fails_what_is_in_flight_and_all_that_follows);
	tcase_add_loop_test(tests, an_ssd_that_comes_back_as_another_is_not_written_to, 0, 2);
	tcase_add_loop_test(tests, no_dma_follows_a_deletion_whatever_it_takes, COMPLIES,
			    IGNORES_EVERYTHING + 1);
	tcase_add_loop_test(
		tests,
		a_client_with_the_doorbells_forbids_a_function_reset_and_still_no_dma_follows, 0,
		2);
	tcase_add_test(tests, an_old_tail_runs_nothing_after_a_reset);
	tcase_add_test(tests, a_queue_that_was_half_made_leaves_nothing_behind);
}
