/* Random operations on files, against copies in memory: from one thread with remounts and power
 * cuts, and from several at once. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/unit/fs_bed.h"
#include "tests/unit/write_behind.h"

const char unit_name[] = "fs_model";

#define MAX_BYTES (1536 * KIB)
#define NFILES 3
#define NTHREADS 4

struct file {
	uint64_t ino;
	uint64_t size_bytes;
	char bytes[MAX_BYTES]; /* zeros past the size */
};

struct actor {
	struct bed *bed;
	uint64_t rng;
	char *buf;
	struct block_queue *queue;
	struct file files[NFILES];
};

struct span {
	uint64_t off, len;
};

static uint64_t below(struct actor *actor, uint64_t limit)
{
	return unit_random(&actor->rng) % limit;
}

static struct span random_span(struct actor *actor)
{
	static const uint64_t scales[] = { 100, 5000, 5000, 40000, 40000, 700000 };
	struct span span = { below(actor, below(actor, 2) ? MAX_BYTES : 40000),
			     1 + below(actor, scales[below(actor, ARRAY_SIZE(scales))]) };

	if (below(actor, 3) == 0)
		span = (struct span){ round_down(span.off, BLOCK_BYTES),
				      round_up(span.len, BLOCK_BYTES) };
	span.len = MIN(span.len, MAX_BYTES - span.off);
	return span;
}

static char *random_buffer(struct actor *actor, struct span span)
{
	return actor->buf + (below(actor, 4) ? span.off % BLOCK_BYTES : below(actor, BLOCK_BYTES));
}

static uint64_t readable(const struct file *file, struct span span)
{
	return MIN(span.len, file->size_bytes - MIN(span.off, file->size_bytes));
}

static void do_write(struct actor *actor, struct file *file, struct span span)
{
	char *buf = random_buffer(actor, span);

	unit_pattern(buf, span.len, span.off, below(actor, 100000));
	expect_eq((below(actor, 2) ? write_behind : fs_write)(actor->bed->fs, file->ino, buf,
							      span.len, span.off),
		  span.len);
	memcpy(file->bytes + span.off, buf, span.len);
	file->size_bytes = MAX(file->size_bytes, span.off + span.len);
}

static void do_read(struct actor *actor, struct file *file, struct span span)
{
	uint64_t len = readable(file, span);
	char *buf = random_buffer(actor, span);

	buf[len] = 0x5a;
	expect_eq(fs_read(actor->bed->fs, file->ino, buf, span.len, span.off), len);
	expect_ok(memcmp(buf, file->bytes + span.off, len));
	expect_eq(buf[len], 0x5a);
}

/* The file is overwritten, and that is committed, before the queue is polled. */
static void do_queued_read(struct actor *actor, struct file *file, struct span span)
{
	uint64_t len = readable(file, span);
	char *got = bed_buffer(fs_read_span(span.off, span.len)), *want = bed_buffer(len);
	ssize_t result = INT32_MIN;
	struct fs_read read = { file->ino, span.off, span.len, got, bed_keep_result, &result };

	memcpy(want, file->bytes + span.off, len);
	fs_read_start(actor->bed->fs, actor->queue, &read);
	if (below(actor, 4) == 0) {
		do_write(actor, file, span);
		bed_settle(actor->bed);
	}
	while (result == INT32_MIN)
		block_queue_poll(actor->queue, true);
	expect_eq(result, len);
	expect_ok(memcmp(got + span.off % BLOCK_BYTES, want, len));
	free(want);
	free(got);
}

static void do_truncate(struct actor *actor, struct file *file, struct span span)
{
	expect_ok(bed_truncate(actor->bed, file->ino, span.off));
	if (span.off < file->size_bytes)
		memset(file->bytes + span.off, 0, file->size_bytes - span.off);
	file->size_bytes = span.off;
}

static void do_fallocate(struct actor *actor, struct file *file, struct span span)
{
	static const int modes[] = { 0, FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE,
				     FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE,
				     FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE };
	int mode = modes[below(actor, ARRAY_SIZE(modes))];

	expect_ok(fs_fallocate(actor->bed->fs, file->ino, mode, span.off, span.len));
	if (mode & ~FALLOC_FL_KEEP_SIZE)
		memset(file->bytes + span.off, 0, span.len);
	if (!(mode & FALLOC_FL_KEEP_SIZE))
		file->size_bytes = MAX(file->size_bytes, span.off + span.len);
}

static void do_seek(struct actor *actor, struct file *file, struct span span)
{
	int64_t data = fs_seek(actor->bed->fs, file->ino, span.off, SEEK_DATA);
	uint64_t end = data == -ENXIO ? file->size_bytes : (uint64_t)data;
	const char *hole = file->bytes + span.off;

	expect(end <= file->size_bytes);
	if (end > span.off)
		expect(!hole[0] && memcmp(hole, hole + 1, end - span.off - 1) == 0);
}

static void do_recreate(struct actor *actor, struct file *file, struct span span)
{
	uint64_t ino = bed_make(actor->bed, FS_ROOT_INO, bed_name(~(uintptr_t)file), S_IFREG);
	char name[32];

	strcpy(name, bed_name((uintptr_t)file));
	expect_ok(fs_rename(actor->bed->fs, FS_ROOT_INO, bed_name(~(uintptr_t)file), FS_ROOT_INO,
			    name, 0));
	memset(file, 0, sizeof(*file));
	file->ino = ino;
	do_write(actor, file, span);
}

static void act(struct actor *actor)
{
	static void (*const actions[])(struct actor *, struct file *, struct span) = {
		do_write, do_write,       do_write,    do_write,     do_write,     do_read, do_read,
		do_read,  do_queued_read, do_truncate, do_fallocate, do_fallocate, do_seek,
	};
	struct file *file = &actor->files[below(actor, NFILES)];
	struct span span = random_span(actor);

	if (below(actor, 200) == 0)
		do_recreate(actor, file, span);
	else
		actions[below(actor, ARRAY_SIZE(actions))](actor, file, span);
	if (below(actor, 40) == 0)
		expect_ok(fs_fsync(actor->bed->fs, file->ino));
}

static void check_files(struct actor *actor)
{
	for (struct file *file = actor->files; file < actor->files + NFILES; file++) {
		expect_eq(bed_find(actor->bed, FS_ROOT_INO, bed_name((uintptr_t)file)), file->ino);
		expect_eq(bed_stat(actor->bed, file->ino).st_size, file->size_bytes);
		do_read(actor, file, (struct span){ 0, MAX_BYTES });
	}
}

static struct actor *create_actor(struct bed *bed, uint64_t seed)
{
	struct actor *actor = calloc(1, sizeof(*actor));

	ck_assert_ptr_nonnull(actor);
	actor->bed = bed;
	actor->rng = seed;
	actor->buf = bed_buffer(MAX_BYTES + BLOCK_BYTES);
	expect_ok(block_queue_create(&actor->queue));
	for (struct file *file = actor->files; file < actor->files + NFILES; file++)
		do_recreate(actor, file, random_span(actor));
	return actor;
}

static void destroy_actor(struct actor *actor)
{
	block_queue_destroy(actor->queue);
	free(actor->buf);
	free(actor);
}

static const struct bed_shape shapes[] = {
	{ .member_bytes = 16 * MIB },
	{ .member_bytes = 2 * GIB, .cache_bytes = 64 * MIB },
	{ .member_bytes = 16 * MIB, .nmembers = 5, .stripe_bytes = 4 * KIB },
	{ .member_bytes = 16 * MIB, .nmembers = 2, .meta_bytes = 16 * MIB },
};

START_TEST(random_operations_agree_with_a_model_across_remounts)
{
	struct bed *bed = bed_create(shapes[_i]);
	struct actor *actor = create_actor(bed, _i);

	for (int step = 1; step <= 5000; step++) {
		act(actor);
		if (step % 500 == 0) {
			bed_remount(bed);
			check_files(actor);
		}
	}
	ck_assert_str_eq(bed->log, "");
	destroy_actor(actor);
	bed_finish(bed);
}
END_TEST

START_TEST(a_power_cut_keeps_what_was_synced)
{
	struct bed *bed = bed_create(shapes[_i]);
	struct actor *actor = create_actor(bed, 10 + _i);
	uint64_t scratch = bed_file(bed, "scratch", 0, 1);

	for (unsigned i = 0; i < bed->ndevs; i++)
		bed->mems[i]->keeps_undo = true;
	for (int round = 0; round < 20; round++) {
		for (int step = 0; step < 30; step++)
			act(actor);
		expect_ok(fs_sync(bed->fs));
		bed_write(bed, scratch, 0, MIB, round + 1);
		bed_crash(bed);
		bed_audit(bed);
		bed_open(bed);
		check_files(actor);
	}
	destroy_actor(actor);
	bed_finish(bed);
}
END_TEST

static void *run_actor(void *actor)
{
	for (int step = 0; step < 2000; step++)
		act(actor);
	return NULL;
}

START_TEST(threads_share_a_tight_volume_with_the_timer_and_a_scrub)
{
	struct bed *bed = bed_simple(40 * MIB);
	struct actor *actors[NTHREADS];
	pthread_t threads[NTHREADS];

	bed->options.commit_ms = 1;
	bed_remount(bed);
	for (int i = 0; i < NTHREADS; i++) {
		actors[i] = create_actor(bed, 20 + i);
		expect_ok(pthread_create(&threads[i], NULL, run_actor, actors[i]));
	}
	for (int pass = 0; pass < 20; pass++)
		for (struct fs_scrub scrub = { 0 }; !scrub.done;)
			expect_ok(fs_scrub_step(bed->fs, &scrub));
	for (int i = 0; i < NTHREADS; i++)
		expect_ok(pthread_join(threads[i], NULL));
	bed_remount(bed);
	for (int i = 0; i < NTHREADS; i++) {
		check_files(actors[i]);
		destroy_actor(actors[i]);
	}
	ck_assert_str_eq(bed->log, "");
	bed_finish(bed);
}
END_TEST

#define RECORD_BYTES 1000
#define NRECORDS 4000

struct sharer {
	struct bed *bed;
	uint64_t ino, first;
};

static void *write_records(void *arg)
{
	const struct sharer *sharer = arg;

	for (uint64_t i = sharer->first; i < NRECORDS; i += NTHREADS) {
		bed_write(sharer->bed, sharer->ino, i * RECORD_BYTES, RECORD_BYTES, 7);
		if (i % 97 == 0)
			expect_ok(fs_fsync(sharer->bed->fs, sharer->ino));
	}
	return NULL;
}

START_TEST(threads_that_write_within_the_same_blocks_lose_nothing)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_file(bed, "shared", NRECORDS * RECORD_BYTES, 1);
	struct sharer sharers[NTHREADS];
	pthread_t threads[NTHREADS];

	/* Each starts at the read of the first block, or behind the one that did. */
	bed_remount(bed);
	bed_expect(bed, ino, 0, 1, 1);
	memdev_stall(bed->mems[0], BLOCK_READ, true);
	for (int i = 0; i < NTHREADS; i++) {
		sharers[i] = (struct sharer){ bed, ino, i };
		expect_ok(pthread_create(&threads[i], NULL, write_records, &sharers[i]));
	}
	memdev_await_stalled(bed->mems[0]);
	sleep_ns(10 * NS_PER_MS);
	memdev_stall(bed->mems[0], BLOCK_READ, false);
	for (int i = 0; i < NTHREADS; i++)
		expect_ok(pthread_join(threads[i], NULL));
	bed_remount(bed);
	bed_expect(bed, ino, 0, NRECORDS * RECORD_BYTES, 7);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, random_operations_agree_with_a_model_across_remounts, 0,
			    ARRAY_SIZE(shapes));
	tcase_add_loop_test(tests, a_power_cut_keeps_what_was_synced, 0, ARRAY_SIZE(shapes));
	tcase_add_test(tests, threads_share_a_tight_volume_with_the_timer_and_a_scrub);
	tcase_add_test(tests, threads_that_write_within_the_same_blocks_lose_nothing);
}
