/* The forms of CUDA C++ that simtcc.py rewrites. */
#include <cuda.h>

#include "tests/simt/testing.h"

const char unit_name[] = "simt-language";

struct Pair {
	int a, b;
};

namespace inner
{
template <class T, int step = 1> __global__ void add(T *sum, T value)
{
	atomicAdd(sum, value * step);
}
} // namespace inner

static __global__ void __launch_bounds__(32) convert(int *sum, const int *unused, Pair pair)
{
	EXPECT(!unused);
	atomicAdd(sum, pair.a + pair.b);
}

#define LAUNCH_ONE(kernel, ...) kernel<<<1, 1>>>(__VA_ARGS__)

START_TEST(launches_take_every_form)
{
	int *sum = managed_zeros<int>(), evaluations = 0;
	void (*table[])(int *, int) = { inner::add<int> };

	inner::add<<<2, 3>>>(sum, ++evaluations);
	inner::add<int, (40 >> 2)><<<dim3(1, 2), (8 >> 3), 0, cudaStreamPerThread>>>(sum, 1);
	if (evaluations)
		(*table[0])<<<1, 1>>>(sum, 100);
	table[0]<<<1, 1>>>(sum, 1'000);
	convert<<<1, 1>>>(sum, NULL, { 4000, 6000 });
	LAUNCH_ONE(inner::add, sum, 100000);
	OK(cudaDeviceSynchronize());
	ck_assert_int_eq(*sum, 111126);
	ck_assert_int_eq(evaluations, 1);
	ck_assert_uint_eq(strlen("k<<<1, '\"'>>>(__shared__)"), 25);
}
END_TEST

START_TEST(line_numbers_survive)
{
	int *sum = managed_zeros<int>(), before = __LINE__;

	/* clang-format off */
	inner::add<int,
		2>
		<<<1,
		1>>>(sum,
		1);
	/* clang-format on */
	ck_assert_int_eq(simt::Where().line, before + 9);
	OK(cudaDeviceSynchronize());
}
END_TEST

template <class T, int n> __global__ void reverse_in_block()
{
	__shared__ T values[n], owner;
	static __shared__ __align__(64) volatile unsigned grid[2][n / 2];
	extern __shared__ __align__(16) unsigned short dynamic[];
	unsigned self = threadIdx.x, other = n - 1 - self;

	values[self] = blockIdx.x * n + self;
	grid[self % 2][self / 2] = dynamic[self] = blockIdx.x + self;
	if (self == 0)
		owner = blockIdx.x;
	__syncthreads();
	EXPECT(owner == blockIdx.x && values[other] == blockIdx.x * n + other);
	EXPECT(grid[other % 2][other / 2] == blockIdx.x + other &&
	       dynamic[other] == blockIdx.x + other);
	EXPECT(sizeof(values) == n * sizeof(T) && (uintptr_t)grid % 64 == 0);
}

START_TEST(each_block_has_its_own_shared_memory)
{
	schedule(1, 50, 5);
	reverse_in_block<uint64_t, 100><<<20, 100, 100 * sizeof(short)>>>();
	OK(cudaDeviceSynchronize());
}
END_TEST

extern "C" {
__global__ void in_c_block(char small, Pair pair, int *__restrict__ sum)
{
	atomicAdd(sum, small + pair.a * pair.b);
}
}

START_TEST(kernels_with_c_linkage_launch_by_name)
{
	int *sum = managed_zeros<int>();
	char small = 1;
	Pair pair = { 2, 3 };
	void *params[] = { &small, &pair, &sum };
	CUmodule module;
	CUfunction function;

	OK(cuModuleLoadData(&module, "ignored"));
	ck_assert_int_eq(cuModuleGetFunction(&function, module, "convert"), CUDA_ERROR_NOT_FOUND);
	OK(cuModuleGetFunction(&function, module, "in_c_block"));
	OK(cuLaunchKernel(function, 2, 1, 1, 5, 1, 1, 0, nullptr, params, nullptr));
	pair.a = 0; /* the launch has its own copy */
	OK(cuModuleUnload(module));
	ck_assert_int_eq(*sum, 70);
	ck_assert_int_eq(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, params, nullptr),
			 CUDA_ERROR_INVALID_HANDLE);
}
END_TEST

START_TEST(a_bad_configuration_is_refused)
{
	for (dim3 block :
	     { dim3(0), dim3(1025), dim3(32, 33), dim3(1, 1, 65), dim3(1 << 16, 1 << 16) }) {
		inner::add<int><<<1, block>>>(nullptr, 0);
		ck_assert_int_eq(cudaGetLastError(), cudaErrorInvalidConfiguration);
		OK(cudaGetLastError());
	}
	ck_assert_uint_eq(simt_get_counters().launches, 0);
}
END_TEST

START_TEST(a_block_that_needs_too_many_registers_is_refused)
{
	int *sum = managed_zeros<int>();

	setenv("GNV_SIMT_REGISTERS", "65", 1); /* which is 72 */
	inner::add<int><<<1, 897>>>(sum, 1);
	ck_assert_int_eq(cudaGetLastError(), cudaErrorLaunchOutOfResources);
	inner::add<int><<<1, 896>>>(sum, 1);
	unsetenv("GNV_SIMT_REGISTERS");
	inner::add<int><<<1, 1024>>>(sum, 1);
	OK(cudaGetLastError());
	OK(cudaDeviceSynchronize());
	ck_assert_uint_eq(simt_get_counters().launches, 2);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, launches_take_every_form);
	tcase_add_test(tests, line_numbers_survive);
	tcase_add_test(tests, each_block_has_its_own_shared_memory);
	tcase_add_test(tests, kernels_with_c_linkage_launch_by_name);
	tcase_add_test(tests, a_bad_configuration_is_refused);
	tcase_add_test(tests, a_block_that_needs_too_many_registers_is_refused);
}
