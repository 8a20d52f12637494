/* Writes by host calls, on whichever path the environment leads to. */
#include <atomic>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <thread>

#include "tests/lib/common.cuh"

static gnv_file *create_file(const char *name)
{
	return open_file(unit_path(name), O_RDWR | O_CREAT);
}

static Bytes posix_bytes(int fd, size_t n, size_t off)
{
	Bytes bytes(n);
	ssize_t got = pread(fd, bytes.data(), n, (off_t)off);

	ck_assert_int_ge(got, 0);
	bytes.resize((size_t)got);
	return bytes;
}

static void expect_written(ssize_t result, size_t n)
{
	if (result != (ssize_t)n)
		ck_abort_msg("a write of %zu gave %zd: %s", n, result, gnv_last_error());
}

static void model_write(Bytes &model, const Bytes &bytes, size_t off)
{
	if (!bytes.empty())
		model.resize(std::max(model.size(), off + bytes.size()));
	std::copy(bytes.begin(), bytes.end(),
		  model.begin() + (ptrdiff_t)std::min(off, model.size()));
}

static Bytes model_read(const Bytes &model, size_t n, size_t off)
{
	return Bytes(model.begin() + (ptrdiff_t)std::min(off, model.size()),
		     model.begin() + (ptrdiff_t)std::min(off + n, model.size()));
}

START_TEST(a_huge_ragged_write_is_exact)
{
	const size_t n = scaled(GIB) + 4109, off = 42862;
	const Bytes source = pattern(n + 1, 1);
	gnv_file *file = create_file("huge");

	expect_written(gnv_pwrite(file, &source[1], n, off), n);
	GNV_OK(gnv_fsync(file));
	ck_assert_int_eq(gnv_size(file), off + n);
	ck_assert_uint_eq(stats_of(file).bytes_written, n);
	expect_bytes(read_bytes(file, off, 0), Bytes(off));
	expect_bytes(read_bytes(file, n, off).data(), &source[1], n);
	gnv_close(file);
}
END_TEST

START_TEST(ragged_writes_come_from_every_kind_of_memory_and_leave_it_alone)
{
	const size_t room = MIB;
	Bytes model = make_ragged_file(unit_path("ragged"), 2 * MIB + 77, 3);
	gnv_file *file = open_file(unit_path("ragged"), O_RDWR);
	uint8_t *area = allocate(file, _i, room);
	const Bytes source = pattern(room, 4);
	uint64_t seed = _i;

	CUDA_OK(cudaMemcpy(area, source.data(), room, cudaMemcpyDefault));
	for (int i = 0; i < 24; i++) {
		size_t off = unit_random(&seed) % (3 * MIB),
		       n = unit_random(&seed) % (room >> (1 + i % 8));
		size_t from = i % 2 ? off % BLOCK : unit_random(&seed) % BLOCK;

		expect_written(gnv_pwrite(file, area + from, n, (off_t)off), n);
		model_write(model, model_read(source, n, from), off);
	}
	expect_bytes(read_bytes(file, 4 * MIB, 0), model);
	expect_bytes(fetch(area, room), source);
	gnv_close(file);
}
END_TEST

START_TEST(whole_blocks_leave_in_place_where_the_path_can_reach)
{
	const size_t n = MIB, head = 96, tail = BLOCK - head;
	gnv_file *file = create_file("placed");
	uint8_t *area = allocate(file, _i, 2 * MIB);
	uint8_t *buf = (uint8_t *)round_up((uintptr_t)area, 64 * KIB) + BLOCK - head;
	bool in_place = _i >= DEVICE_BUFFER ? has_peer_dma()
					    : _i == SHARED || (!on_volume() && _i < MANAGED);

	in_place &= !library_encrypts();
	CUDA_OK(cudaMemcpy(buf, pattern(n, 5).data(), n, cudaMemcpyDefault));
	expect_written(gnv_pwrite(file, buf, n, BLOCK - head), n);
	ck_assert_uint_eq(stats_of(file).bytes_in_place, in_place ? n - head - tail : 0);
	ck_assert_uint_eq(stats_of(file).bytes_staged, in_place ? head + tail : n);
	expect_bytes(read_bytes(file, n, BLOCK - head), pattern(n, 5));
	expect_bytes(fetch(buf, n), pattern(n, 5));
	gnv_close(file);
}
END_TEST

START_TEST(a_scatter_list_mixes_lengths_and_kinds_of_memory)
{
	const size_t room = 2 * MIB;
	gnv_file *file = create_file("list");
	uint8_t *areas[NKINDS];
	std::vector<iovec> list;
	size_t total = 0;
	uint64_t seed = 6;

	for (int kind = 0; kind < NKINDS; kind++)
		areas[kind] = allocate(file, kind, room);
	while (total < room - 300 * KIB) {
		size_t i = list.size(),
		       n = i % 7 == 3 ? 0 : unit_random(&seed) % (i % 16 ? 3000 : 256 * KIB);

		list.push_back({ areas[unit_random(&seed) % NKINDS] + total, n });
		CUDA_OK(cudaMemcpy(list[i].iov_base, pattern(n, 6, total).data(), n,
				   cudaMemcpyDefault));
		total += n;
	}
	expect_written(gnv_pwritev(file, list.data(), list.size(), BLOCK), total);
	expect_bytes(read_bytes(file, room, BLOCK), pattern(total, 6));

	/* Back into the same list from 5 bytes on, so that the end of the file cuts it short. */
	ck_assert_int_eq(gnv_preadv(file, list.data(), list.size(), BLOCK + 5), total - 5);
	for (size_t i = 0, at = 5; at < total; at += list[i++].iov_len) {
		size_t n = std::min(list[i].iov_len, total - at);

		expect_bytes(fetch(list[i].iov_base, n), pattern(n, 6, at));
	}
	ck_assert_int_eq(gnv_preadv(file, list.data(), list.size(), INT64_MAX), 0);
	gnv_close(file);
}
END_TEST

START_TEST(a_write_past_the_end_reaches_an_open_descriptor_and_mapping)
{
	const size_t old_size = 5000, off = 3000, n = _i ? 300000 : 4000;
	const char *path = unit_pattern_file("seen", old_size, 7);
	int fd = open(path, O_RDWR | O_APPEND);
	auto *map = (uint8_t *)mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	gnv_file *file = open_file(path, O_WRONLY);
	Bytes model = pattern(old_size, 7);

	/* One store that the write covers, and one in the same page that it does not. */
	model[off - 1] = map[off - 1] = map[BLOCK] = 'A';
	model_write(model, Bytes(n, 'B'), off);
	expect_written(gnv_pwrite(file, &model[off], n, off), n);
	expect_bytes(Bytes(map, map + off + n), model);
	ck_assert_int_eq(write(fd, "C", 1), 1);
	model.push_back('C');
	ck_assert_int_eq(lseek(fd, 0, SEEK_END), model.size());
	expect_bytes(posix_bytes(fd, MIB, 0), model);
	munmap(map, MIB);
	close(fd);
	gnv_close(file);
	file = open_file(path);
	expect_bytes(read_bytes(file, MIB, 0), model);
	gnv_close(file);
}
END_TEST

/* The kernel ignores a size that it asked for while another write went by. */
START_TEST(appends_and_mappings_get_the_new_size_though_another_thread_writes)
{
	const size_t n = 64 * KIB, nrounds = 20;
	gnv_file *file = create_file("growing");
	int fd = open(unit_path("growing"), O_RDWR | O_APPEND);
	auto *map = (uint8_t *)mmap(NULL, 2 * n * (nrounds + 1), PROT_READ, MAP_SHARED, fd, 0);
	std::atomic<bool> done{ false };
	std::thread other([&] {
		while (!done)
			expect_written(gnv_pwrite(file, "A", 1, 0), 1);
	});

	for (size_t off = 2 * n; off <= 2 * n * nrounds; off += 2 * n) {
		expect_written(gnv_pwrite(file, Bytes(n, 'B').data(), n, (off_t)off), n);
		ck_assert_int_eq(map[off + n - 1], 'B');
		ck_assert_int_eq(write(fd, "C", 1), 1);
		ck_assert_int_eq(lseek(fd, 0, SEEK_CUR), off + n + 1);
	}
	done = true;
	other.join();
	munmap(map, 2 * n * (nrounds + 1));
	close(fd);
	gnv_close(file);
}
END_TEST

START_TEST(stores_beside_a_write_neither_undo_it_nor_are_lost)
{
	const size_t n = 70001, off = 100;
	const char *path = unit_pattern_file("beside", 128 * KIB, 7);
	gnv_file *file = open_file(path, O_RDWR);
	int fd = open(path, O_RDWR);
	auto *map = (uint8_t *)mmap(NULL, 128 * KIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	std::atomic<bool> done{ false };
	uint8_t count = map[off - 1] = map[off + n] = 0;
	std::thread other([&] {
		for (; !done; count++, usleep(20))
			map[off - 1]++, map[off + n]++;
	});
	Bytes want;

	for (uint8_t round = 1; round <= 20; round++) {
		want = Bytes(n, round);
		expect_written(gnv_pwrite(file, want.data(), n, off), n);
		expect_bytes(map + off, want.data(), n);
	}
	done = true;
	other.join();
	want.insert(want.begin(), count);
	want.push_back(count);
	expect_bytes(read_bytes(file, n + 2, off - 1), want);
	munmap(map, 128 * KIB);
	close(fd);
	gnv_close(file);
}
END_TEST

START_TEST(a_write_from_device_memory_follows_an_earlier_fill)
{
	const size_t n = 256 * KIB;
	gnv_file *file = create_file("filled");
	uint8_t *buf = allocate(file, _i, n);

	CUDA_OK(cudaMemset(buf, 0, n));
	fill_slowly<<<1, 1>>>(buf, n);
	expect_written(gnv_pwrite(file, buf, n, 0), n);
	expect_bytes(read_bytes(file, n, 0), Bytes(n, GUARD));
	gnv_close(file);
}
END_TEST

START_TEST(library_and_posix_calls_on_one_file_agree_with_a_model)
{
	const size_t size = 600 * KIB, nsteps = std::max<size_t>(scaled(6000), 300);
	gnv_file *file = create_file("model");
	int fd = open(unit_path("model"), O_RDWR);
	auto *map = (uint8_t *)mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	uint8_t *device = allocate(file, DEVICE_BUFFER, size);
	uint64_t seed = 8;
	Bytes model;

	for (size_t i = 0; i < nsteps; i++) {
		size_t off = unit_random(&seed) % size,
		       n = unit_random(&seed) % (size >> (1 + i % 7));
		const unsigned step = unit_random(&seed) % 9;
		Bytes bytes;

		if (i % 3 == 0)
			off = round_down(off, BLOCK), n = round_up(n, BLOCK);
		if (step == 3)
			n = model_read(model, n, off).size();
		bytes = pattern(n, i);
		if (step == 0) {
			expect_written(gnv_pwrite(file, bytes.data(), n, (off_t)off), n);
		} else if (step == 1) {
			CUDA_OK(cudaMemcpy(device, bytes.data(), n, cudaMemcpyDefault));
			expect_written(gnv_pwrite(file, device, n, (off_t)off), n);
		} else if (step == 2) {
			write_at(fd, bytes, off);
		} else if (step == 3) {
			std::copy(bytes.begin(), bytes.end(), map + off);
		} else if (step == 4) {
			ck_assert_int_eq(ftruncate(fd, (off_t)off), 0);
			model.resize(off);
		} else if (step == 5) {
			expect_bytes(posix_bytes(fd, n, off), model_read(model, n, off));
		} else if (step == 6) {
			bytes = model_read(model, n, off);
			expect_bytes(map + off, bytes.data(), bytes.size());
		} else {
			expect_bytes(read_bytes(file, n, (off_t)off), model_read(model, n, off));
		}
		if (step <= 3)
			model_write(model, bytes, off);
	}
	expect_bytes(posix_bytes(fd, 2 * size, 0), model);
	expect_bytes(read_bytes(file, 2 * size, 0), model);
	munmap(map, 2 * size);
	close(fd);
	gnv_close(file);
}
END_TEST

/* Neighbours share a block at each end, so each must merge its edges with the other's. */
START_TEST(processes_and_threads_write_neighbouring_ranges_at_once)
{
	const size_t n = 70001, nwriters = 4, nrounds = 12;
	gnv_file *file = create_file("shared");
	auto write_own = [&](size_t writer) {
		for (size_t round = 1; round <= nrounds; round++)
			expect_written(gnv_pwrite(file, pattern(n, round, writer * n).data(), n,
						  (off_t)(writer * n)),
				       n);
	};
	pid_t child = fork();
	size_t first = child ? 0 : 1;
	std::thread other(write_own, first + 2);

	write_own(first);
	other.join();
	if (!child)
		_exit(0);
	expect_child_passed(child);
	expect_bytes(read_bytes(file, MIB, 0), pattern(nwriters * n, nrounds));
	gnv_close(file);
}
END_TEST

START_TEST(a_reader_sees_all_of_a_write_or_none)
{
	const size_t n = 300001, off = 77;
	gnv_file *file = create_file("atomic");
	std::atomic<bool> done{ false };

	expect_written(gnv_pwrite(file, Bytes(n, 0).data(), n, off), n);
	std::thread writer([&] {
		for (uint8_t round = 1; round < 30; round++)
			expect_written(gnv_pwrite(file, Bytes(n, round).data(), n, off), n);
		done = true;
	});
	do {
		Bytes got = read_bytes(file, n, off);

		expect_bytes(got, Bytes(n, got[0]));
	} while (!done);
	writer.join();
	gnv_close(file);
}
END_TEST

START_TEST(a_write_moves_the_times)
{
	const timespec long_ago[2] = { { 1000, 0 }, { 1000, 0 } };
	gnv_file *file = create_file("times");
	struct stat st;

	ck_assert_int_eq(utimensat(AT_FDCWD, unit_path("times"), long_ago, 0), 0);
	expect_written(gnv_pwrite(file, Bytes(MIB).data(), MIB, 0), MIB);
	ck_assert_int_eq(stat(unit_path("times"), &st), 0);
	ck_assert_int_gt(st.st_mtime, 1000);
	ck_assert_int_eq(st.st_size, MIB);
	ck_assert_int_ge(st.st_blocks, MIB / 512);
	gnv_close(file);
}
END_TEST

START_TEST(bad_writes_are_refused_with_their_cause_and_change_nothing)
{
	const char *path = unit_pattern_file("kept", MIB, 9);
	gnv_file *file = open_file(path, O_RDWR), *reader = open_file(path);
	gnv_file *appender = open_file(path, O_WRONLY | O_APPEND);
	const Bytes bytes(MIB, 'X');
	const iovec huge[] = { { (void *)bytes.data(), SSIZE_MAX }, { (void *)bytes.data(), 1 } };
	rlimit limit = { MIB, RLIM_INFINITY };

	expect_refusal(gnv_pwrite(NULL, bytes.data(), MIB, 0), -EBADF, "NULL");
	expect_refusal(gnv_fsync(NULL), -EBADF, "NULL");
	expect_refusal(gnv_pwrite(reader, bytes.data(), MIB, 0), -EBADF, "not open for writing");
	expect_refusal(gnv_pwrite(appender, bytes.data(), MIB, 0), -EINVAL, "appending");
	expect_refusal(gnv_pwrite(file, bytes.data(), MIB, -1), -EINVAL, "negative");
	expect_refusal(gnv_pwrite(file, bytes.data(), MIB, INT64_MAX - 5), -EFBIG,
		       "largest offset");
	expect_refusal(gnv_pwrite(file, NULL, MIB, 0), -EFAULT, "NULL");
	expect_refusal(gnv_pwritev(file, NULL, 1, 0), -EFAULT, "NULL");
	expect_refusal(gnv_pwritev(file, huge, 2, 0), -EINVAL, "SSIZE_MAX");
	expect_refusal(gnv_preadv(file, huge, 1, -1), -EINVAL, "negative");
	ck_assert_int_eq(gnv_pwrite(file, NULL, 0, 5 * MIB), 0);
	setrlimit(RLIMIT_FSIZE, &limit);
	if (!on_ssd()) /* where a probe has made the queues, whose memory counts as a file */
		expect_refusal(gnv_pwrite(file, bytes.data(), MIB, 0), -EFBIG, "ulimit -f");
	limit.rlim_cur = RLIM_INFINITY;
	setrlimit(RLIMIT_FSIZE, &limit);
	read_bytes(reader, 1, 0);
	limit.rlim_cur = MIB;
	setrlimit(RLIMIT_FSIZE, &limit);
	expect_refusal(gnv_pwrite(file, bytes.data(), MIB, 1), -EFBIG, "ulimit -f");
	expect_bytes(read_bytes(reader, 2 * MIB, 0), pattern(MIB, 9));
	for (gnv_file *open : { file, reader, appender })
		gnv_close(open);
}
END_TEST

/* The first buffer alone is more than any path sends at once. */
START_TEST(a_write_past_the_end_of_a_device_buffer_moves_no_byte)
{
	gnv_file *file = open_file(unit_pattern_file("kept", MIB, 10), O_RDWR);
	const iovec list[] = { { allocate(file, SHARED, 32 * MIB), 32 * MIB },
			       { allocate(file, _i, MIB), 2 * MIB } };

	expect_refusal(gnv_pwritev(file, list, 2, 0), -EFAULT, "past the end");
	expect_refusal(gnv_pwrite(file, list[1].iov_base, 2 * MIB, 0), -EFAULT, "past the end");
	ck_assert_uint_eq(stats_of(file).commands, 0);
	expect_bytes(read_bytes(file, 2 * MIB, 0), pattern(MIB, 10));
	gnv_close(file);
}
END_TEST

const char unit_name[] = "host writes";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_huge_ragged_write_is_exact);
	tcase_add_loop_test(tests, ragged_writes_come_from_every_kind_of_memory_and_leave_it_alone,
			    0, NKINDS);
	tcase_add_loop_test(tests, whole_blocks_leave_in_place_where_the_path_can_reach, 0, NKINDS);
	tcase_add_test(tests, a_scatter_list_mixes_lengths_and_kinds_of_memory);
	tcase_add_loop_test(tests, a_write_past_the_end_reaches_an_open_descriptor_and_mapping, 0,
			    2);
	tcase_add_loop_test(tests, a_write_from_device_memory_follows_an_earlier_fill, MANAGED,
			    NKINDS);
	tcase_add_test(tests, appends_and_mappings_get_the_new_size_though_another_thread_writes);
	tcase_add_test(tests, stores_beside_a_write_neither_undo_it_nor_are_lost);
	tcase_add_test(tests, library_and_posix_calls_on_one_file_agree_with_a_model);
	tcase_add_test(tests, processes_and_threads_write_neighbouring_ranges_at_once);
	tcase_add_test(tests, a_write_moves_the_times);
	tcase_add_test(tests, bad_writes_are_refused_with_their_cause_and_change_nothing);
	tcase_add_loop_test(tests, a_write_past_the_end_of_a_device_buffer_moves_no_byte, MANAGED,
			    NKINDS);
	if (on_volume())
		tcase_add_test(tests, a_reader_sees_all_of_a_write_or_none);
}
