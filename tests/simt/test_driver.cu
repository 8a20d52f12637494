/* The test double: its strictness, its memory, and the order of its streams. */
#include <cuda.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <thread>

#include "tests/simt/testing.h"

const char unit_name[] = "simt-driver";

#define FAILS(call, error) ck_assert_int_eq(call, CUDA_ERROR_##error)

constexpr size_t PAGE = 65536; /* a multiple of every host's */

static CUcontext start(int device = 0)
{
	CUcontext context;

	OK(cuInit(0));
	OK(cuDevicePrimaryCtxRetain(&context, device));
	OK(cuCtxSetCurrent(context));
	return context;
}

static CUdeviceptr allocate(size_t size)
{
	CUdeviceptr address;

	OK(cuMemAlloc(&address, size));
	return address;
}

static uint32_t *map(int sharing)
{
	return (uint32_t *)mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1,
				0);
}

static uint32_t word_at(CUdeviceptr address)
{
	uint32_t word;

	OK(cuMemcpyDtoH(&word, address, sizeof(word)));
	return word;
}

__global__ void store(uint32_t *word, uint32_t value)
{
	gnv_store_release(word, value);
}

__global__ void wait_for(const uint32_t *gate)
{
	while (!gnv_load_acquire_system(gate))
		__nanosleep(100);
}

__global__ void trap()
{
	if (threadIdx.x == 40)
		__trap();
	__syncthreads();
}

START_TEST(calls_need_a_live_context)
{
	CUdeviceptr address;
	CUcontext context;

	FAILS(cuMemAlloc(&address, 1), NOT_INITIALIZED);
	start();
	OK(cuCtxPopCurrent(&context));
	FAILS(cuMemAlloc(&address, 1), INVALID_CONTEXT);
	OK(cuCtxPushCurrent(context));
	allocate(1);
	ck_assert_uint_eq(simt_get_counters().allocations, 1);
	OK(cuDevicePrimaryCtxRelease(0));
	ck_assert_uint_eq(simt_get_counters().allocations, 0);
	FAILS(cuMemAlloc(&address, 1), CONTEXT_IS_DESTROYED);
}
END_TEST

START_TEST(a_trap_fails_the_context_until_it_is_released)
{
	start();
	trap<<<2, 64>>>();
	FAILS(cuCtxSynchronize(), LAUNCH_FAILED);
	FAILS(cuMemFree(0), LAUNCH_FAILED);
	OK(cuDevicePrimaryCtxRelease(0));
	start();
	trap<<<8, 32>>>();
	OK(cuCtxSynchronize());
}
END_TEST

START_TEST(the_environment_shapes_the_machine)
{
	int value;

	setenv("GNV_SIMT_DEVICES", "0", 1);
	ck_assert_int_eq(cudaGetDeviceCount(&value), cudaErrorNoDevice);
	setenv("GNV_SIMT_DEVICES", "2", 1);
	setenv("GNV_SIMT_ATTRIBUTE_118", "100", 1);
	setenv("GNV_SIMT_REFUSE_IOMEMORY", "1", 1);
	start(1);
	OK(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, allocate(1)));
	ck_assert_int_eq(value, 1);
	OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 0));
	ck_assert_int_eq(value, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
	FAILS(cuDeviceGet(&value, 2), INVALID_DEVICE);
	FAILS(cuMemHostRegister(map(MAP_SHARED), PAGE, CU_MEMHOSTREGISTER_IOMEMORY), NOT_PERMITTED);
	simt_fail_call(2, CUDA_ERROR_OUT_OF_MEMORY);
	OK(cuCtxSynchronize());
	FAILS(cuCtxSynchronize(), OUT_OF_MEMORY);
	OK(cuCtxSynchronize());
}
END_TEST

START_TEST(a_freed_address_returns_with_a_new_id)
{
	CUpointer_attribute attributes[] = { CU_POINTER_ATTRIBUTE_BUFFER_ID,
					     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
					     CU_POINTER_ATTRIBUTE_MEMORY_TYPE };
	unsigned long long first_id, id, base;
	unsigned type;
	void *values[] = { &id, &base, &type };

	start();
	CUdeviceptr address = allocate(1000);
	OK(cuPointerGetAttribute(&first_id, attributes[0], address));
	FAILS(cuMemsetD8(address + 1, 0, 1000), INVALID_VALUE);
	FAILS(cuMemcpyDtoH(&id, address + 996, sizeof(id)), INVALID_VALUE);
	FAILS(cuMemFree(address + 1), INVALID_VALUE);
	OK(cuMemFree(address));
	FAILS(cuPointerGetAttribute(&id, attributes[0], address), INVALID_VALUE);
	OK(cuPointerGetAttributes(3, attributes, values, address));
	ck_assert(id == 0 && type == 0);
	ck_assert_uint_eq(allocate(1000), address);
	OK(cuPointerGetAttributes(3, attributes, values, address + 999));
	ck_assert(id != first_id && base == address && type == CU_MEMORYTYPE_DEVICE);
}
END_TEST

START_TEST(registered_memory_has_a_device_address)
{
	uint32_t *host = map(_i ? MAP_SHARED : MAP_PRIVATE), *device;

	start();
	OK(cuMemHostRegister(host + 1, 400, CU_MEMHOSTREGISTER_DEVICEMAP));
	FAILS(cuMemHostRegister(host, 8, 0), HOST_MEMORY_ALREADY_REGISTERED);
	FAILS(cuMemHostRegister(host + 100, 8, 0), HOST_MEMORY_ALREADY_REGISTERED);
	OK(cudaHostGetDevicePointer(&device, host + 5, 0));
	ck_assert_int_eq(device != host + 5, _i);
	store<<<1, 1>>>(device, 7);
	FAILS(cuMemHostUnregister(host), HOST_MEMORY_NOT_REGISTERED);
	OK(cuMemHostUnregister(host + 1));
	ck_assert_uint_eq(host[5], 7);
	ck_assert_uint_eq(simt_get_counters().registrations, 0);
}
END_TEST

START_TEST(an_export_moves_memory_onto_the_bar)
{
	const auto type = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
	uint32_t words[2];
	int fd;

	start();
	CUdeviceptr address = allocate(4 * PAGE), part = address + PAGE;
	FAILS(cuMemGetHandleForAddressRange(&fd, part, PAGE, type, 0), NOT_SUPPORTED);
	setenv("GNV_SIMT_BAR", unit_pattern_file("bar", PAGE, 0), 1);
	OK(cuMemsetD8(address, 0x11, 4 * PAGE));
	OK(cuCtxSynchronize());
	FAILS(cuMemGetHandleForAddressRange(&fd, part + 4, PAGE, type, 0), INVALID_VALUE);
	FAILS(cuMemGetHandleForAddressRange(&fd, part, 2 * PAGE, type, 0), OUT_OF_MEMORY);
	OK(cuMemGetHandleForAddressRange(&fd, part, PAGE, type, 0));
	store<<<1, 1>>>((uint32_t *)part + 1, 5);
	OK(cuCtxSynchronize());
	ck_assert_int_eq(pread(fd, words, 8, 0), 8);
	ck_assert(words[0] == 0x11111111 && words[1] == 5);
	ck_assert_int_eq(pwrite(fd, &words[1], 4, 8), 4);
	ck_assert_uint_eq(word_at(part + 8), 5);
	expect_death(SIGSEGV, "", [=] { *(volatile char *)part = 0; });
	FAILS(cuMemGetHandleForAddressRange(&fd, address, PAGE, type, 0), OUT_OF_MEMORY);
	OK(cuMemFree(address));
	OK(cuMemGetHandleForAddressRange(&fd, allocate(PAGE), PAGE, type, 0));
}
END_TEST

START_TEST(only_pinned_memory_is_read_late)
{
	uint32_t *gate = managed_zeros<uint32_t>(), *pinned, pageable = 1;
	CUdeviceptr device = allocate(8);

	OK(cudaMallocHost(&pinned, 4));
	*pinned = 1;
	wait_for<<<1, 1>>>(gate);
	OK(cuMemcpyHtoDAsync(device, pinned, 4, nullptr));
	OK(cuMemcpyHtoDAsync(device + 4, &pageable, 4, nullptr));
	*pinned = pageable = 2;
	gnv_store_release(gate, 1);
	ck_assert_uint_eq(word_at(device), 2);
	ck_assert_uint_eq(word_at(device + 4), 1);
	ck_assert_uint_eq(simt_get_counters().copies, 4);
}
END_TEST

START_TEST(streams_wait_for_what_they_should)
{
	uint32_t *words = managed_zeros<uint32_t>(4), *gate = &words[0];
	CUstream held, blocking, independent;
	CUevent event;

	OK(cuStreamCreate(&held, CU_STREAM_DEFAULT));
	OK(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
	OK(cuStreamCreate(&independent, CU_STREAM_NON_BLOCKING));
	OK(cuEventCreate(&event, 0));
	wait_for<<<1, 1, 0, held>>>(gate);
	store<<<1, 1, 0, blocking>>>(&words[1], 1);
	OK(cuStreamSynchronize(blocking));
	store<<<1, 1>>>(&words[1], 2);
	store<<<1, 1, 0, blocking>>>(&words[2], 2);
	store<<<1, 1, 0, independent>>>(&words[3], 1);
	OK(cuStreamSynchronize(independent));
	OK(cuEventRecord(event, held));
	OK(cuStreamDestroy(held));
	OK(cuStreamWaitEvent(independent, event, 0));
	OK(cuLaunchHostFunc(
		independent, [](void *word) { *(uint32_t *)word = 2; }, &words[3]));
	usleep(20000); /* time for a wrong order to show */
	FAILS(cuEventQuery(event), NOT_READY);
	FAILS(cuStreamQuery(blocking), NOT_READY);
	FAILS(cuStreamQuery(held), INVALID_HANDLE);
	ck_assert(words[1] == 1 && words[2] == 0 && words[3] == 1);
	gnv_store_release(gate, 1);
	OK(cuCtxSynchronize());
	ck_assert(words[1] == 2 && words[2] == 2 && words[3] == 2);
}
END_TEST

START_TEST(kernels_come_from_a_named_shared_object)
{
	uint32_t *word = managed_zeros<uint32_t>();
	void *params[] = { &word };
	CUmodule module;
	CUfunction function;

	setenv("GNV_SIMT_KERNELS", "libloaded_kernel.so", 1);
	OK(cuModuleLoadData(&module, "ignored"));
	OK(cuModuleGetFunction(&function, module, "sum_thread_indices"));
	OK(cuLaunchKernel(function, 1, 1, 1, 10, 1, 1, 0, nullptr, params, nullptr));
	ck_assert_uint_eq(word_at((CUdeviceptr)word), 45);
}
END_TEST

START_TEST(the_cpu_cannot_reach_device_memory)
{
	start();
	CUdeviceptr address = allocate(4);
	store<<<1, 1>>>((uint32_t *)address, 3);
	ck_assert_uint_eq(word_at(address), 3);
	expect_death(SIGSEGV, "", [=] { *(volatile char *)address = 0; });
}
END_TEST

START_TEST(forbidden_uses_abort)
{
	expect_death(SIGABRT, "cuCtxSynchronize called after main", [] {
		start();
		atexit([] { cuCtxSynchronize(); });
		exit(0);
	});
	expect_death(SIGABRT, "cuInit called from a host function", [] {
		cudaLaunchHostFunc(
			nullptr, [](void *) { cuInit(0); }, nullptr);
		cudaDeviceSynchronize();
	});
	expect_death(SIGABRT, "cuInit called from thread gnv-ctl0", [] {
		prctl(PR_SET_NAME, "gnv-ctl0");
		cuInit(0);
	});
	expect_death(SIGABRT, "by its host address", [] {
		uint32_t *host = map(MAP_SHARED);

		cudaHostRegister(host, PAGE, cudaHostRegisterMapped);
		store<<<1, 1>>>(host, 1);
		cudaDeviceSynchronize();
	});
}
END_TEST

template <class Value> static Value attribute(CUpointer_attribute name, CUdeviceptr address)
{
	Value value = {};
	void *place = &value;

	OK(cuPointerGetAttributes(1, &name, &place, address));
	return value;
}

START_TEST(a_reservation_is_one_range_of_many_mappings)
{
	const size_t chunk = 2 << 20;
	CUmemAllocationProp prop = {};
	CUmemGenericAllocationHandle handles[2];
	CUdeviceptr base;

	start();
	prop.type = CU_MEM_ALLOCATION_TYPE_PINNED;
	prop.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
	OK(cuMemAddressReserve(&base, 4 * chunk, 0, 0, 0));
	for (size_t i = 0; i < 2; i++) {
		OK(cuMemCreate(&handles[i], chunk, &prop, 0));
		OK(cuMemMap(base + i * chunk, chunk, 0, handles[i], 0));
	}
	const CUdeviceptr second = base + chunk, hole = base + 2 * chunk;
	const auto id = attribute<uint64_t>(CU_POINTER_ATTRIBUTE_BUFFER_ID, second);

	ck_assert(id != attribute<uint64_t>(CU_POINTER_ATTRIBUTE_BUFFER_ID, base));
	ck_assert(!attribute<CUcontext>(CU_POINTER_ATTRIBUTE_CONTEXT, second));
	ck_assert(attribute<size_t>(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, second + 1) == second);
	ck_assert(attribute<size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, hole) == 4 * chunk);
	ck_assert(!attribute<unsigned>(CU_POINTER_ATTRIBUTE_MAPPED, hole));
	OK(cuMemsetD8(second - 4, 7, 8));
	FAILS(cuMemsetD8(hole - 4, 7, 8), INVALID_VALUE);
	FAILS(cuMemAddressFree(base, 4 * chunk), INVALID_VALUE);
	OK(cuCtxSynchronize());
	OK(cuMemUnmap(second, chunk));
	OK(cuMemMap(hole, chunk, 0, handles[1], 0));
	ck_assert_uint_eq(word_at(hole), 0x07070707);
	FAILS(cuMemsetD8(base, 0, 3 * chunk), INVALID_VALUE);
}
END_TEST

/* What another thread's call returns during a global capture, which it spoils if it fails. */
template <class Call>
static CUresult beside_a_capture(unsigned flags, CUstreamCaptureMode mode, Call call)
{
	CUcontext context = start();
	CUresult result;
	CUstream stream;
	CUgraph graph;

	OK(cuStreamCreate(&stream, flags));
	OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	std::thread([&] {
		OK(cuCtxSetCurrent(context));
		OK(cuThreadExchangeStreamCaptureMode(&mode));
		result = call();
	}).join();
	if (result) {
		FAILS(cuStreamEndCapture(stream, &graph), STREAM_CAPTURE_INVALIDATED);
	} else {
		OK(cuStreamEndCapture(stream, &graph));
		OK(cuGraphDestroy(graph));
	}
	return result;
}

START_TEST(unsafe_calls_spoil_a_capture_unless_their_thread_is_exempt)
{
	const auto global = CU_STREAM_CAPTURE_MODE_GLOBAL, relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
	auto wait = [] { return cuStreamSynchronize(CU_STREAM_LEGACY); };
	auto ask = [] {
		CUstreamCaptureStatus status;

		FAILS(cuStreamIsCapturing(CU_STREAM_LEGACY, &status), STREAM_CAPTURE_IMPLICIT);
		return CUDA_SUCCESS;
	};

	FAILS(beside_a_capture(CU_STREAM_NON_BLOCKING, global, wait), STREAM_CAPTURE_UNSUPPORTED);
	OK(beside_a_capture(CU_STREAM_NON_BLOCKING, relaxed, wait));
	FAILS(beside_a_capture(CU_STREAM_DEFAULT, relaxed, wait), STREAM_CAPTURE_IMPLICIT);
	OK(beside_a_capture(CU_STREAM_DEFAULT, global, ask));
	FAILS(beside_a_capture(CU_STREAM_NON_BLOCKING, relaxed, cuCtxSynchronize),
	      STREAM_CAPTURE_UNSUPPORTED);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, calls_need_a_live_context);
	tcase_add_test(tests, a_trap_fails_the_context_until_it_is_released);
	tcase_add_test(tests, the_environment_shapes_the_machine);
	tcase_add_test(tests, a_freed_address_returns_with_a_new_id);
	tcase_add_loop_test(tests, registered_memory_has_a_device_address, 0, 2);
	tcase_add_test(tests, an_export_moves_memory_onto_the_bar);
	tcase_add_test(tests, only_pinned_memory_is_read_late);
	tcase_add_test(tests, streams_wait_for_what_they_should);
	tcase_add_test(tests, kernels_come_from_a_named_shared_object);
	tcase_add_test(tests, the_cpu_cannot_reach_device_memory);
	tcase_add_test(tests, forbidden_uses_abort);
	tcase_add_test(tests, a_reservation_is_one_range_of_many_mappings);
	tcase_add_test(tests, unsafe_calls_spoil_a_capture_unless_their_thread_is_exempt);
}
