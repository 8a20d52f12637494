/* The library beside the rest of a CUDA program: its default stream, its graph captures, its
 * reserved addresses and its other GPUs. */
#include <cuda.h>
#include <dlfcn.h>
#include <numeric>
#include <sys/mman.h>
#include <thread>

#include "tests/lib/common.cuh"

/* A driver call, looked up so that the program links without libcuda. */
#define TEXT(name) #name
#define DRIVER(name) ((decltype(&(name)))dlsym(dlopen("libcuda.so.1", RTLD_NOW), TEXT(name)))
#define DRIVER_OK(name, ...) ck_assert_int_eq(DRIVER(name)(__VA_ARGS__), CUDA_SUCCESS)

/* Each way that the host's threads move bytes. */
enum Way {
	READ,
	WRITE,
	NARROW_GATHER,
	WIDE_GATHER,
	BATCH_READ,
	BATCH_WRITE,
	NWAYS
};

static gnv_rows first_rows(void *dst, size_t row_bytes, const int32_t *indices, size_t nindices)
{
	gnv_rows rows = {};

	rows.size = sizeof(rows);
	rows.dst = dst;
	rows.row_bytes = row_bytes;
	rows.indices = indices;
	rows.index_bytes = sizeof(*indices);
	rows.nindices = nindices;
	return rows;
}

static int gather_all(gnv_file *file, uint8_t *buf, size_t n, size_t row_bytes)
{
	std::vector<int32_t> indices(n / row_bytes);
	gnv_rows rows = first_rows(buf, row_bytes, indices.data(), indices.size());

	std::iota(indices.begin(), indices.end(), 0);
	return gnv_gather(file, &rows);
}

static int batch_all(gnv_file *file, uint8_t *buf, size_t n, uint32_t direction)
{
	const size_t each = 64 * KIB;
	std::vector<gnv_io> ios(n / each);
	gnv_batch *batch;

	for (size_t i = 0; i < ios.size(); i++)
		ios[i] = { file, buf + i * each, each, (off_t)(i * each), NULL, direction, 0 };
	GNV_OK(gnv_batch_create(&batch));
	GNV_OK(gnv_batch_submit(batch, ios.data(), ios.size()));
	return gnv_batch_finish(batch);
}

/* Moves the first `n` bytes, a multiple of 64 KiB. Returns 0 or -errno. */
static int move(int way, gnv_file *file, uint8_t *buf, size_t n)
{
	if (way == NARROW_GATHER || way == WIDE_GATHER)
		return gather_all(file, buf, n, way == WIDE_GATHER ? 64 * KIB : BLOCK);
	if (way == BATCH_READ || way == BATCH_WRITE)
		return batch_all(file, buf, n, way == BATCH_READ ? GNV_READ : GNV_WRITE);
	ssize_t result = way == READ ? gnv_pread(file, buf, n, 0) : gnv_pwrite(file, buf, n, 0);

	ck_assert(result < 0 || (size_t)result == n);
	return (int)std::min<ssize_t>(result, 0);
}

static bool writes(int way)
{
	return way == WRITE || way == BATCH_WRITE;
}

/* Gives the file and the buffer different bytes, and returns those of the way's source. */
static Bytes prime(int way, gnv_file *file, uint8_t *buf, size_t n)
{
	Bytes in_file = pattern(n, 100 + way), in_buf = pattern(n, 200 + way);

	ck_assert_int_eq(gnv_pwrite(file, in_file.data(), n, 0), n);
	CUDA_OK(cudaMemcpy(buf, in_buf.data(), n, cudaMemcpyDefault));
	CUDA_OK(cudaDeviceSynchronize());
	return writes(way) ? in_buf : in_file;
}

static void expect_in_both(gnv_file *file, const uint8_t *buf, const Bytes &want)
{
	expect_bytes(fetch(buf, want.size()), want);
	expect_bytes(read_bytes(file, want.size(), 0), want);
}

static gnv_file *make_file(unsigned flags = 0)
{
	return open_file(unit_path("file"), O_RDWR | O_CREAT, flags);
}

/* The default stream */

/* A gather of narrow rows first uses the GPU after its first window, and so needs two. */
START_TEST(later_work_on_the_default_stream_does_not_hold_a_call_up)
{
	const size_t window = 32 * MIB, n = _i == NARROW_GATHER ? window + 8 * MIB : 16 * MIB;
	gnv_file *file = make_file();
	uint8_t *buf = allocate(file, DEVICE_BUFFER, n);

	GNV_OK(move(WRITE, file, buf, MIB)); /* the first of all sets the GPU up, and may wait */
	const Bytes want = prime(_i, file, buf, n);
	auto moved = [&] { return stats_of(file).bytes_staged + stats_of(file).bytes_in_place; };
	const uint64_t before = moved() + (_i == NARROW_GATHER ? window : 0);
	std::atomic<int> result{ 1 };
	std::thread caller([&] { result = move(_i, file, buf, n); });

	while (result == 1 && moved() <= before)
		std::this_thread::yield();
	Gate gate(0);

	eventually("the call ends", [&] { return result != 1; });
	gate.open = true;
	caller.join();
	ck_assert_int_eq(result, 0);
	expect_in_both(file, buf, want);
	gnv_close(file);
}
END_TEST

START_TEST(every_call_follows_earlier_work_on_the_default_stream)
{
	const size_t n = 128 * KIB;
	gnv_file *file = make_file();
	uint8_t *buf = allocate(file, DEVICE, n);

	for (int way = 0; way < NWAYS; way++) {
		const Bytes want = prime(way, file, buf, n);

		fill_slowly<<<1, 1>>>(buf, n);
		GNV_OK(move(way, file, buf, n));
		expect_in_both(file, buf, writes(way) ? Bytes(n, GUARD) : want);
	}
	gnv_close(file);
}
END_TEST

START_TEST(an_unordered_file_does_not_wait_for_the_default_stream)
{
	const size_t n = 128 * KIB;
	gnv_file *file = make_file(GNV_UNORDERED);
	uint8_t *buf = allocate(file, DEVICE_BUFFER, n);

	GNV_OK(move(WRITE, file, buf, n));
	for (int way = 0; way < NWAYS; way++) {
		const Bytes want = prime(way, file, buf, n);
		Gate gate(0);

		GNV_OK(move(way, file, buf, n));
		gate.open = true;
		expect_in_both(file, buf, want);
	}
	gnv_close(file);
}
END_TEST

START_TEST(host_calls_get_new_streams_after_a_reset)
{
	gnv_file *file = make_file();

	for (int way : { READ, WRITE, READ }) {
		uint8_t *buf = allocate(file, DEVICE, MIB);
		const Bytes want = prime(way, file, buf, MIB);

		GNV_OK(move(way, file, buf, MIB));
		expect_in_both(file, buf, want);
		CUDA_OK(cudaDeviceReset());
	}
	gnv_close(file);
}
END_TEST

/* Reserved addresses */

/* Places for chunks, all mapped but the last but one. */
struct Reservation {
	CUmemAllocationProp prop = {};
	size_t chunk;
	uint8_t *base;

	explicit Reservation(size_t nplaces = 5)
	{
		CUDA_OK(cudaFree(NULL));
		prop.type = CU_MEM_ALLOCATION_TYPE_PINNED;
		prop.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
		DRIVER_OK(cuMemGetAllocationGranularity, &chunk, &prop,
			  CU_MEM_ALLOC_GRANULARITY_MINIMUM);
		CUdeviceptr address;

		DRIVER_OK(cuMemAddressReserve, &address, nplaces * chunk, 0, 0, 0);
		base = (uint8_t *)address;
		for (size_t i = 0; i < nplaces; i++)
			if (i != nplaces - 2)
				map(i);
	}

	uint8_t *at(size_t index) const
	{
		return base + index * chunk;
	}

	void map(size_t index)
	{
		const CUmemAccessDesc access = { prop.location,
						 CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
		CUmemGenericAllocationHandle handle;

		DRIVER_OK(cuMemCreate, &handle, chunk, &prop, 0);
		DRIVER_OK(cuMemMap, (CUdeviceptr)at(index), chunk, 0, handle, 0);
		DRIVER_OK(cuMemSetAccess, (CUdeviceptr)at(index), chunk, &access, 1);
		DRIVER_OK(cuMemRelease, handle);
	}
};

START_TEST(host_calls_span_chunks_and_stop_where_they_end)
{
	Reservation memory;
	const size_t n = memory.chunk + 128 * KIB;
	gnv_file *file = make_file();
	uint8_t *buf = memory.at(1) - 64 * KIB;

	if (_i)
		GNV_OK(gnv_mem_register(file, buf, n));
	for (int way = 0; way < NWAYS; way++) {
		const Bytes want = prime(way, file, buf, n);

		GNV_OK(move(way, file, buf, n));
		/* The second range ends in a chunk, beyond the gap. */
		expect_refusal(move(way, file, memory.at(3) - 1, 64 * KIB), -EFAULT,
			       "past the end");
		if (way == READ || way == WRITE)
			expect_refusal(move(way, file, memory.at(3) - 1, n), -EFAULT,
				       "past the end");
		expect_refusal(move(way, file, memory.at(3), 64 * KIB), -EFAULT, "past the end");
		expect_in_both(file, buf, want);
	}
	if (_i && has_peer_dma())
		ck_assert_uint_ge(stats_of(file).bytes_in_place, 3 * n);
	expect_refusal(gnv_mem_register(file, memory.at(3) - 1, n), -EFAULT, "mapped");
	expect_refusal(gnv_mem_register(file, memory.at(3), 1), -EFAULT, "mapped");
	gnv_close(file);
}
END_TEST

/* The SSD would still reach the old pages. */
START_TEST(a_chunk_that_is_mapped_anew_is_not_filled_in_place)
{
	Reservation memory;
	const size_t n = 3 * memory.chunk, tail = memory.chunk;
	gnv_file *file = open_file(unit_pattern_file("file", n, 1));
	ssize_t result;

	GNV_OK(gnv_mem_register(file, memory.base, n));
	DRIVER_OK(cuMemUnmap, (CUdeviceptr)memory.at(1), memory.chunk);
	memory.map(1);
	ck_assert_int_eq(gnv_pread(file, memory.base, n, 0), n);
	expect_bytes(fetch(memory.base, n), pattern(n, 1));
	GNV_OK(gnv_stream_read(file, memory.at(1) - BLOCK, 2 * BLOCK, 0, &result, NULL));
	expect_bytes(fetch(memory.at(1) - BLOCK, 2 * BLOCK), pattern(2 * BLOCK, 1));
	ck_assert_uint_eq(stats_of(file).bytes_in_place, 0);

	ck_assert_int_eq(gnv_pread(file, memory.at(2), tail, 0), tail);
	expect_bytes(fetch(memory.at(2), tail), pattern(tail, 1));
	ck_assert_uint_eq(stats_of(file).bytes_in_place, has_peer_dma() ? tail : 0);
	GNV_OK(gnv_mem_register(file, memory.base, n));
	gnv_close(file);
}
END_TEST

START_TEST(kernels_span_chunks_and_stop_where_they_end)
{
	Reservation memory;
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 2), O_RDWR);
	size_t n = 20000;
	off_t off = 0, back = -(off_t)(memory.chunk + 5000);
	ssize_t results[5];
	gnv_stream_io io = { sizeof(io), GNV_READ, file, memory.at(2), &n, &off, &back, results };

	GNV_OK(gnv_stream_enqueue(&io, NULL));
	GNV_OK(gnv_stream_write(file, memory.at(1) - 5000, n, MIB, &results[1], NULL));
	GNV_OK(gnv_stream_read(file, memory.at(3) - 1, n, 0, &results[2], NULL));
	io.buf = memory.at(4), io.result = &results[3];
	GNV_OK(gnv_stream_enqueue(&io, NULL));
	expect_refusal(gnv_stream_read(file, memory.at(3), n, 0, &results[4], NULL), -EINVAL,
		       "cannot reach");
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert(results[0] == 20000 && results[1] == 20000);
	ck_assert(results[2] == -EFAULT && results[3] == -EFAULT);
	expect_bytes(read_bytes(file, n, MIB), pattern(n, 2));

	int32_t *index = (int32_t *)allocate(file, MANAGED, sizeof(*index));
	gnv_rows rows = first_rows(memory.at(2) - 7, n, index, 1);
	gnv_view view;

	*index = 1;
	GNV_OK(gnv_view_get(file, NULL, &view));
	GNV_OK(gnv_view_gather(view, &rows, NULL));
	rows.dst = memory.at(3) - 7;
	expect_refusal(gnv_view_gather(view, &rows, NULL), -EFAULT, "past the end");
	GNV_OK(gnv_view_put(view, NULL));
	expect_bytes(fetch(memory.at(2) - 7, n), pattern(n, 2, n));
	gnv_close(file);
}
END_TEST

/* A reservation may have thousands of chunks, and a stream call should cost microseconds. */
START_TEST(a_late_offset_reaches_distant_chunks_without_a_query_for_each)
{
	Reservation memory(256);
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 2));
	size_t n = BLOCK;
	off_t off = 0, distance = (off_t)(200 * memory.chunk);
	ssize_t result;
	gnv_stream_io io = {
		sizeof(io), GNV_READ, file, memory.base, &n, &off, &distance, &result
	};

	for (int i = 0; i < 2; i++) {
#ifdef GNV_SIMULATED
		const uint64_t before = simt_get_counters().calls;
#endif
		GNV_OK(gnv_stream_enqueue(&io, NULL));
#ifdef GNV_SIMULATED
		ck_assert(!i || simt_get_counters().calls - before < 200);
#endif
		CUDA_OK(cudaDeviceSynchronize());
		ck_assert_int_eq(result, n);
		io.buf = (uint8_t *)io.buf + distance;
		expect_bytes(fetch(io.buf, n), pattern(n, 2));
		distance = -distance;
	}
	gnv_close(file);
}
END_TEST

/* Captures */

/* In global mode, as PyTorch's are. It must end unspoiled. */
struct Capture {
	cudaStream_t stream;

	explicit Capture(unsigned flags = cudaStreamNonBlocking) : stream(make_stream(flags))
	{
		DRIVER_OK(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	}

	~Capture()
	{
		CUgraph graph;

		DRIVER_OK(cuStreamEndCapture, stream, &graph);
		DRIVER_OK(cuGraphDestroy, graph);
	}
};

/* From setting the GPU up to tearing it down, with no CUDA call of the test's own. */
static void use_everything(uint8_t *buf, size_t n, cudaStream_t stream)
{
	gnv_file *file = open_file(unit_path("file"), O_RDWR);
	uint8_t *own = allocate(file, DEVICE_BUFFER, n), *shared = allocate(file, SHARED, n);
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
	ssize_t result = 0;
	gnv_view view;

	GNV_OK(gnv_mem_register(file, buf, n));
	for (int way = 0; way < NWAYS; way++)
		GNV_OK(move(way, file, own, n));
	GNV_OK(gnv_view_get(file, NULL, &view));
	GNV_OK(gnv_stream_read(file, shared, n, 0, &result, stream));
	GNV_OK(gnv_view_put(view, stream));
	ck_assert_int_eq(result, n);
	expect_bytes(shared, pattern(n, 3).data(), n);
	GNV_OK(move(READ, file, buf, n));
	for (void *ptr : { buf, own, shared })
		GNV_OK(gnv_mem_free(ptr));
	gnv_close(file);
	DRIVER_OK(cuThreadExchangeStreamCaptureMode, &mode);
	ck_assert_int_eq(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* With _i the calls come from the capturing thread itself. */
START_TEST(no_call_spoils_a_capture)
{
	const size_t n = 128 * KIB;
	uint8_t *buf = allocate(NULL, DEVICE, n);
	cudaStream_t stream = make_stream();

	unit_pattern_file("file", n, 3);
	{
		Capture capture;

		if (_i)
			use_everything(buf, n, stream);
		else
			std::thread(use_everything, buf, n, stream).join();
	}
	expect_bytes(fetch(buf, n), pattern(n, 3));
}
END_TEST

/* The library's thread asks each second whether a waiting transfer's context has failed. */
START_TEST(a_transfer_that_waits_through_a_capture_spares_it_and_is_not_lost)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 4));
	uint8_t *buf = allocate(file, DEVICE, BLOCK);
	cudaStream_t stream = make_stream();
	ssize_t result = 0;

	GNV_OK(gnv_stream_read(file, buf, 1, 0, &result, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	gnv_close(NULL); /* which frees the transfers that have ended */
	Gate gate(stream);

	GNV_OK(gnv_stream_read(file, buf, BLOCK, 0, &result, stream));
	{
		Capture capture;
#ifdef GNV_SIMULATED
		const uint64_t before = simt_get_counters().calls;

		if (_i) /* its query, after it has found its memory and entered the context */
			simt_fail_call(3, 900 + 8 * (_i - 1));
		eventually("it asks", [&] { return simt_get_counters().calls >= before + 4; });
#else
		sleep(2);
#endif
	}
	gate.open = true;
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert_int_eq(result, BLOCK);
	expect_bytes(fetch(buf, BLOCK), pattern(BLOCK, 4));
	gnv_close(file);
}
END_TEST

START_TEST(a_call_waits_out_the_capture_of_a_blocking_stream_or_says_why_not)
{
	gnv_file *patient = open_file(unit_pattern_file("file", MIB, 5));
	uint8_t *buf = allocate(patient, DEVICE, MIB);
	std::thread caller;

	GNV_OK(move(READ, patient, buf, 64 * KIB));
	setenv("GPUNVME_TIMEOUT_MS", "500", 1);
	gnv_file *hasty = open_file(unit_path("file"));
	{
		Capture capture(cudaStreamDefault);

		caller = std::thread([&] { GNV_OK(move(BATCH_READ, patient, buf, MIB)); });
		usleep(20000);
		expect_refusal(move(READ, hasty, buf, MIB), -EBUSY, "cudaStreamNonBlocking");
	}
	caller.join();
	expect_bytes(fetch(buf, MIB), pattern(MIB, 5));
	gnv_close(hasty);
	gnv_close(patient);
}
END_TEST

START_TEST(a_view_that_is_put_on_a_captured_stream_stays_held_and_usable)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 6));
	uint8_t *buf = allocate(file, DEVICE, BLOCK);
	int32_t *index = (int32_t *)allocate(file, MANAGED, sizeof(*index));
	const gnv_rows rows = first_rows(buf, BLOCK, index, 1);
	gnv_view view;

	*index = 0;
	GNV_OK(gnv_view_get(file, NULL, &view));
	{
		Capture capture;

		GNV_OK(gnv_view_gather(view, &rows, capture.stream));
		expect_refusal(gnv_view_put(view, capture.stream), -EBUSY, "still held");
	}
	GNV_OK(gnv_view_gather(view, &rows, NULL));
	GNV_OK(gnv_view_put(view, NULL));
	expect_bytes(fetch(buf, BLOCK), pattern(BLOCK, 6));
	gnv_close(file);
}
END_TEST

/* Contexts, and pageable memory */

/* The last GPU is the first too, on a machine with one. */
START_TEST(a_stream_call_uses_its_streams_context_and_leaves_the_threads_alone)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 7));
	ssize_t results[2];
	int ndevices;

	setenv("GNV_SIMT_DEVICES", "2", 1);
	CUDA_OK(cudaGetDeviceCount(&ndevices));
	CUDA_OK(cudaSetDevice(ndevices - 1));
	uint8_t *buf = allocate(file, DEVICE, 2 * BLOCK);
	cudaStream_t stream = make_stream();

	CUDA_OK(cudaSetDevice(0));
	GNV_OK(gnv_stream_read(file, buf, BLOCK, 0, &results[0], stream));
	std::thread([&] {
		CUcontext context;

		GNV_OK(gnv_stream_read(file, buf + BLOCK, BLOCK, 0, &results[1], stream));
		DRIVER_OK(cuCtxGetCurrent, &context);
		ck_assert_ptr_null(context);
	}).join();
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert(results[0] == BLOCK && results[1] == BLOCK);
	expect_bytes(fetch(buf, BLOCK), pattern(BLOCK, 7));
	expect_bytes(fetch(buf + BLOCK, BLOCK), pattern(BLOCK, 7));
	gnv_close(file);
}
END_TEST

/* That is what cudaDeviceReset() does on a GPU. The next call of the runtime's would revive it. */
START_TEST(the_library_may_be_the_first_to_use_a_context_after_its_reset)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 9));

	for (int i = 0; i < 2; i++) {
		uint8_t *buf = allocate(file, DEVICE_BUFFER, BLOCK);
		ssize_t result;

		GNV_OK(gnv_stream_read(file, buf, BLOCK, 0, &result, NULL));
		expect_bytes(fetch(buf, BLOCK), pattern(BLOCK, 9));
		GNV_OK(gnv_mem_free(buf));
		DRIVER_OK(cuDevicePrimaryCtxReset, 0);
	}
	gnv_close(file);
}
END_TEST

static bool is_pinned(void *ptr)
{
	CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
	unsigned type = 0;
	void *value = &type;

	DRIVER_OK(cuPointerGetAttributes, 1, &name, &value, (CUdeviceptr)ptr);
	return type == CU_MEMORYTYPE_HOST;
}

/* On the test double, _i says whether kernels can reach it. */
START_TEST(pageable_memory_is_used_by_kernels_just_where_they_can_reach_it)
{
	const size_t n = 64 * KIB;
	gnv_file *file = open_file(unit_pattern_file("file", 2 * n, 8), O_RDWR);
	uint8_t *buf = (uint8_t *)mmap(NULL, 2 * n, PROT_READ | PROT_WRITE,
				       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint8_t *shared = allocate(file, SHARED, n);
	ssize_t results[4];
	int reach;

	setenv("GNV_SIMT_ATTRIBUTE_88", _i ? "1" : "0", 1);
	CUDA_OK(cudaFree(NULL));
	DRIVER_OK(cuDeviceGetAttribute, &reach, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 0);
	ck_assert_int_eq(mprotect(buf + n, n, PROT_READ), 0);
	GNV_OK(gnv_stream_read(file, shared, n + 1, 0, &results[0], NULL));
	ck_assert(is_pinned(shared));
	if (reach) {
		GNV_OK(gnv_stream_read(file, buf, n, 0, &results[1], NULL));
		GNV_OK(gnv_stream_read(file, buf + 1, n, 0, &results[2], NULL));
		GNV_OK(gnv_stream_write(file, buf + 1, n, 2 * n, &results[3], NULL));
		CUDA_OK(cudaDeviceSynchronize());
		ck_assert(results[1] == n && results[2] == -EFAULT && results[3] == n);
		expect_bytes(buf, pattern(n, 8).data(), n);
		expect_bytes(read_bytes(file, n, 2 * n), Bytes(buf + 1, buf + 1 + n));
	} else {
		expect_refusal(gnv_stream_read(file, buf, n, 0, &results[1], NULL), -EINVAL,
			       "pinned");
	}
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert_int_eq(results[0], -EFAULT);

	void *address;

	GNV_OK(gnv_mem_register(file, buf, n));
	GNV_OK(gnv_mem_device_pointer(buf, &address));
	ck_assert(is_pinned(buf));
	CUDA_OK(cudaDeviceReset());
	GNV_OK(gnv_mem_device_pointer(shared, &address));
	ck_assert(is_pinned(shared));
	gnv_close(file);
}
END_TEST

/* The writer stages host memory, and then waits for the default stream with all that it has. */
START_TEST(a_call_that_is_held_up_with_every_buffer_holds_up_no_other)
{
	setenv("GPUNVME_BUFFERS", "1", 1);
	setenv("GPUNVME_TIMEOUT_MS", "2000", 1);
	gnv_file *file = open_file(unit_pattern_file("held", MIB, 0), O_RDWR);
	const Bytes source(64 * KIB, 'W');
	const iovec list[] = { { (void *)source.data(), source.size() - 1 },
			       { allocate(file, DEVICE, BLOCK), 1 },
			       { (void *)source.data(), BLOCK } };

	ck_assert_int_eq(gnv_pread(file, list[1].iov_base, 1, 0), 1);
	Gate gate(NULL);
	std::thread writer([&] { ck_assert_int_eq(gnv_pwritev(file, list, 3, MIB), 68 * KIB); });

	for (uint64_t until_ns = now_ns() + 50 * NS_PER_MS; now_ns() < until_ns;)
		expect_bytes(read_bytes(file, 100000, 1), pattern(100000, 0, 1));
	gate.open = true;
	writer.join();
	gnv_close(file);
}
END_TEST

const char unit_name[] = "cuda";

void unit_add_tests(TCase *tests)
{
#ifdef GNV_SIMULATED
	const int nfaults = 2, nmachines = 2;
#else
	const int nfaults = 0, nmachines = 1;
#endif

	tcase_add_loop_test(tests, later_work_on_the_default_stream_does_not_hold_a_call_up, 0,
			    NWAYS);
	tcase_add_test(tests, every_call_follows_earlier_work_on_the_default_stream);
	tcase_add_test(tests, an_unordered_file_does_not_wait_for_the_default_stream);
	tcase_add_test(tests, host_calls_get_new_streams_after_a_reset);
	tcase_add_loop_test(tests, host_calls_span_chunks_and_stop_where_they_end, 0, 2);
	tcase_add_test(tests, a_chunk_that_is_mapped_anew_is_not_filled_in_place);
	tcase_add_test(tests, kernels_span_chunks_and_stop_where_they_end);
	tcase_add_test(tests, a_late_offset_reaches_distant_chunks_without_a_query_for_each);
	tcase_add_loop_test(tests, no_call_spoils_a_capture, 0, 2);
	tcase_add_loop_test(tests,
			    a_transfer_that_waits_through_a_capture_spares_it_and_is_not_lost, 0,
			    1 + nfaults);
	tcase_add_test(tests, a_call_that_is_held_up_with_every_buffer_holds_up_no_other);
	tcase_add_test(tests, a_call_waits_out_the_capture_of_a_blocking_stream_or_says_why_not);
	tcase_add_test(tests, a_view_that_is_put_on_a_captured_stream_stays_held_and_usable);
	tcase_add_test(tests, the_library_may_be_the_first_to_use_a_context_after_its_reset);
	tcase_add_test(tests, a_stream_call_uses_its_streams_context_and_leaves_the_threads_alone);
	tcase_add_loop_test(tests, pageable_memory_is_used_by_kernels_just_where_they_can_reach_it,
			    0, nmachines);
}
