/* The software controller, against a submitter that breaks the rules. */
#include <dirent.h>
#include <errno.h>
#include <nvme/types.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include "driver/proto/signals.h"
#include "driver/soft/controller.h"
#include "gpunvme/nvme.h"
#include "tests/unit/unit.h"

#define DEPTH 4
#define NS_BLOCKS 200
#define PAGE ((uint64_t)GNV_PAGE_BYTES)
#define RINGS_IOVA 0x10000
#define LISTS_IOVA (RINGS_IOVA + 3 * PAGE)
#define DATA_IOVA 0x100000
#define DATA_PAGES 300
#define GUARD 0xa5

static struct {
	struct soft_controller *ctl;
	struct soft_namespace ns;
	struct block_dev dev;
	struct block_req *_Atomic held;
	bool holding;
	uint32_t tail, head;
	struct {
		_Alignas(PAGE) struct gnv_sqe sq[DEPTH];
		_Alignas(PAGE) struct gnv_cqe cq[DEPTH];
		_Alignas(PAGE) struct signals signals;
		_Alignas(PAGE) uint64_t lists[2 * PAGE / 8];
	} rings;
	_Alignas(PAGE) uint8_t data[(DATA_PAGES + 1) * PAGE]; /* the last is not mapped */
} rig;

static void finish(struct block_req *req)
{
	unit_pattern(req->buf, req->len_bytes, req->off_bytes, 1);
	block_complete(req, 0);
}

static void submit(struct block_dev *dev, struct block_req *req)
{
	ck_assert_uint_eq((uintptr_t)req->buf % dev->mem_align, 0);
	ck_assert_uint_le(req->off_bytes + req->len_bytes, NS_BLOCKS * PAGE);
	if (rig.holding)
		rig.held = req;
	else
		finish(req);
}

static void locate(struct soft_namespace *ns, struct soft_run *run)
{
	(void)ns;
	run->dev = &rig.dev;
	run->off_bytes = run->block * PAGE;
	run->nblocks = MIN(run->nblocks, 5);
}

static void set_up(unsigned flags)
{
	static const struct block_ops ops = { .submit = submit };
	struct soft_queue_spec spec = { RINGS_IOVA, RINGS_IOVA + PAGE, RINGS_IOVA + 2 * PAGE,
					DEPTH };

	memset(&rig, 0, sizeof(rig));
	memset(rig.data, GUARD, sizeof(rig.data));
	rig.dev = (struct block_dev){ .ops = &ops, .mem_align = 512 };
	rig.ns = (struct soft_namespace){ .size_bytes = NS_BLOCKS * PAGE, .locate = locate };
	ck_assert_int_eq(soft_create(flags, &rig.ctl), 0);
	ck_assert_int_eq(soft_map(rig.ctl, RINGS_IOVA, &rig.rings, sizeof(rig.rings)), 0);
	ck_assert_int_eq(soft_map(rig.ctl, DATA_IOVA, rig.data, DATA_PAGES * PAGE), 0);
	ck_assert_int_eq(soft_attach(rig.ctl, &rig.ns), 1);
	ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), 1);
}

static struct gnv_sqe read_of(uint32_t block, uint32_t nblocks, uint64_t prp1, uint64_t prp2)
{
	return (struct gnv_sqe){ .opcode = GNV_OP_READ,
				 .nsid = 1,
				 .prp1 = prp1,
				 .prp2 = prp2,
				 .cdw10 = block,
				 .cdw12 = nblocks - 1 };
}

static void ring(struct gnv_sqe sqe)
{
	sqe.cid = (uint16_t)rig.tail;
	rig.rings.sq[rig.tail++ % DEPTH] = sqe;
	gnv_store_doorbell(&rig.rings.signals.sq_tail, rig.tail % DEPTH);
}

static void settle(void)
{
	while (soft_step(rig.ctl))
		continue;
}

static bool has_cqe(uint32_t position)
{
	uint32_t phase = position & DEPTH ? 0 : GNV_CQE_PHASE;

	return (gnv_load_acquire(&rig.rings.cq[position % DEPTH].outcome) & GNV_CQE_PHASE) == phase;
}

static uint32_t take_status(void)
{
	uint32_t outcome = rig.rings.cq[rig.head % DEPTH].outcome;

	ck_assert(has_cqe(rig.head));
	ck_assert_uint_eq(outcome & GNV_CQE_CID_MASK, (uint16_t)rig.head);
	rig.rings.signals.cq_head = ++rig.head % DEPTH;
	outcome >>= GNV_CQE_STATUS_SHIFT;
	/* No failure here is one that a retry could cure. */
	ck_assert_uint_eq(outcome & ~GNV_STATUS_MASK, outcome ? GNV_STATUS_DNR : 0);
	return outcome & GNV_STATUS_MASK;
}

static uint32_t execute(struct gnv_sqe sqe)
{
	ring(sqe);
	settle();
	return take_status();
}

static bool untouched(size_t from, size_t to)
{
	while (from < to && rig.data[from] == GUARD)
		from++;
	return from == to;
}

static void expect_file_bytes(size_t at, size_t len_bytes, uint64_t off_bytes)
{
	uint8_t want[PAGE];

	unit_pattern(want, len_bytes, off_bytes, 1);
	ck_assert(memcmp(&rig.data[at], want, len_bytes) == 0);
}

START_TEST(a_bad_command_gets_its_status_and_touches_nothing)
{
	struct gnv_sqe good = read_of(0, 1, DATA_IOVA, 0), sqe;

	set_up(SOFT_NO_THREAD);
#define EXPECT(field, value, status) (sqe = good, sqe.field = (value), execute(sqe) == (status))
	ck_assert(EXPECT(opcode, GNV_OP_FLUSH, NVME_SC_INVALID_OPCODE));
	ck_assert(EXPECT(opcode, GNV_OP_WRITE, NVME_SC_NS_WRITE_PROTECTED));
	ck_assert(EXPECT(flags, 0x40, NVME_SC_INVALID_FIELD));
	ck_assert(EXPECT(nsid, 0, NVME_SC_INVALID_NS));
	ck_assert(EXPECT(nsid, 2, NVME_SC_INVALID_NS));
	ck_assert(EXPECT(nsid, UINT32_MAX, NVME_SC_INVALID_NS));
	ck_assert(EXPECT(cdw10, NS_BLOCKS, NVME_SC_LBA_RANGE));
	ck_assert(EXPECT(cdw11, UINT32_MAX, NVME_SC_LBA_RANGE));
	ck_assert(EXPECT(cdw12, SOFT_MAX_BLOCKS, NVME_SC_INVALID_FIELD));
	ck_assert(EXPECT(prp1, DATA_IOVA + 2, NVME_SC_PRP_INVALID_OFFSET));
	ck_assert(EXPECT(prp1, 0, NVME_SC_DATA_XFER_ERROR));
	ck_assert(EXPECT(prp1, DATA_IOVA + DATA_PAGES * PAGE, NVME_SC_DATA_XFER_ERROR));
	ck_assert(EXPECT(prp1, -PAGE, NVME_SC_DATA_XFER_ERROR));
	ck_assert_uint_eq(execute(read_of(NS_BLOCKS - 1, 2, DATA_IOVA, DATA_IOVA + PAGE)),
			  NVME_SC_LBA_RANGE);
	ck_assert_uint_eq(execute(read_of(0, 2, DATA_IOVA, DATA_IOVA + 8)),
			  NVME_SC_PRP_INVALID_OFFSET);
	ck_assert_uint_eq(execute(read_of(0, 3, DATA_IOVA, 8)), NVME_SC_DATA_XFER_ERROR);
	soft_detach(rig.ctl, 1);
	ck_assert_uint_eq(execute(good), NVME_SC_INVALID_NS);
	ck_assert(untouched(0, sizeof(rig.data)));
	soft_destroy(rig.ctl);
}
END_TEST

/* The list starts _i entries before the end of its page, and the data runs backwards. */
START_TEST(scattered_pages_and_chained_lists_are_followed)
{
	const uint32_t nblocks = 4, first = PAGE / 8 - (uint32_t)_i;
	uint32_t at = first;

	set_up(SOFT_NO_THREAD);
	for (uint32_t page = 1; page <= nblocks; page++) {
		if (at == PAGE / 8 - 1 && page < nblocks)
			rig.rings.lists[at++] = LISTS_IOVA + PAGE;
		rig.rings.lists[at++] = DATA_IOVA + (20 - 2 * page) * PAGE;
	}
	ck_assert_uint_eq(
		execute(read_of(7, nblocks, DATA_IOVA + 20 * PAGE + 4, LISTS_IOVA + first * 8)), 0);
	expect_file_bytes(20 * PAGE + 4, PAGE - 4, 7 * PAGE);
	for (uint32_t page = 1; page <= nblocks; page++) {
		size_t start = (20 - 2 * page) * PAGE, len = page < nblocks ? PAGE : 4;

		expect_file_bytes(start, len, (7 + page) * PAGE - 4);
		ck_assert(untouched(start + len, start + 2 * PAGE));
	}
	soft_destroy(rig.ctl);
}
END_TEST

START_TEST(a_full_cq_holds_completions_back_until_there_is_room)
{
	set_up(SOFT_NO_THREAD);
	for (int lap = 0; lap < 10; lap++) {
		for (uint32_t i = 0; i < 2 * DEPTH - 1; i++) {
			ring(read_of(i, 1, DATA_IOVA, 0));
			settle();
		}
		ck_assert(has_cqe(rig.head + DEPTH - 2) && !has_cqe(rig.head + DEPTH - 1));
		while (rig.head != rig.tail) {
			ck_assert_uint_eq(take_status(), 0);
			settle();
		}
	}
	rig.rings.signals.sq_tail = DEPTH;
	ck_assert(!soft_step(rig.ctl));
	soft_destroy(rig.ctl);
}
END_TEST

START_TEST(random_commands_stay_inside_mapped_memory)
{
	uint64_t seed = (uint64_t)_i;
	unsigned nsucceeded = 0;

	set_up(SOFT_NO_THREAD);
	for (int i = 0; i < 2000; i++) {
		uint64_t pick = unit_random(&seed);
		struct gnv_sqe sqe = read_of(pick % 210, 1 + (pick >> 8) % (i % 2 ? 4 : 140),
					     DATA_IOVA + (pick >> 16) % (DATA_PAGES * PAGE) / 4 * 4,
					     LISTS_IOVA + (pick >> 40) % 1024 * 8);

		for (int j = 0; j < (i ? 4 : 1024); j++)
			rig.rings.lists[i ? unit_random(&seed) % 1024 : (size_t)j] =
				DATA_IOVA + unit_random(&seed) % (DATA_PAGES + 2) * PAGE;
		nsucceeded += !execute(sqe);
	}
	ck_assert(nsucceeded > 100 && nsucceeded < 2000);
	ck_assert(untouched(DATA_PAGES * PAGE, sizeof(rig.data)));
	soft_destroy(rig.ctl);
}
END_TEST

START_TEST(bad_mappings_and_queues_are_refused)
{
	struct soft_queue_spec spec = { DATA_IOVA, DATA_IOVA + PAGE, DATA_IOVA + 2 * PAGE, 1 };

	set_up(SOFT_NO_THREAD);
	ck_assert_int_eq(soft_map(rig.ctl, DATA_IOVA - PAGE, rig.data, 2 * PAGE), -EEXIST);
	ck_assert_int_eq(soft_map(rig.ctl, -PAGE, rig.data, 2 * PAGE), -EINVAL);
	ck_assert_int_eq(soft_map(rig.ctl, 8, rig.data, PAGE), -EINVAL);
	ck_assert_int_eq(soft_unmap(rig.ctl, DATA_IOVA + PAGE), -EINVAL);
	ck_assert_int_eq(soft_unmap(rig.ctl, RINGS_IOVA), -EBUSY);
	ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), -EINVAL);
	spec.depth = 128;
	spec.sq_iova = DATA_IOVA + (DATA_PAGES - 1) * PAGE;
	ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), -EFAULT);
	spec.depth = 2;
	for (uint32_t id = 2; id <= SOFT_MAX_QUEUES; id++)
		ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), id);
	ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), -EBUSY);
	ck_assert_int_eq(soft_queue_delete(rig.ctl, UINT32_MAX), -EINVAL);
	ck_assert_int_eq(soft_queue_delete(rig.ctl, 1), 0);
	ck_assert_int_eq(soft_unmap(rig.ctl, RINGS_IOVA), 0);
	soft_destroy(rig.ctl);
}
END_TEST

static void *finish_later(void *finished)
{
	sleep_ns(50 * NS_PER_MS);
	*(atomic_bool *)finished = true;
	finish(rig.held);
	return NULL;
}

START_TEST(nothing_is_taken_away_under_a_command)
{
	atomic_bool finished = false;
	pthread_t thread;

	set_up(0);
	rig.holding = true;
	ring(read_of(0, 1, DATA_IOVA, 0));
	soft_set_polling(rig.ctl, true);
	while (!rig.held)
		sleep_ns(NS_PER_MS);
	soft_set_polling(rig.ctl, false);
	pthread_create(&thread, NULL, finish_later, &finished);
	if (_i == 0)
		ck_assert_int_eq(soft_unmap(rig.ctl, DATA_IOVA), 0);
	else if (_i == 1)
		ck_assert_int_eq(soft_queue_delete(rig.ctl, 1), 0);
	else
		soft_detach(rig.ctl, 1);
	ck_assert(finished);
	pthread_join(thread, NULL);
	soft_destroy(rig.ctl);
}
END_TEST

/* What the check of block 0 needs. */
static struct {
	struct block_req req;
	bool is_coming;
	_Alignas(PAGE) uint8_t block[PAGE];
} needed;

static void arrive(struct block_req *req)
{
	(void)req;
	needed.is_coming = false;
}

static void prefetch(struct soft_namespace *ns, const struct soft_run *run, struct block_queue *io)
{
	(void)ns;
	if (run->block)
		return;
	needed.req = (struct block_req){ .dev = &rig.dev,
					 .op = BLOCK_READ,
					 .len_bytes = PAGE,
					 .buf = needed.block,
					 .done = arrive };
	needed.is_coming = rig.holding = true;
	block_queue_add(io, &needed.req);
	rig.holding = false;
}

static bool is_waiting(struct soft_namespace *ns, const struct soft_run *run,
		       const struct block_queue *io)
{
	(void)ns;
	(void)io;
	return !run->block && needed.is_coming;
}

START_TEST(a_read_whose_checksums_are_late_waits_for_them_and_holds_no_other_back)
{
	set_up(SOFT_NO_THREAD);
	rig.ns.prefetch = prefetch;
	rig.ns.is_waiting = is_waiting;
	ring(read_of(0, 1, DATA_IOVA, 0));
	ring(read_of(1, 1, DATA_IOVA + PAGE, 0));
	settle();
	ck_assert_uint_eq(rig.rings.cq[0].outcome, GNV_CQE_PHASE | 1);
	ck_assert(!has_cqe(1));
	finish(rig.held);
	settle();
	ck_assert_uint_eq(rig.rings.cq[1].outcome, GNV_CQE_PHASE | 0);
	expect_file_bytes(0, PAGE, 0);
	soft_destroy(rig.ctl);
}
END_TEST

static void list_all_pages(void)
{
	for (uint32_t page = 0; page < DATA_PAGES; page++)
		rig.rings.lists[page] = DATA_IOVA + page * PAGE;
}

#define DEEP 64
#define DEEP_IOVA 0x20000

START_TEST(a_queue_that_keeps_the_controller_full_starves_no_other)
{
	static struct {
		_Alignas(PAGE) struct gnv_sqe sq[DEEP];
		_Alignas(PAGE) struct gnv_cqe cq[DEEP];
		_Alignas(PAGE) struct signals signals;
	} deep;
	struct soft_queue_spec spec = { DEEP_IOVA, DEEP_IOVA + PAGE, DEEP_IOVA + 2 * PAGE, DEEP };
	uint32_t head = 0;

	set_up(SOFT_NO_THREAD);
	list_all_pages();
	ck_assert_int_eq(soft_map(rig.ctl, DEEP_IOVA, &deep, sizeof(deep)), 0);
	ck_assert_int_eq(soft_queue_create(rig.ctl, &spec), 2);
	for (unsigned i = 0; i < DEEP; i++)
		deep.sq[i] = read_of(0, SOFT_MAX_BLOCKS, DATA_IOVA, LISTS_IOVA + 8);
	for (unsigned round = 0; !has_cqe(0); round++) {
		if (round == 8)
			ring(read_of(0, 1, DATA_IOVA, 0));
		deep.signals.sq_tail = (head + DEEP - 1) % DEEP;
		soft_step(rig.ctl);
		while (deep.cq[head % DEEP].outcome == (head & DEEP ? 0 : GNV_CQE_PHASE))
			deep.signals.cq_head = ++head % DEEP;
		ck_assert_uint_lt(round, 2 * DEEP);
	}
	settle();
	ck_assert_uint_eq(take_status(), 0);
	soft_destroy(rig.ctl);
}
END_TEST

#define HEAVY_BLOCKS 40

static atomic_uint nconverting, noverlaps;

/* It sleeps, so that threads overlap however few cores are free. */
static int convert_slowly(struct soft_namespace *ns, const struct soft_run *run, void *dst,
			  const void *src)
{
	(void)ns;
	noverlaps += nconverting++ != 0;
	sleep_ns(100 * NS_PER_US);
	memcpy(dst, src, run->nblocks * PAGE);
	nconverting--;
	return 0;
}

static void wake_controller(void)
{
	if (signals_watcher_asleep(&rig.rings.signals))
		eventfd_write(soft_wake_fd(rig.ctl), 1);
}

static void set_up_heavy(void)
{
	set_up(0);
	rig.ns.convert = convert_slowly;
	nconverting = noverlaps = 0;
	list_all_pages();
}

static struct gnv_sqe heavy_read(uint32_t block)
{
	return read_of(block, HEAVY_BLOCKS, DATA_IOVA + block * PAGE, LISTS_IOVA + (block + 1) * 8);
}

/* Fills the one queue, and checks what comes. */
static void read_heavily(void)
{
	memset(rig.data, GUARD, sizeof(rig.data));
	for (uint32_t i = 0; i < DEPTH - 1; i++)
		ring(heavy_read(i * HEAVY_BLOCKS));
	wake_controller();
	for (; rig.head != rig.tail; rig.head++) {
		while (!has_cqe(rig.head))
			sleep_ns(20 * NS_PER_US);
		ck_assert_uint_eq(gnv_load_acquire(&rig.rings.cq[rig.head % DEPTH].outcome) >>
					  GNV_CQE_STATUS_SHIFT,
				  0);
	}
	gnv_store_release(&rig.rings.signals.cq_head, rig.head % DEPTH);
	for (uint32_t block = 0; block < (DEPTH - 1) * HEAVY_BLOCKS; block++)
		expect_file_bytes(block * PAGE, PAGE, block * PAGE);
}

static unsigned count_entries(const char *path)
{
	DIR *dir = opendir(path);
	unsigned count = 0;

	while (readdir(dir))
		count++;
	closedir(dir);
	return count;
}

static long switches_of_other_threads(void)
{
	struct rusage all, own;

	getrusage(RUSAGE_THREAD, &own);
	getrusage(RUSAGE_SELF, &all);
	return all.ru_nvcsw + all.ru_nivcsw - own.ru_nvcsw - own.ru_nivcsw;
}

/* Each wait here ends only if the behaviour is there, and otherwise the test times out. */
START_TEST(one_busy_queue_gets_more_threads_and_an_idle_one_gives_them_back)
{
	unsigned nthreads, nfds;
	long nswitches;

	set_up_heavy();
	nthreads = count_entries("/proc/self/task");
	nfds = count_entries("/proc/self/fd");
	for (int again = 0; again < 2; again++) {
		for (noverlaps = 0; noverlaps < 20;)
			read_heavily();
		while (count_entries("/proc/self/task") > nthreads)
			sleep_ns(10 * NS_PER_MS);
		ck_assert_uint_eq(count_entries("/proc/self/fd"), nfds);
	}
	do {
		nswitches = switches_of_other_threads();
		sleep_ns(250 * NS_PER_MS);
	} while (switches_of_other_threads() != nswitches);
	ck_assert(rig.rings.signals.asleep);
	soft_destroy(rig.ctl);
}
END_TEST

START_TEST(a_limit_on_threads_holds)
{
	set_up_heavy();
	soft_limit_threads(rig.ctl, 1);
	for (int i = 0; i < 20; i++)
		read_heavily();
	ck_assert_uint_eq(noverlaps, 0);
	soft_destroy(rig.ctl);
}
END_TEST

/* Heavy reads, whose entries, lists and doorbells change under the controller. */
static void *scribble(void *stop)
{
	for (uint64_t seed = 1; !*(atomic_bool *)stop; sleep_ns(20 * NS_PER_US)) {
		uint64_t pick = unit_random(&seed);
		uint32_t page = (pick >> 8) % DATA_PAGES;

		rig.rings.sq[pick % DEPTH] = heavy_read((pick >> 24) % NS_BLOCKS);
		rig.rings.lists[page] =
			DATA_IOVA + (pick >> 60 ? page : page + 1 + DATA_PAGES / 2) * PAGE;
		gnv_store_release(&rig.rings.signals.sq_tail, (pick >> 40) % (DEPTH + 1));
		gnv_store_release(&rig.rings.signals.cq_head, (pick >> 48) % (DEPTH + 1));
		wake_controller();
	}
	return NULL;
}

START_TEST(no_thread_outlasts_what_is_taken_from_a_scribbling_submitter)
{
	atomic_bool stop = false;
	pthread_t thread;

	set_up_heavy();
	pthread_create(&thread, NULL, scribble, &stop);
	for (unsigned round = 0; round < 12; round++) {
		for (noverlaps = 0; !noverlaps;)
			sleep_ns(100 * NS_PER_US);
		if (round % 2) {
			soft_detach(rig.ctl, 1);
			ck_assert_uint_eq(nconverting, 0);
			ck_assert_int_eq(soft_attach(rig.ctl, &rig.ns), 1);
			continue;
		}
		ck_assert_int_eq(soft_unmap(rig.ctl, DATA_IOVA), 0);
		memset(rig.data, GUARD, DATA_PAGES * PAGE);
		sleep_ns(5 * NS_PER_MS);
		ck_assert(untouched(0, sizeof(rig.data)));
		ck_assert_int_eq(soft_map(rig.ctl, DATA_IOVA, rig.data, DATA_PAGES * PAGE), 0);
	}
	ck_assert_int_eq(soft_queue_stop(rig.ctl, 1), 0);
	ck_assert_uint_eq(nconverting, 0);
	stop = true;
	pthread_join(thread, NULL);
	ck_assert(untouched(DATA_PAGES * PAGE, sizeof(rig.data)));
	soft_destroy(rig.ctl);
}
END_TEST

static void add_tests_of_threads(TCase *tests)
{
	cpu_set_t cpus;

	if (!sched_getaffinity(0, sizeof(cpus), &cpus) && CPU_COUNT(&cpus) < 2) {
		puts("skipped: the tests of a second thread need two cores");
		return;
	}
	tcase_add_test(tests, one_busy_queue_gets_more_threads_and_an_idle_one_gives_them_back);
	tcase_add_test(tests, a_limit_on_threads_holds);
	tcase_add_test(tests, no_thread_outlasts_what_is_taken_from_a_scribbling_submitter);
}

const char unit_name[] = "software controller";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_bad_command_gets_its_status_and_touches_nothing);
	tcase_add_loop_test(tests, scattered_pages_and_chained_lists_are_followed, 1, 6);
	tcase_add_test(tests, a_full_cq_holds_completions_back_until_there_is_room);
	tcase_add_loop_test(tests, random_commands_stay_inside_mapped_memory, 0, 3);
	tcase_add_test(tests,
		       a_read_whose_checksums_are_late_waits_for_them_and_holds_no_other_back);
	tcase_add_test(tests, a_queue_that_keeps_the_controller_full_starves_no_other);
	tcase_add_test(tests, bad_mappings_and_queues_are_refused);
	tcase_add_loop_test(tests, nothing_is_taken_away_under_a_command, 0, 3);
	add_tests_of_threads(tests);
}
