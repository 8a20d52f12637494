/* The rule by which the daemon, host calls and kernels send a failed command again. */
#include <nvme/types.h>

#include "gpunvme/nvme.h"
#include "tests/unit/unit.h"

#define TIMEOUT_MS 30000U

static const uint16_t crdt[3] = { 1, 20, UINT16_MAX };

struct tally {
	uint32_t nretries;
	uint32_t total_ms;
};

static struct tally fail_for_good(uint32_t status, uint32_t timeout_ms, uint32_t *retries)
{
	struct tally tally = { 0 };
	uint32_t delay_ms;

	while ((delay_ms = gnv_retry_delay_ms(status, crdt, timeout_ms, retries)) != GNV_NO_RETRY) {
		tally.nretries++;
		tally.total_ms += delay_ms;
	}
	return tally;
}

static const struct {
	uint32_t status;
	struct tally want;
} cases[] = {
	{ NVME_SC_SUCCESS, { 0, 0 } },
	{ NVME_SC_SUCCESS | NVME_SC_MORE, { 0, 0 } },
	{ NVME_SC_INTERNAL | NVME_SC_DNR, { 0, 0 } },
	{ NVME_SC_NS_NOT_READY | NVME_SC_DNR, { 0, 0 } },
	{ NVME_SC_INTERNAL, { 5, 0 } },
	{ NVME_SCT_MEDIA << 8 | NVME_SC_READ_ERROR | NVME_SC_MORE, { 5, 0 } },
	{ NVME_SCT_MEDIA << 8 | NVME_SC_GUARD_CHECK, { 5, 0 } }, /* the code of "not ready" */
	{ NVME_SC_CMD_INTERRUPTED | 0x0800, { 5, 5 * 100 } },
	{ NVME_SC_CMD_INTERRUPTED | 0x1000, { 5, 5 * 2000 } },
	{ NVME_SC_CMD_INTERRUPTED | 0x1800, { 5, 5 * TIMEOUT_MS / 2 } },
	{ NVME_SC_NS_NOT_READY, { 300, TIMEOUT_MS } },
	{ NVME_SC_NS_NOT_READY | 0x1000, { 15, TIMEOUT_MS } },
	{ NVME_SC_NS_NOT_READY | 0x1800, { 2, TIMEOUT_MS } },
};

START_TEST(a_status_says_how_often_to_retry_and_how_long_to_wait)
{
	uint32_t retries = 0;
	struct tally got = fail_for_good(cases[_i].status, TIMEOUT_MS, &retries);

	ck_assert_uint_eq(got.nretries, cases[_i].want.nretries);
	ck_assert_uint_eq(got.total_ms, cases[_i].want.total_ms);
}
END_TEST

START_TEST(waiting_for_the_namespace_uses_up_no_retry)
{
	uint32_t retries = 0;

	ck_assert_uint_eq(fail_for_good(NVME_SC_NS_NOT_READY, 1, &retries).nretries, 1);
	ck_assert_uint_eq(fail_for_good(NVME_SC_INTERNAL, 1, &retries).nretries, 5);
}
END_TEST

const char unit_name[] = "retry";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_status_says_how_often_to_retry_and_how_long_to_wait, 0,
			    sizeof(cases) / sizeof(*cases));
	tcase_add_test(tests, waiting_for_the_namespace_uses_up_no_retry);
}
