/* cuFile's batches. */
#include "gpu/sim/include/simt.h"
#include "tests/cufile/client.h"

#define COUNT 32U
#define EACH 9001U
#define MANY 2100U /* more than the library starts at once */
#define TINY 8U

struct job {
	bool is_long; /* MANY entries of TINY bytes, and not COUNT of EACH */
	CUfileBatchHandle_t batch;
	CUfileIOParams_t entries[MANY];
	CUfileIOEvents_t events[MANY]; /* by entry */
};

static void submit(struct job *job, CUfileHandle_t handle, CUfileOpcode_t opcode, char *buf)
{
	unsigned count = job->is_long ? MANY : COUNT, each = job->is_long ? TINY : EACH;

	for (unsigned i = 0; i < count; i++)
		job->entries[i] = (CUfileIOParams_t){
			.mode = CUFILE_BATCH,
			.u.batch = { buf, (off_t)i * each, (off_t)i * each, each },
			.fh = handle,
			.opcode = opcode,
			.cookie = &job->events[i],
		};
	memset(job->events, 0, sizeof(job->events));
	if (!job->batch)
		CUFILE_OK(cuFileBatchIOSetUp(&job->batch, count));
	CUFILE_OK(cuFileBatchIOSubmit(job->batch, count, job->entries, 0));
}

static unsigned take(struct job *job, unsigned least, unsigned most, struct timespec *timeout)
{
	CUfileIOEvents_t events[MANY];
	unsigned count = most;

	CUFILE_OK(cuFileBatchIOGetStatus(job->batch, least, &count, events, timeout));
	ck_assert_uint_le(count, most);
	for (unsigned i = 0; i < count; i++) {
		CUfileIOEvents_t *place = events[i].cookie;

		ck_assert(!place->status);
		*place = events[i];
	}
	return count;
}

static unsigned count_events(const struct job *job, CUfileStatus_t status, ssize_t result)
{
	unsigned count = 0;

	for (unsigned i = 0; i < MANY; i++)
		count += job->events[i].status == status && (ssize_t)job->events[i].ret == result;
	return count;
}

START_TEST(a_batch_gives_each_event_once_with_its_cookie)
{
	CUfileHandle_t in = open_handle(unit_pattern_file("in", COUNT * EACH, 1), O_RDONLY);
	CUfileHandle_t out = open_handle(unit_path("out"), O_RDWR | O_CREAT);
	char *buf = allocate(_i, COUNT * EACH), *back = allocate(_i, COUNT * EACH);
	struct job job = { 0 };

	submit(&job, in, CUFILE_READ, buf);
	cuFileHandleDeregister(in);
	ck_assert_uint_eq(take(&job, COUNT, COUNT, NULL), COUNT);
	ck_assert_uint_eq(count_events(&job, CUFILE_COMPLETE, EACH), COUNT);

	submit(&job, out, CUFILE_WRITE, buf);
	for (unsigned ntaken = 0; ntaken < COUNT; usleep(100))
		ntaken += take(&job, 0, 5, NULL);
	ck_assert_uint_eq(count_events(&job, CUFILE_COMPLETE, EACH), COUNT);
	ck_assert_uint_eq(take(&job, 1, COUNT, NULL), 0);

	submit(&job, out, CUFILE_READ, back);
	cuFileBatchIODestroy(job.batch);
	expect_pattern(back, COUNT * EACH, 0, 1);
}
END_TEST

START_TEST(a_batch_has_a_result_for_each_entry)
{
	const char *path = unit_pattern_file("file", 3 * EACH + 10, 2);
	CUfileHandle_t handle = open_handle(path, O_RDONLY);
	char *buf = allocate(DEVICE, COUNT * EACH);
	struct job job = { 0 };

	submit(&job, handle, CUFILE_READ, buf);
	ck_assert_uint_eq(take(&job, COUNT, COUNT, NULL), COUNT);
	ck_assert(job.events[3].status == CUFILE_COMPLETE && job.events[3].ret == 10);
	ck_assert_uint_eq(count_events(&job, CUFILE_COMPLETE, 0), COUNT - 4);

	submit(&job, handle, CUFILE_WRITE, buf);
	ck_assert_uint_eq(take(&job, COUNT, COUNT, NULL), COUNT);
	ck_assert_uint_eq(count_events(&job, CUFILE_FAILED, -EBADF), COUNT);

	CUFILE_IS(cuFileBatchIOSubmit(job.batch, COUNT + 1, job.entries, 0), CU_FILE_INVALID_VALUE);
	job.entries[7].fh = NULL;
	CUFILE_IS(cuFileBatchIOSubmit(job.batch, COUNT, job.entries, 0),
		  CU_FILE_HANDLE_NOT_REGISTERED);
	ck_assert_uint_eq(take(&job, 1, COUNT, NULL), 0);
	cuFileBatchIODestroy(job.batch);
}
END_TEST

/* With _i the events of the canceled entries are never taken. */
START_TEST(a_batch_that_is_held_up_can_be_polled_canceled_and_used_again)
{
	CUfileHandle_t handle = open_handle(unit_path("file"), O_RDWR | O_CREAT);
	char *buf = allocate(DEVICE, MANY * TINY);
	struct timespec timeout = { 0, 10 * NS_PER_MS };
	struct job job = { .is_long = true };

	ck_assert_int_eq(cuFileWrite(handle, buf, TINY, 0, 0), TINY);
	simt_hold_copies(true);
	submit(&job, handle, CUFILE_WRITE, buf);
	ck_assert_uint_eq(take(&job, 0, MANY, NULL), 0);
	ck_assert_uint_eq(take(&job, 1, MANY, &timeout), 0);
	CUFILE_OK(cuFileBatchIOCancel(job.batch));
	simt_hold_copies(false);
	if (!_i) {
		ck_assert_uint_eq(take(&job, MANY, MANY, NULL), MANY);
		ck_assert_uint_gt(count_events(&job, CUFILE_CANCELED, 0), 0);
		ck_assert_uint_eq(count_events(&job, CUFILE_CANCELED, 0) +
					  count_events(&job, CUFILE_COMPLETE, TINY),
				  MANY);
	}
	submit(&job, handle, CUFILE_WRITE, buf);
	ck_assert_uint_eq(take(&job, MANY, MANY, NULL), MANY);
	ck_assert_uint_eq(count_events(&job, CUFILE_COMPLETE, TINY), MANY);
	cuFileBatchIODestroy(job.batch);
}
END_TEST

void add_batch_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_batch_gives_each_event_once_with_its_cookie, 0, NMEMORIES);
	tcase_add_test(tests, a_batch_has_a_result_for_each_entry);
	tcase_add_loop_test(tests, a_batch_that_is_held_up_can_be_polled_canceled_and_used_again, 0,
			    2);
}
