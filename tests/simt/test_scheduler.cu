/* The simulator: built-in functions, convergence, schedules, time, and reports of misuse. */
#include <sched.h>
#include <thread>

#include "tests/simt/testing.h"

const char unit_name[] = "simt-scheduler";

constexpr unsigned ALL = ~0u;

__global__ void collectives(unsigned long long *total)
{
	unsigned lane = threadIdx.x % 32, half = lane < 16 ? 0xffff : 0xffff0000;

	EXPECT(__ballot_sync(ALL, lane % 2) == 0xaaaaaaaa);
	EXPECT(__any_sync(half, lane == 3) == (lane < 16) &&
	       __all_sync(half, lane != 3) == (lane >= 16));
	EXPECT(__shfl_sync(ALL, (uint64_t)lane << 40, 37) == 5ull << 40);
	EXPECT(__shfl_sync(ALL, lane + 0.5f, 1, 8) == (lane & 24) + 1.5f);
	EXPECT(__shfl_up_sync(ALL, lane, 2) == (lane < 2 ? lane : lane - 2));
	EXPECT(__shfl_down_sync(ALL, lane, 2, 16) == (lane % 16 > 13 ? lane : lane + 2));
	EXPECT(__shfl_xor_sync(ALL, lane, 5) == (lane ^ 5));
	EXPECT(__match_any_sync(ALL, (uint64_t)(lane / 16) << 32) == half);
	EXPECT(__reduce_add_sync(ALL, lane) == 496 && __reduce_or_sync(half, 1u << lane) == half);
	EXPECT(__reduce_min_sync(ALL, (int)lane - 4) == -4 &&
	       __reduce_max_sync(ALL, lane - 4) == ALL);
	EXPECT(__funnelshift_r(0x11223344, 0x55667788, 40) == 0x88112233 && __clz(0) == 32);
	atomicAdd(total, 1ull << 32);
	if (lane >= 20)
		return;
	EXPECT(__ballot_sync(ALL, 1) == 0xfffff); /* lanes that have exited are not waited for */
	EXPECT(__syncthreads_count(lane < 3) == 6);
}

START_TEST(collectives_are_right_under_any_divergence)
{
	auto *total = managed_zeros<unsigned long long>();

	for (int seed = 0; seed <= 20; seed++) {
		schedule(seed, seed * 5);
		collectives<<<3, 64>>>(total);
	}
	OK(cudaDeviceSynchronize());
	ck_assert_uint_eq(*total, 21ull * 3 * 64 << 32);
}
END_TEST

__attribute__((noinline)) __device__ unsigned active_lanes()
{
	return __activemask();
}

__global__ void converge(unsigned *word)
{
	unsigned lane = threadIdx.x % 32;

	for (int i = 0; i < 100; i++) {
		atomicAdd(word, 1);
		__nanosleep(50);
		EXPECT(__activemask() == ALL);
	}
	if (lane % 2)
		EXPECT(active_lanes() == 0xaaaaaaaa);
	else
		EXPECT(active_lanes() == 0x55555555);
	if (lane == 0)
		__nanosleep(10000);
	__syncwarp();
	unsigned mask = __activemask();
	if (lane == 0)
		atomicAdd(word, 1);
	EXPECT(mask == ALL);
}

START_TEST(lanes_that_arrive_together_share_a_mask)
{
	converge<<<4, 64>>>(managed_zeros<unsigned>());
	OK(cudaDeviceSynchronize());
}
END_TEST

__global__ void count_group_sizes(unsigned *sizes)
{
	for (int i = 0; i < 20; i++) {
		__syncwarp();
		unsigned mask = __activemask();

		EXPECT(__match_any_sync(mask, mask) == mask);
		atomicAdd(&sizes[__popc(mask)], 1);
	}
}

START_TEST(divergence_makes_groups_of_every_size)
{
	unsigned *sizes = managed_zeros<unsigned>(33);

	schedule(1, 30);
	count_group_sizes<<<32, 128>>>(sizes);
	OK(cudaDeviceSynchronize());
	for (int size = 1; size <= 32; size++)
		ck_assert_uint_gt(sizes[size], 0);
}
END_TEST

__global__ void hash_order(uint32_t *hash)
{
	__nanosleep(threadIdx.x);
	__threadfence();
	*hash = *hash * 31 + blockIdx.x * blockDim.x + threadIdx.x;
}

static uint32_t order_of(uint64_t seed)
{
	uint32_t *hash = managed_zeros<uint32_t>();

	schedule(seed, 25);
	hash_order<<<4, 70>>>(hash);
	OK(cudaDeviceSynchronize());
	return *hash;
}

START_TEST(a_seed_fixes_the_schedule)
{
	ck_assert_uint_eq(order_of(1), order_of(1));
	ck_assert_uint_ne(order_of(1), order_of(2));
}
END_TEST

__global__ void count_residents(unsigned *now, unsigned *most, unsigned *visits)
{
	unsigned block = blockIdx.z * gridDim.x + blockIdx.x;
	unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;

	if (thread == 0)
		atomicMax(most, atomicAdd(now, 1) + 1);
	visits[block * 35 + thread]++;
	__nanosleep(100000);
	__syncthreads();
	if (thread == 0)
		atomicSub(now, 1);
}

START_TEST(every_thread_runs_once_and_few_blocks_at_a_time)
{
	unsigned *words = managed_zeros<unsigned>(2 + 12 * 35);

	schedule(1, 0, 3);
	count_residents<<<dim3(4, 1, 3), dim3(7, 5)>>>(&words[0], &words[1], &words[2]);
	OK(cudaDeviceSynchronize());
	ck_assert_uint_eq(words[1], 3);
	for (int i = 0; i < 12 * 35; i++)
		ck_assert_uint_eq(words[2 + i], 1);
}
END_TEST

struct Mailbox {
	uint32_t lock, request, reply;
};

/* Every thread waits for the one lock, and then for the server's reply. */
__global__ void take_turns(Mailbox *box)
{
	while (atomicCAS(&box->lock, 0, 1))
		__nanosleep(100);
	uint32_t request = box->request + 1;

	gnv_store_doorbell(&box->request, request);
	while (gnv_load_acquire_system(&box->reply) != request)
		__nanosleep(100);
	gnv_store_release(&box->lock, 0);
}

static void serve(void *mailbox)
{
	auto *box = static_cast<Mailbox *>(mailbox);

	gnv_store_release(&box->reply, gnv_load_acquire(&box->request));
}

START_TEST(thousands_that_wait_in_line_cost_little)
{
	auto *box = managed_zeros<Mailbox>();
	simt_options options = { 1, 20, 32, true, serve, box, nullptr, false, 0 };

	simt_set_options(&options);
	take_turns<<<32, 128>>>(box);
	OK(cudaDeviceSynchronize());
	ck_assert_uint_eq(box->reply, 4096);
	/* If all polled at one rate, it would be over 2,000 a thread. */
	ck_assert_uint_lt(simt_get_counters().switches, 4096 * 200);
}
END_TEST

START_TEST(lanes_can_wait_for_another_thread)
{
	auto *box = managed_zeros<Mailbox>();
	std::thread server([=] {
		for (; gnv_load_relaxed(&box->reply) < 64; sched_yield())
			serve(box);
	});

	take_turns<<<2, 32>>>(box);
	OK(cudaDeviceSynchronize());
	server.join();
	ck_assert_uint_eq(box->request, 64);
}
END_TEST

__global__ void wait_a_minute(uint64_t *elapsed_ns)
{
	uint64_t start = gnv_now_ns();

	while ((*elapsed_ns = gnv_now_ns() - start) < 60000000000)
		__nanosleep(1000);
}

START_TEST(a_virtual_clock_repeats_exactly)
{
	auto *elapsed_ns = managed_zeros<uint64_t>(2);
	simt_options options = { 1, 0, 1, true, nullptr, nullptr, nullptr, false, 0 };

	for (int i = 0; i < 2; i++) {
		simt_set_options(&options);
		wait_a_minute<<<1, 1>>>(&elapsed_ns[i]);
	}
	OK(cudaDeviceSynchronize());
	ck_assert_uint_eq(elapsed_ns[0], elapsed_ns[1]);
	ck_assert_uint_lt(elapsed_ns[0], 60003000000);
}
END_TEST

__global__ void nap_together(unsigned *narrived, uint64_t *elapsed_ns)
{
	atomicAdd(narrived, 1);
	while (gnv_load_relaxed(narrived) < gridDim.x * blockDim.x)
		__nanosleep(1000);
	if (blockIdx.x || threadIdx.x)
		return;
	uint64_t start = gnv_now_ns();

	for (int i = 0; i < 10000; i++)
		__nanosleep(1000);
	*elapsed_ns = gnv_now_ns() - start;
}

START_TEST(in_exact_time_no_sleep_is_stretched_and_more_threads_can_be_resident)
{
	auto *narrived = managed_zeros<unsigned>(2);
	auto *elapsed_ns = managed_zeros<uint64_t>();
	simt_options options = simt_get_options();

	options.virtual_clock = options.exact_time = true;
	options.resident_threads = 9 * 1024;
	options.end_hook = [](void *nended) { ++*static_cast<unsigned *>(nended); };
	options.hook_arg = &narrived[1];
	simt_set_options(&options);
	nap_together<<<9, 1024>>>(narrived, elapsed_ns);
	OK(cudaDeviceSynchronize());
	ck_assert_double_eq_tol(*elapsed_ns, 1e7, 2e5);
	ck_assert_uint_eq(narrived[1], 1);
}
END_TEST

static const char *const misuse_reports[] = {
	"lanes ffffff00 wait in __ballot_sync with mask ffffffff",
	"lanes 000000ff wait in __syncthreads",
	"missing from its own mask",
	"reads a lane that takes no part",
	"misaligned",
};

__global__ void misuse(int kind, unsigned *words)
{
	bool low = threadIdx.x < 8;

	if (kind < 2 && !low)
		__ballot_sync(ALL, 1);
	else if (kind == 0)
		__syncwarp();
	else if (kind == 1)
		__syncthreads();
	else if (kind == 2)
		__syncwarp(1);
	else if (kind == 3 && low)
		__shfl_sync(0xff, 1, 9);
	else if (kind == 4)
		simt::before_access((char *)words + 2, 4);
}

START_TEST(misuse_is_reported)
{
	expect_death(SIGABRT, misuse_reports[_i], [=] {
		misuse<<<1, 32>>>(_i, managed_zeros<unsigned>(2));
		cudaDeviceSynchronize();
	});
}
END_TEST

__global__ void overflow_stack()
{
	volatile char big[280 << 10];

	for (size_t i = sizeof(big); i; i -= 1024)
		big[i - 1] = 0;
}

START_TEST(a_stack_overflow_faults)
{
	expect_death(SIGSEGV, "", [] {
		overflow_stack<<<1, 2>>>();
		cudaDeviceSynchronize();
	});
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, collectives_are_right_under_any_divergence);
	tcase_add_test(tests, lanes_that_arrive_together_share_a_mask);
	tcase_add_test(tests, divergence_makes_groups_of_every_size);
	tcase_add_test(tests, a_seed_fixes_the_schedule);
	tcase_add_test(tests, every_thread_runs_once_and_few_blocks_at_a_time);
	tcase_add_test(tests, thousands_that_wait_in_line_cost_little);
	tcase_add_test(tests, lanes_can_wait_for_another_thread);
	tcase_add_test(tests, a_virtual_clock_repeats_exactly);
	tcase_add_test(tests, in_exact_time_no_sleep_is_stretched_and_more_threads_can_be_resident);
	tcase_add_loop_test(tests, misuse_is_reported, 0, sizeof(misuse_reports) / sizeof(char *));
	tcase_add_test(tests, a_stack_overflow_faults);
}
