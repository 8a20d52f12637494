/* One writer among hosts that share a device. Each host has its own device over the same bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/core/open.h"
#include "fs/core/volume/host.h"
#include "fs/core/volume/owner.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "owner";

#define QUICK_BEAT_MS 20
#define RACE_REQUESTS 5 /* of one claim */

/* Closed, on a device that says that it is shared. */
static struct bed *first_host(uint32_t beat_ms)
{
	struct bed *bed = bed_simple(16 * MIB);

	bed_file(bed, "f", 5000, 1);
	bed_close(bed);
	bed->devs[0]->shared = true;
	bed->options.beat_ms = beat_ms;
	return bed;
}

static struct bed *second_host(const struct bed *first)
{
	struct bed *bed = calloc(1, sizeof(*bed));

	ck_assert_ptr_nonnull(bed);
	bed->options = first->options;
	bed->options.log_ctx = bed;
	bed->mems[0] = memdev_create("far", 16 * MIB, 0);
	bed->mems[0]->bytes = first->mems[0]->bytes;
	bed->devs[bed->ndevs++] = &bed->mems[0]->dev;
	bed->devs[0]->shared = first->devs[0]->shared;
	return bed;
}

static void destroy_both(struct bed *first, struct bed *second)
{
	if (second->fs)
		fs_free(second->fs);
	second->fs = NULL;
	second->mems[0]->bytes = NULL;
	second->mems[0]->mapped_bytes = 0;
	bed_destroy(second);
	bed_destroy(first);
}

START_TEST(whoever_comes_beside_a_live_writer_is_refused_and_told_who_it_is)
{
	struct bed *bed = first_host(0), *far = second_host(bed);
	struct diag diag = { "" }, who;
	char host[72] = "";
	int err;

	bed_open(bed);
	far->options.read_only = _i == 1;
	if (_i <= 1)
		err = fs_open(far->devs, 1, &far->options, &far->fs, &diag);
	else if (_i == 2)
		err = fs_check_unowned(far->devs[0], &diag);
	else
		err = fsck_run(far->devs, 1,
			       &(struct fsck_options){ .repair = true, .take_over = true },
			       &(struct fsck_result){ 0 }, &diag);
	expect_eq(err, -EBUSY);
	gethostname(host, sizeof(host) - 1);
	diag_format(&who, "far: is in use by test_owner (process %d) on host %s;", getpid(), host);
	expect_text(diag.text, who.text);
	expect_eq(bed_nchanges(far), 0);
	bed_file(bed, "g", 5000, 2);
	bed_close(bed);
	bed_open(far);
	bed_expect(far, bed_find(far, FS_ROOT_INO, "g"), 0, 5000, 2);
	destroy_both(bed, far);
}
END_TEST

/* A watch would take five minutes. */
START_TEST(a_writer_that_died_on_this_host_is_not_waited_for)
{
	struct bed *bed = first_host(MAX_BEAT_MS), *far = second_host(bed);

	bed_open(bed);
	bed_crash(bed);
	for (uint64_t block = CLAIM_BLOCK; block <= OWNER_BLOCK; block++) {
		struct disk_owner *record = (void *)(bed->mems[0]->bytes + block * BLOCK_BYTES);

		if (_i == 1)
			record->pid = INT32_MAX; /* which no process has */
		if (_i == 2) {
			record->boot[0] ^= 1;
			record->time_sec = 1;
		}
		seal_set(&record->seal, OWNER_MAGIC, sizeof(*record));
	}
	bed_open(_i ? far : bed);
	destroy_both(bed, far);
}
END_TEST

/* It has our machine's ID and name, and another boot, but it has written since we booted. */
START_TEST(a_live_clone_of_this_machine_is_not_taken_for_our_last_boot)
{
	struct disk_owner self, clone;
	struct bed *bed = first_host(0);

	host_describe(bed->devs[0], &self);
	clone = self;
	clone.boot[0] ^= 1;
	clone.time_sec = time(NULL);
	expect_eq(host_judge(&self, &clone), VERDICT_WATCH);
	clone.time_sec = 1;
	expect_eq(host_judge(&self, &clone), VERDICT_GONE);
	clone.machine[0] ^= 1;
	expect_eq(host_judge(&self, &clone), VERDICT_WATCH);
	bed_destroy(bed);
}
END_TEST

/* The first host is stuck in a read of the records, while the second mounts or, with _i, formats.
 */
START_TEST(a_writer_that_was_stopped_and_lost_the_volume_writes_nothing_more)
{
	struct bed *bed = first_host(QUICK_BEAT_MS), *far = second_host(bed);
	uint64_t ino, nchanges;

	bed_open(bed);
	ino = bed_file(bed, "unsynced", 5000, 2);
	memdev_stall(bed->mems[0], BLOCK_READ, true);
	memdev_await_stalled(bed->mems[0]);
	nchanges = bed_nchanges(bed);
	if (_i) {
		expect_ok(fs_check_unowned(far->devs[0], NULL));
		expect_ok(fs_format(far->devs, 1,
				    &(struct fs_format_options){ .key = far->options.key }, NULL,
				    NULL));
	} else {
		bed_open(far);
		bed_file(far, "theirs", MIB, 3);
		bed_close(far);
	}
	memdev_stall(bed->mems[0], BLOCK_READ, false);
	expect_eq(fs_write(bed->fs, ino, "x", 1, 0), -EIO);
	expect_eq(fs_sync(bed->fs), -EIO);
	expect_eq(fs_close(bed->fs), -EIO);
	bed->fs = NULL;
	expect_text(bed->log, "has taken the volume");
	expect_eq(bed_nchanges(bed), nchanges);
	expect_clean(far);
	destroy_both(bed, far);
}
END_TEST

START_TEST(a_writer_that_was_stopped_goes_on_if_nobody_came)
{
	struct bed *bed = first_host(QUICK_BEAT_MS);

	bed_open(bed);
	memdev_stall(bed->mems[0], BLOCK_READ, true);
	memdev_await_stalled(bed->mems[0]);
	sleep_ns(NS_PER_MS * 10 * QUICK_BEAT_MS);
	memdev_stall(bed->mems[0], BLOCK_READ, false);
	bed_file(bed, "g", MIB, 2);
	bed_finish(bed);
}
END_TEST

static void note_inode(void *ctx, uint64_t ino)
{
	*(_Atomic uint64_t *)ctx |= UINT64_C(1) << ino;
}

static void note_stale(void *ctx)
{
	*(_Atomic uint64_t *)ctx |= 1;
}

START_TEST(a_reader_fails_from_the_moment_that_a_writer_has_mounted)
{
	struct bed *bed = first_host(0), *far = second_host(bed);
	_Atomic uint64_t recalled = 0;
	struct lease *lease;
	struct stat st;
	char byte;

	bed->options.read_only = true;
	bed_open(bed);
	fs_set_invalidate(bed->fs, note_inode, &recalled);
	expect_ok(fs_lookup(bed->fs, FS_ROOT_INO, "f", &st));
	expect_ok(lease_take(bed->fs, st.st_ino, 0, 1, note_stale, &recalled, &lease));
	bed_open(far);
	expect_eq(fs_read(bed->fs, st.st_ino, &byte, 1, 0), -EIO);
	expect_eq(fs_getattr(bed->fs, FS_ROOT_INO, &st), -EIO);
	while (recalled != 7) /* the lease, the root and the file */
		sleep_ns(NS_PER_MS);
	bed_close(far);
	expect_eq(fs_lookup(bed->fs, FS_ROOT_INO, "f", &st), -EIO);
	lease_put(bed->fs, lease);
	destroy_both(bed, far);
}
END_TEST

/* Two claims, whose requests take turns as the bits of `order` say. */
struct race {
	pthread_mutex_t lock;
	pthread_cond_t moved;
	unsigned order;
	bool running[2];
};

struct racer {
	struct block_dev dev;
	struct block_dev *inner;
	struct race *race;
	unsigned side;
	struct volume vol;
	int result;
};

static void submit_in_turn(struct block_dev *dev, struct block_req *req)
{
	struct racer *racer = container_of(dev, struct racer, dev);
	struct race *race = racer->race;

	pthread_mutex_lock(&race->lock);
	while (race->running[!racer->side] && race->order % 2 != racer->side)
		pthread_cond_wait(&race->moved, &race->lock);
	racer->inner->ops->submit(racer->inner, req);
	race->order >>= race->running[racer->side];
	pthread_cond_broadcast(&race->moved);
	pthread_mutex_unlock(&race->lock);
}

static void *claim(void *arg)
{
	struct racer *racer = arg;

	racer->result = owner_claim(racer->vol.owner, NULL);
	pthread_mutex_lock(&racer->race->lock);
	racer->race->running[racer->side] = false;
	pthread_cond_broadcast(&racer->race->moved);
	pthread_mutex_unlock(&racer->race->lock);
	return NULL;
}

static unsigned count_winners(struct bed *bed, unsigned order)
{
	static const struct block_ops ops = { .submit = submit_in_turn };
	struct race race = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, order, { 0 } };
	struct racer racers[2];
	pthread_t thread;

	for (unsigned i = 0; i < 2; i++) {
		struct block_dev *dev = &racers[i].dev;

		racers[i] = (struct racer){ *bed->devs[0], bed->devs[0], &race, .side = i };
		dev->ops = &ops;
		expect_ok(owner_open(&racers[i].vol, &dev, 1, true, &(struct owner_options){ 0 },
				     NULL));
	}
	race.running[0] = race.running[1] = true;
	expect_ok(pthread_create(&thread, NULL, claim, &racers[1]));
	claim(&racers[0]);
	expect_ok(pthread_join(thread, NULL));
	for (unsigned i = 0; i < 2; i++) {
		expect(!racers[i].result || racers[i].result == -EBUSY);
		owner_free(racers[i].vol.owner);
	}
	return !racers[0].result + !racers[1].result;
}

START_TEST(in_no_order_of_their_requests_do_two_claims_both_win)
{
	struct bed *bed = bed_simple(16 * MIB);
	unsigned nwon = 0;

	bed_close(bed);
	for (unsigned order = 0; order < 1U << 2 * RACE_REQUESTS; order++) {
		unsigned nwinners;

		if (__builtin_popcount(order) != RACE_REQUESTS)
			continue;
		nwinners = count_winners(bed, order);
		expect(nwinners <= 1);
		nwon += nwinners;
	}
	expect(nwon > 100);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, whoever_comes_beside_a_live_writer_is_refused_and_told_who_it_is,
			    0, 4);
	tcase_add_loop_test(tests, a_writer_that_died_on_this_host_is_not_waited_for, 0, 3);
	tcase_add_test(tests, a_live_clone_of_this_machine_is_not_taken_for_our_last_boot);
	tcase_add_loop_test(
		tests, a_writer_that_was_stopped_and_lost_the_volume_writes_nothing_more, 0, 2);
	tcase_add_test(tests, a_writer_that_was_stopped_goes_on_if_nobody_came);
	tcase_add_test(tests, a_reader_fails_from_the_moment_that_a_writer_has_mounted);
	tcase_add_test(tests, in_no_order_of_their_requests_do_two_claims_both_win);
}
