/* The block interface on files, with io_uring and without it. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/block/block.h"
#include "driver/dma.h"
#include "tests/unit/no_uring.h"
#include "tests/unit/unit.h"

#define NBLOCKS 2000 /* more than a ring holds */

static struct block_dev *open_image(uint64_t size_bytes, unsigned flags, bool forbid_uring)
{
	struct block_dev *dev;
	struct diag diag;

	ck_assert(!forbid_uring || no_uring());
	ck_assert_msg(!block_open(unit_pattern_file("image", size_bytes, 1), flags, &dev, &diag),
		      "%s", diag.text);
	return dev;
}

static void expect_pattern(const void *got, size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	void *want = malloc(len_bytes);

	unit_pattern(want, len_bytes, off_bytes, salt);
	ck_assert(memcmp(got, want, len_bytes) == 0);
	free(want);
}

START_TEST(a_batch_of_any_size_is_written_and_read_back)
{
	struct block_dev *dev = open_image(NBLOCKS * BLOCK_BYTES, BLOCK_OPEN_WRITE, _i);
	uint8_t *buf = aligned_alloc(BLOCK_BYTES, dev->size_bytes);
	struct block_req *reqs = calloc(NBLOCKS, sizeof(*reqs));
	struct block_queue *queue;

	ck_assert_int_eq(block_queue_create(&queue), 0);
	ck_assert(!_i || !block_queue_has_uring(queue));
	block_queue_destroy(queue);
	ck_assert(dev->buffered == !(fcntl(dev->fd, F_GETFL) & O_DIRECT));

	unit_pattern(buf, dev->size_bytes, 0, 2);
	for (size_t i = 0; i < NBLOCKS; i++)
		reqs[i] = (struct block_req){ .dev = dev,
					      .op = BLOCK_WRITE,
					      .off_bytes = i * BLOCK_BYTES,
					      .len_bytes = BLOCK_BYTES,
					      .buf = buf + i * BLOCK_BYTES };
	ck_assert_int_eq(block_run(reqs, NBLOCKS), 0);
	ck_assert_int_eq(block_flush(dev), 0);
	memset(buf, 0, dev->size_bytes);
	ck_assert_int_eq(block_read(dev, buf, dev->size_bytes, 0), 0);
	expect_pattern(buf, dev->size_bytes, 0, 2);
	free(reqs);
	free(buf);
	block_close(dev);
}
END_TEST

static void *rewrite_a_block(void *dev)
{
	alignas(BLOCK_BYTES) uint8_t buf[BLOCK_BYTES];

	unit_pattern(buf, sizeof(buf), 0, 2);
	ck_assert_int_eq(block_write(dev, buf, sizeof(buf), 0), 0);
	memset(buf, 0, sizeof(buf));
	ck_assert_int_eq(block_read(dev, buf, sizeof(buf), 0), 0);
	expect_pattern(buf, sizeof(buf), 0, 2);
	return NULL;
}

START_TEST(a_threads_first_request_needs_no_free_descriptor)
{
	struct block_dev *dev = open_image(BLOCK_BYTES, BLOCK_OPEN_WRITE, false);
	int first_free = dup(dev->fd);
	struct rlimit old;
	pthread_t thread;

	close(first_free);
	getrlimit(RLIMIT_NOFILE, &old);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ (rlim_t)first_free, old.rlim_max });
	ck_assert_int_lt(dup(dev->fd), 0);
	ck_assert_int_eq(pthread_create(&thread, NULL, rewrite_a_block, dev), 0);
	pthread_join(thread, NULL);
	setrlimit(RLIMIT_NOFILE, &old);
	block_close(dev);
}
END_TEST

START_TEST(a_read_past_the_end_says_how_far_it_got)
{
	struct block_dev *dev = open_image(BLOCK_BYTES + 100, 0, _i);
	_Alignas(BLOCK_BYTES) uint8_t buf[3 * BLOCK_BYTES];
	struct block_req req = {
		.dev = dev, .op = BLOCK_READ, .len_bytes = sizeof(buf), .buf = buf
	};

	ck_assert_int_eq(block_run(&req, 1), -ENODATA);
	ck_assert_uint_eq(req.moved_bytes, BLOCK_BYTES + 100);
	expect_pattern(buf, BLOCK_BYTES + 100, 0, 1);
	ck_assert_int_eq(block_write(dev, buf, BLOCK_BYTES, 0), -EROFS);
	block_close(dev);
}
END_TEST

START_TEST(a_discard_gives_an_images_space_back)
{
	struct block_dev *dev = open_image(MIB, BLOCK_OPEN_WRITE, _i);
	struct block_req req = { .dev = dev, .op = BLOCK_DISCARD, .len_bytes = MIB / 2 };
	struct stat st;

	ck_assert_int_eq(block_run(&req, 1), 0);
	ck_assert_int_eq(fstat(dev->fd, &st), 0);
	ck_assert_int_eq(st.st_size, MIB);
	ck_assert_int_eq(lseek(dev->fd, 0, SEEK_DATA), MIB / 2);
	block_close(dev);
}
END_TEST

/* fallocate() would also have changed the image's times. */
START_TEST(reserving_fills_each_hole_and_leaves_the_rest_alone)
{
	struct block_dev *dev = open_image(MIB, BLOCK_OPEN_WRITE, false);
	struct block_req hole = { .dev = dev,
				  .op = BLOCK_DISCARD,
				  .off_bytes = MIB / 2 + (uint64_t)_i * 64 * KIB,
				  .len_bytes = 64 * KIB };
	struct stat before, after;

	ck_assert_int_eq(block_run(&hole, 1), 0);
	ck_assert_int_eq(futimens(dev->fd, (struct timespec[2]){ 0 }), 0);
	ck_assert_int_eq(fstat(dev->fd, &before), 0);
	ck_assert_int_eq(block_reserve(dev, BLOCK_BYTES, MIB / 2 - BLOCK_BYTES), 0);
	ck_assert_int_eq(fstat(dev->fd, &after), 0);
	if (!ioctl(dev->fd, FS_IOC_FIEMAP, &(struct fiemap){ .fm_length = MIB }))
		ck_assert_int_eq(after.st_mtime, 0);
	ck_assert_int_eq(block_reserve(dev, MIB / 2, 192 * KIB), 0);
	ck_assert_int_eq(fstat(dev->fd, &after), 0);
	ck_assert_int_ge(after.st_blocks, before.st_blocks + 64 * KIB / S_BLKSIZE);
	block_close(dev);
}
END_TEST

static void *wake_later(void *queue)
{
	sleep_ns(20 * NS_PER_MS);
	block_queue_wake(queue);
	return NULL;
}

/* A lost wake-up would hang here. */
START_TEST(a_wake_up_ends_the_present_or_the_next_wait)
{
	struct block_queue *queue;
	pthread_t thread;

	ck_assert(!_i || no_uring());
	ck_assert_int_eq(block_queue_create(&queue), 0);
	for (int i = 0; i < 3; i++) {
		block_queue_wake(queue);
		ck_assert_uint_eq(block_queue_poll(queue, false), 0);
		ck_assert_uint_eq(block_queue_poll(queue, true), 0);
		pthread_create(&thread, NULL, wake_later, queue);
		ck_assert_uint_eq(block_queue_poll(queue, true), 0);
		pthread_join(thread, NULL);
	}
	block_queue_destroy(queue);
}
END_TEST

static void *close_slowly(void *dev)
{
	block_announce_closing(dev);
	sleep_ns(2500 * NS_PER_MS); /* longer than a holder that stays is waited for */
	block_close(dev);
	return NULL;
}

START_TEST(a_writer_is_refused_unless_the_holder_is_closing)
{
	struct block_dev *first = open_image(MIB, 0, false), *second;
	const char *path = unit_path("image");
	struct diag diag;
	pthread_t thread;

	ck_assert_int_eq(block_open(path, 0, &second, &diag), 0);
	block_close(second);
	ck_assert_int_eq(block_open(path, BLOCK_OPEN_WRITE, &second, &diag), -EBUSY);
	ck_assert_ptr_nonnull(strstr(diag.text, "already mounted"));
	pthread_create(&thread, NULL, close_slowly, first);
	ck_assert_int_eq(block_open(path, BLOCK_OPEN_WRITE, &second, &diag), 0);
	pthread_join(thread, NULL);
	block_close(second);
}
END_TEST

START_TEST(only_memory_that_cannot_shrink_is_attached)
{
	int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
	struct dma_region made, seen;

	ck_assert_int_eq(ftruncate(unsealed, MIB), 0);
	ck_assert_int_eq(dma_attach(&seen, unsealed, MIB, true), -EINVAL);
	ck_assert_int_eq(dma_create_bulk(&made, "test", 3 * MIB, 0), 0);
	ck_assert_int_eq(dma_attach(&seen, made.fd, 4 * MIB, true), -EINVAL);
	ck_assert_int_eq(dma_attach(&seen, made.fd, 3 * MIB, true), 0);
	made.ptr[3 * MIB - 1] = 7;
	ck_assert(seen.ptr[3 * MIB - 1] == 7 && seen.ptr[0] == 0);
	ck_assert_int_eq(ftruncate(made.fd, 0), -1);
	dma_release(&seen);
	dma_release(&made);
}
END_TEST

const char unit_name[] = "block";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_batch_of_any_size_is_written_and_read_back, 0, 2);
	tcase_add_loop_test(tests, a_read_past_the_end_says_how_far_it_got, 0, 2);
	tcase_add_loop_test(tests, a_discard_gives_an_images_space_back, 0, 2);
	tcase_add_loop_test(tests, reserving_fills_each_hole_and_leaves_the_rest_alone, 0, 3);
	tcase_add_loop_test(tests, a_wake_up_ends_the_present_or_the_next_wait, 0, 2);
	tcase_add_test(tests, a_threads_first_request_needs_no_free_descriptor);
	tcase_add_test(tests, a_writer_is_refused_unless_the_holder_is_closing);
	tcase_add_test(tests, only_memory_that_cannot_shrink_is_attached);
}
