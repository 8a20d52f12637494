/* Host calls, on whichever path the environment leads to. */
#include <atomic>
#include <cuda.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <thread>

#include "tests/lib/common.cuh"

START_TEST(a_huge_ragged_read_is_exact)
{
	const size_t n = scaled(GIB) + 13;
	gnv_file *file = open_file(unit_pattern_file("huge", n + 50000, 1));
	const Bytes want = pattern(n + 50000, 1);
	auto *area = (uint8_t *)aligned_alloc(BLOCK, round_up(n, BLOCK) + 2 * BLOCK);

	for (off_t off : { 8, 42862 }) {
		for (uint8_t *buf : { area + BLOCK, area + BLOCK + 1 }) {
			memset(buf - 64, GUARD, n + 128);
			ck_assert_int_eq(gnv_pread(file, buf, n, off), n);
			expect_bytes(buf, &want[off], n);
			expect_bytes(Bytes(buf - 64, buf), Bytes(64, GUARD));
			expect_bytes(Bytes(buf + n, buf + n + 64), Bytes(64, GUARD));
		}
	}
	free(area);
	gnv_close(file);
}
END_TEST

START_TEST(a_read_is_short_only_at_the_end)
{
	gnv_file *file = open_file(unit_pattern_file("short", 10000, 2));
	alignas(BLOCK) uint8_t buf[BLOCK];

	memset(buf, GUARD, sizeof(buf));
	ck_assert_int_eq(gnv_pread(file, buf, BLOCK, 10000), 0);
	ck_assert_int_eq(gnv_pread(file, buf, BLOCK, 20000), 0);
	ck_assert_int_eq(gnv_pread(file, buf, BLOCK, INT64_MAX), 0);
	ck_assert_int_eq(gnv_pread(file, NULL, 0, 0), 0);
	ck_assert_int_eq(gnv_pread(file, buf, BLOCK, 8192), 1808);
	expect_bytes(Bytes(buf, buf + 1808), pattern(1808, 2, 8192));
	expect_bytes(Bytes(buf + 1808, buf + BLOCK), Bytes(BLOCK - 1808, GUARD));
	ck_assert_int_eq(gnv_size(file), 10000);
	gnv_close(file);

	file = open_file(unit_pattern_file("empty", 0, 0));
	ck_assert_int_eq(gnv_pread(file, buf, BLOCK, 0), 0);
	gnv_close(file);
}
END_TEST

START_TEST(ragged_reads_of_a_sparse_file_reach_every_kind_of_memory)
{
	const size_t size = 3 * MIB + 77, room = 2 * MIB;
	const Bytes contents = make_ragged_file(unit_path("ragged"), size, 3);
	gnv_file *file = open_file(unit_path("ragged"));
	uint8_t *buf = allocate(file, _i, room);
	Bytes want(room, GUARD);
	uint64_t seed = _i;

	CUDA_OK(cudaMemcpy(buf, want.data(), room, cudaMemcpyDefault));
	for (size_t i = 0; i < 10 + scaled(100); i++) {
		size_t align = i % 3 == 0 ? 1 : i % 3 == 1 ? 4 : BLOCK;
		size_t off = round_down(unit_random(&seed) % size, align);
		size_t at = round_down(unit_random(&seed) % MIB, align);
		size_t n = unit_random(&seed) % (i % 2 ? 3 * BLOCK : MIB),
		       got = std::min(n, size - off);

		ck_assert_int_eq(gnv_pread(file, buf + at, n, (off_t)off), got);
		std::copy_n(&contents[off], got, &want[at]);
		expect_bytes(fetch(buf, room), want);
	}
	gnv_close(file);
}
END_TEST

START_TEST(whole_blocks_land_in_place_where_the_path_can_reach)
{
	const size_t n = MIB + 100, off = BLOCK - 512;
	gnv_file *file = open_file(unit_pattern_file("file", 2 * MIB, 4));
	uint8_t *area = allocate(file, _i, 2 * MIB);
	uint8_t *buf = (uint8_t *)round_up((uintptr_t)area, 64 * KIB) + off;
	bool on_host = _i == PLAIN || _i == SHARED || _i == PINNED;
	bool reaches = on_host ? _i == SHARED || !on_volume()
			       : (_i == DEVICE_BUFFER || _i == REGISTERED) && has_peer_dma();

	ck_assert_int_eq(gnv_pread(file, buf, n, off), n);
	expect_bytes(fetch(buf, n), pattern(n, 4, off));
	ck_assert_uint_eq(stats_of(file).bytes_in_place, reaches ? MIB - BLOCK : 0);
	ck_assert_uint_eq(stats_of(file).bytes_in_place + stats_of(file).bytes_staged, n);
	gnv_close(file);
}
END_TEST

START_TEST(transfers_about_a_prp_page_long_are_exact_at_every_dword)
{
	gnv_file *file = open_file(unit_pattern_file("file", 515 * BLOCK, 5));
	const Bytes want = pattern(515 * BLOCK, 5);
	uint8_t *buf = allocate(file, SHARED, 516 * BLOCK);

	for (size_t at = 4; at <= BLOCK; at += 4 * (1024 / scaled(1024) | 1)) {
		size_t n = (512 + at / 4 % 3) * BLOCK;

		memset(buf, GUARD, 516 * BLOCK);
		ck_assert_int_eq(gnv_pread(file, buf + at, n, 0), n);
		expect_bytes(buf + at, want.data(), n);
		ck_assert(buf[at - 1] == GUARD && buf[at + n] == GUARD);
	}
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

START_TEST(freed_and_reused_device_memory_is_not_filled_by_its_old_pages)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 6));
	uint8_t *old = allocate(file, REGISTERED, MIB), *again;

	CUDA_OK(cudaFree(old));
	again = allocate(file, DEVICE, MIB);
#ifdef GNV_SIMULATED
	ck_assert_ptr_eq(again, old);
#endif
	ck_assert_int_eq(gnv_pread(file, again, MIB, 0), MIB);
	expect_bytes(fetch(again, MIB), pattern(MIB, 6));
	ck_assert_uint_eq(stats_of(file).bytes_in_place, 0);

	GNV_OK(gnv_mem_register(file, again, MIB));
	ck_assert_int_eq(gnv_mem_register(file, again + BLOCK, BLOCK), -EEXIST);
	ck_assert_int_eq(gnv_pread(file, again, MIB - BLOCK, BLOCK), MIB - BLOCK);
	expect_bytes(fetch(again, MIB - BLOCK), pattern(MIB - BLOCK, 6, BLOCK));
	GNV_OK(gnv_mem_free(again));
	gnv_close(file);
}
END_TEST

/* With _i the fill is on a stream of its own, for which cudaMemcpy() would wait too. */
START_TEST(a_read_into_device_memory_follows_an_earlier_fill)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 7));
	uint8_t *buf = allocate(file, DEVICE_BUFFER, MIB);
	cudaStream_t stream = 0;

	if (_i)
		CUDA_OK(cudaStreamCreate(&stream));
	for (int i = 0; i < 3; i++) {
		fill_slowly<<<1, 1, 0, stream>>>(buf, 2 * BLOCK);
		CUDA_OK(cudaMemsetAsync(buf, GUARD, MIB, stream));
		ck_assert_int_eq(gnv_pread(file, buf, MIB, 0), MIB);
		expect_bytes(fetch(buf, MIB), pattern(MIB, 7));
	}
	gnv_close(file);
}
END_TEST

START_TEST(memory_that_the_program_pinned_stays_its_own)
{
	gnv_file *file = open_file(unit_pattern_file("file", 1, 7));
	void *bufs[] = { allocate(file, PINNED, MIB), allocate(file, PLAIN, MIB) }, *address;

	CUDA_OK(cudaHostRegister(bufs[1], MIB, 0));
	for (void *buf : bufs) {
		GNV_OK(gnv_mem_register(file, buf, MIB));
		GNV_OK(gnv_mem_device_pointer(buf, &address));
		GNV_OK(gnv_mem_free(buf));
	}
	CUDA_OK(cudaHostUnregister(bufs[1]));
	gnv_close(file);
}
END_TEST

#ifdef GNV_SIMULATED
START_TEST(a_failure_in_cuda_is_an_error_for_device_memory_only)
{
	gnv_file *file = open_file(unit_pattern_file("file", 100, 7));
	uint8_t *buf = allocate(file, DEVICE, BLOCK);

	simt_fail_call(1, 700);
	if (library_encrypts()) { /* the GPU then gets no key, and the CPU decrypts */
		ck_assert_int_eq(gnv_pread(file, buf, 100, 0), 100);
		expect_bytes(fetch(buf, 100), pattern(100, 7));
	} else {
		ck_assert_int_eq(gnv_pread(file, buf, 100, 0), -EIO);
	}
	simt_fail_call(1, 700);
	expect_bytes(read_bytes(file, 100, 0), pattern(100, 7));
	gnv_close(file);
}
END_TEST

START_TEST(reads_into_pool_memory_retain_the_primary_context_once)
{
	gnv_file *file = open_file(unit_pattern_file("file", 100, 7));
	CUdeviceptr buf;

	CUDA_OK(cudaFree(NULL));
	ck_assert_int_eq(cuMemAllocAsync(&buf, 100, NULL), CUDA_SUCCESS);
	const uint64_t retains = simt_get_counters().retains;

	for (int i = 0; i < 3; i++)
		ck_assert_int_eq(gnv_pread(file, (void *)buf, 100, 0), 100);
	expect_bytes(fetch((void *)buf, 100), pattern(100, 7));
	ck_assert_uint_eq(simt_get_counters().retains, retains + 1);
	gnv_close(file);
}
END_TEST
#endif

START_TEST(a_batch_completes_each_range_once_with_few_buffers)
{
	const size_t each = scaled(MIB), count = 128;
	std::vector<gnv_range> ranges;
	Bytes got(count * each + 1);
	gnv_file *file;

	setenv("GPUNVME_BUFFERS", "4", 1);
	file = open_file(unit_pattern_file("file", count * each, 8));
	for (size_t i = 0; i < count; i++)
		ranges.push_back({ &got[1 + i * each], each, (off_t)(i * each), 0 });
	ranges[3].off = -1;
	ck_assert_int_eq(gnv_pread_ranges(file, ranges.data(), count), -EINVAL);
	for (size_t i = 0; i < count; i++)
		ck_assert_int_eq(ranges[i].result, i == 3 ? -EINVAL : (ssize_t)each);
	ranges[3].off = 3 * (off_t)each;
	GNV_OK(gnv_pread_ranges(file, &ranges[3], 1));
	expect_bytes(&got[1], pattern(count * each, 8).data(), count * each);
	ck_assert_uint_eq(stats_of(file).bytes_staged, count * each);
	gnv_close(file);
}
END_TEST

START_TEST(host_calls_see_the_latest_writes)
{
	gnv_file *file = open_file(unit_path("file"), O_RDWR | O_CREAT);
	int fd = open(unit_path("file"), O_RDWR);
	uint64_t seed = 9;
	Bytes model;

	for (size_t i = 0; i < 20 + scaled(300); i++) {
		size_t off = unit_random(&seed) % 100000;
		Bytes bytes = pattern(1 + unit_random(&seed) % 20000, i);

		if (i % 5 == 4) {
			ck_assert_int_eq(ftruncate(fd, (off_t)off), 0);
			model.resize(off);
		} else {
			write_at(fd, bytes, off);
			model.resize(std::max(model.size(), off + bytes.size()));
			std::copy(bytes.begin(), bytes.end(), &model[off]);
		}
		expect_bytes(read_bytes(file, 200000, 0), model);
	}
	gnv_close(file);
}
END_TEST

/* With _i, the process holds a lock, which the library must not drop. */
START_TEST(host_calls_see_stores_through_a_mapping)
{
	const char *path = unit_pattern_file("file", 3 * BLOCK, 10);
	gnv_file *file = open_file(path);
	int fd = open(path, O_RDWR);
	auto *map = (uint8_t *)mmap(NULL, 3 * BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct flock lock = {};

	lock.l_type = F_WRLCK;
	if (_i)
		ck_assert_int_eq(fcntl(fd, F_SETLK, &lock), 0);
	else
		close(fd);
	for (int i = 0; i < 5; i++) {
		memset(map + 4000, i, 200);
		expect_bytes(read_bytes(file, 200, 4000), Bytes(200, i));
	}
	ck_assert(!_i || (fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_WRLCK));
	gnv_close(file);
}
END_TEST

START_TEST(many_threads_share_a_file_while_it_is_rewritten)
{
	const size_t size = 4 * MIB;
	const char *path = unit_pattern_file("file", size, 11);
	const Bytes contents = pattern(size, 11);
	gnv_file *file = open_file(path);
	std::vector<std::thread> threads;
	std::atomic<int> nwrong{ 0 };
	int fd = open(path, O_RDWR);

	for (uint64_t t = 0; t < 4 + scaled(300); t++)
		threads.emplace_back([&, seed = t]() mutable {
			for (int i = 0; i < 10; i++) {
				size_t off = unit_random(&seed) % (size / 2);
				Bytes got(1 + unit_random(&seed) % (i ? 9000 : MIB));

				nwrong += gnv_pread(file, got.data(), got.size(), (off_t)off) !=
						  (ssize_t)got.size() ||
					  memcmp(got.data(), &contents[off], got.size()) != 0;
			}
		});
	for (size_t off = 0; off < size; off += 64 * KIB)
		write_at(fd, pattern(BLOCK, 11, off), off);
	for (auto &thread : threads)
		thread.join();
	ck_assert_int_eq(nwrong, 0);
	gnv_close(file);
}
END_TEST

static uint64_t free_bytes(const char *path)
{
	struct statvfs usage;

	ck_assert_int_eq(statvfs(path, &usage), 0);
	return usage.f_bfree * usage.f_frsize;
}

START_TEST(an_idle_lease_is_recalled_when_its_file_is_cut)
{
	const char *path = unit_pattern_file("file", 8 * MIB, 12);
	gnv_file *file = open_file(path);
	int fd = open(path, O_RDWR);

	read_bytes(file, 1, 0);
	ck_assert_int_eq(fsync(fd), 0);
	const uint64_t before = free_bytes(path), nleases = volume_stats(file).leases;

	ck_assert_int_eq(ftruncate(fd, 0), 0);
	eventually("the recall", [&] { return volume_stats(file).leases < nleases; });
	eventually("free space", [&] { return !fsync(fd) && free_bytes(path) > before + 7 * MIB; });
	ck_assert(read_bytes(file, 1, 0).empty());
	gnv_close(file);
}
END_TEST

START_TEST(a_forked_child_reads_the_files_it_inherited)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 13));
	pid_t child;

	expect_bytes(read_bytes(file, 5000, 0), pattern(5000, 13));
	child = fork();
	if (!child)
		_exit(read_bytes(file, MIB, 7) != pattern(MIB - 7, 13, 7) || gnv_close(file));
	expect_bytes(read_bytes(file, MIB, 0), pattern(MIB, 13));
	expect_child_passed(child);
	expect_bytes(read_bytes(file, MIB, 0), pattern(MIB, 13));
	gnv_close(file);
}
END_TEST

START_TEST(two_processes_read_much_more_than_they_may_lock)
{
	const size_t size = scaled(256 * MIB);
	const char *path = unit_pattern_file("file", size, 14);
	const struct rlimit limit = { 64 * KIB, 64 * KIB };
	pid_t child;

	ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
	child = fork();
	gnv_file *file = open_file(path);
	bool right = read_bytes(file, size, 1) == pattern(size - 1, 14, 1) &&
		     stats_of(file).bytes_staged == size - 1;

	if (!child)
		_exit(!right);
	ck_assert(right);
	expect_child_passed(child);
}
END_TEST

static void open_read_close(const char *path, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		gnv_file *file;
		uint8_t byte;

		if (gnv_open(path, O_RDONLY, 0, &file) ||
		    (i % 10 == 0 && gnv_pread(file, &byte, 1, 0) != 1))
			ck_abort_msg("cycle %zu: %s", i, gnv_last_error());
		gnv_close(file);
	}
}

START_TEST(many_open_files_and_many_cycles_leak_nothing)
{
	const char *path = unit_pattern_file("file", 100, 15);
	std::vector<gnv_file *> files(scaled(10000));
	gnv_file *first = open_file(unit_pattern_file("other", 1, 1)); /* it would share leases */
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
	open_read_close(path, 10);
	const size_t ndescriptors = count_descriptors();

	for (auto &file : files) {
		file = open_file(path);
		expect_bytes(read_bytes(file, 100, 0), pattern(100, 15));
	}
	for (auto *file : files)
		gnv_close(file);
	const size_t heap_bytes = mallinfo2().uordblks;

	open_read_close(path, scaled(100000));
	ck_assert_uint_le(mallinfo2().uordblks, heap_bytes + 16 * KIB);
	ck_assert_uint_eq(count_descriptors(), ndescriptors);
	if (on_volume())
		eventually("no lease", [&] { return volume_stats(first).leases == 0; });
	gnv_close(first);
}
END_TEST

START_TEST(a_descriptor_stays_the_callers)
{
	const char *path = unit_pattern_file("file", 10000, 16);
	int fd = open(path, O_RDONLY), oflags = fcntl(fd, F_GETFL);
	gnv_file *file;

	lseek(fd, 123, SEEK_SET);
	ck_assert_int_eq(unlink(path), 0);
	GNV_OK(gnv_fdopen(fd, 0, &file));
	ck_assert(gnv_path_name(file) == expected_path());
	expect_bytes(read_bytes(file, 20000, 0), pattern(10000, 16));
	ck_assert_int_eq(fcntl(fd, F_GETFL), oflags);
	ck_assert_int_eq(lseek(fd, 0, SEEK_CUR), 123);
	ck_assert_int_eq(close(fd), 0);
	expect_bytes(read_bytes(file, 100, 9000), pattern(100, 16, 9000));
	gnv_close(file);
}
END_TEST

START_TEST(requiring_direct_gives_it_or_the_reason)
{
	const char *path = unit_pattern_file("file", 1, 17);
	gnv_file *file = open_file(path), *strict;
	int err = gnv_open(path, O_RDONLY, GNV_REQUIRE_DIRECT, &strict);

	ck_assert_int_eq(err, expected_path() == "direct" ? 0 : -ENOTSUP);
	ck_assert_uint_gt(strlen(gnv_path_reason(file)), 10);
	ck_assert(!err || (!strict && strstr(gnv_last_error(), gnv_path_reason(file))));
	gnv_close(strict);
	gnv_close(file);
}
END_TEST

START_TEST(bad_arguments_are_refused_with_their_cause)
{
	const char *path = unit_pattern_file("file", MIB, 18);
	gnv_stats stats = {};
	gnv_file *file;
	void *buf;
	char byte;

	ck_assert_int_eq(mkfifo(unit_path("fifo"), 0600), 0);
	expect_refusal(gnv_open(unit_path("no\nne"), O_RDONLY, 0, &file), -ENOENT, "no\\x0ane");
	expect_refusal(gnv_open(unit_path(""), O_RDONLY, 0, &file), -EISDIR, "directory");
	expect_refusal(gnv_open(unit_path("fifo"), O_RDONLY, 0, &file), -EINVAL, "regular");
	expect_refusal(gnv_open(path, O_RDWR | O_TRUNC, 1U << 20, &file), -EINVAL, "flags");
	expect_refusal(gnv_open(path, O_PATH, 0, &file), -EBADF, "not an open file");
	expect_refusal(gnv_fdopen(-1, 0, &file), -EBADF, "descriptor -1");
	expect_refusal(gnv_pread(NULL, &byte, 1, 0), -EBADF, "NULL");

	file = open_file(path, O_WRONLY);
	expect_refusal(gnv_pread(file, &byte, 1, 0), -EBADF, "not open for reading");
	gnv_close(file);

	file = open_file(path);
	ck_assert_int_eq(gnv_size(file), MIB);
	expect_refusal(gnv_pread(file, &byte, 1, -1), -EINVAL, "negative");
	expect_refusal(gnv_pread(file, &byte, SIZE_MAX, 0), -EINVAL, "SSIZE_MAX");
	expect_refusal(gnv_pread(file, NULL, 1, 0), -EFAULT, "NULL");
	expect_refusal(gnv_get_stats(file, &stats), -EINVAL, "size");
	expect_refusal(gnv_mem_alloc(file, 0, GNV_MEMORY_HOST, &buf), -EINVAL, "empty");
	expect_refusal(gnv_mem_alloc(file, 1024 * TIB, GNV_MEMORY_HOST, &buf), -ENOMEM, "1 PiB");
	expect_refusal(gnv_mem_free(&byte), -EINVAL, "buffer");
	expect_refusal(gnv_pread(file, allocate(file, DEVICE, BLOCK), MIB, 0), -EFAULT,
		       "past the end");
	expect_bytes(read_bytes(file, MIB, 0), pattern(MIB, 18));
	gnv_close(file);

	setenv("GPUNVME_TIMEOUT_MS", "5s", 1);
	expect_refusal(gnv_open(path, O_RDONLY, 0, &file), -EINVAL, "GPUNVME_TIMEOUT_MS: '5s'");
}
END_TEST

const char unit_name[] = "host calls";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_huge_ragged_read_is_exact);
	tcase_add_test(tests, a_read_is_short_only_at_the_end);
	tcase_add_loop_test(tests, ragged_reads_of_a_sparse_file_reach_every_kind_of_memory, 0,
			    NKINDS);
	tcase_add_loop_test(tests, whole_blocks_land_in_place_where_the_path_can_reach, 0, NKINDS);
	tcase_add_test(tests, transfers_about_a_prp_page_long_are_exact_at_every_dword);
	tcase_add_test(tests, freed_and_reused_device_memory_is_not_filled_by_its_old_pages);
	tcase_add_loop_test(tests, a_read_into_device_memory_follows_an_earlier_fill, 0, 2);
	tcase_add_test(tests, memory_that_the_program_pinned_stays_its_own);
#ifdef GNV_SIMULATED
	tcase_add_test(tests, a_failure_in_cuda_is_an_error_for_device_memory_only);
	tcase_add_test(tests, reads_into_pool_memory_retain_the_primary_context_once);
#endif
	tcase_add_test(tests, a_batch_completes_each_range_once_with_few_buffers);
	tcase_add_test(tests, host_calls_see_the_latest_writes);
	tcase_add_loop_test(tests, host_calls_see_stores_through_a_mapping, 0, 2);
	tcase_add_test(tests, many_threads_share_a_file_while_it_is_rewritten);
	tcase_add_test(tests, a_forked_child_reads_the_files_it_inherited);
	tcase_add_test(tests, two_processes_read_much_more_than_they_may_lock);
	tcase_add_test(tests, many_open_files_and_many_cycles_leak_nothing);
	tcase_add_test(tests, a_descriptor_stays_the_callers);
	tcase_add_test(tests, requiring_direct_gives_it_or_the_reason);
	tcase_add_test(tests, bad_arguments_are_refused_with_their_cause);
	if (on_volume())
		tcase_add_test(tests, an_idle_lease_is_recalled_when_its_file_is_cut);
}
