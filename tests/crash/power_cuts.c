/* The power-cut tester. It records workloads, cuts the power at seeded moments, and for each state
 * runs fsck, opens the volume, and compares it with the history. From some states it goes on
 * working, and cuts the power again. */
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/core/names/inode.h"
#include "fs/core/open.h"
#include "mkfs/fsck/fsck.h"
#include "tests/crash/images.h"
#include "tests/crash/workload.h"
#include "tests/unit/keys.h"
#include "tests/unit/unit.h"

#define WORKLOAD_STEPS 150
#define LEAP_STEP 100 /* in every third workload */
#define CUTS_PER_WORKLOAD 60
#define MIXTURES_PER_WORKLOAD 6
#define RECOVERY_STEPS 6
#define CUTS_PER_RECOVERY 3

static const char usage[] =
	"usage: power_cuts [--states N] [--seed N] [--skip-flush before-record|after-record]\n"
	"With --skip-flush the devices skip that flush, and success is finding a bad state.\n";

struct tester {
	uint64_t rng;
	enum rig_lie lie;
	uint64_t goal;
	struct diag diag;

	uint64_t nworkloads, nstates;
	uint64_t nsecond, nafter_kill, norphaned, ntruncating, npartial, nrolled_back;
	uint64_t ngrowing, nleaping, nrelabelling, nrestored, nmixed, nrefused;
	struct rig_tally tally;
	struct images *images;
	struct images_tally on_images;
};

/* What was recorded, and from when on the power may be cut. */
struct recording {
	struct rig *rig;
	struct history *history;
	size_t first_clock;
	bool is_recovery, follows_kill;
	uint64_t last_ino; /* the highest that had been given out before */
	size_t leap_step;  /* the one that adds a group, or 0 */
};

static uint64_t below(struct tester *t, uint64_t limit)
{
	return unit_random(&t->rng) % limit;
}

static void keep_line(void *ctx, const char *line)
{
	diag_format(ctx, "%s", line);
}

static int run_fsck(struct tester *t, struct rig *rig, bool repair)
{
	struct diag last = { "" };
	struct fsck_options options = { .repair = repair,
					.data = !repair,
					.key = keys_for_volume(),
					.say = keep_line,
					.ctx = &last };
	struct fsck_result result;
	int err = fsck_run(rig->devs, rig->ndevs, &options, &result, &last);

	if (err || (repair ? result.nleft : result.nfound))
		return diag_set(&t->diag, err ?: -EUCLEAN, "fsck: %s", last.text);
	return 0;
}

/* A timer of a millisecond makes commits run alongside the operations. */
static int open_volume(struct tester *t, struct rig *rig, bool read_only, struct fs **fs)
{
	struct fs_options options = {
		.read_only = read_only,
		.cache_bytes = FS_MIN_CACHE_BYTES,
		.commit_ms = below(t, 3) ? UINT32_MAX : 1,
		.key = keys_for_volume(),
	};

	return fs_open(rig->devs, rig->ndevs, &options, fs, &t->diag);
}

static void count_orphans(struct tester *t, struct fs *fs)
{
	struct key key = { 0, ITEM_ORPHAN, 0 };
	bool unlinked = false, truncating = false;
	struct inode inode;
	struct item item;

	fs_lock(fs);
	for (; !btree_seek(&fs->tree, key, &item) && !item.key.ino; key = key_next(item.key))
		if (!inode_read(fs, item.key.offset, &inode))
			*(inode.disk.nlink ? &truncating : &unlinked) = true;
	fs_unlock(fs);
	t->norphaned += unlinked;
	t->ntruncating += truncating;
}

struct moment {
	const struct history *history;
	size_t clock;
};

/* Nearly every file is as it was after a recent step. */
static const char *find_in_history(const void *ctx, uint64_t ino, struct blob data)
{
	const struct moment *moment = ctx;

	for (size_t i = moment->history->nsteps; data.len_bytes && i--;) {
		const struct step *step = &moment->history->steps[i];
		const struct model_node *node =
			step->began <= moment->clock ? model_node(&step->after, ino) : NULL;

		if (node && blob_equal(node->data, data))
			return node->data.bytes;
	}
	return NULL;
}

/* The label must be the last that was set, or if that change was cut short, the one before. */
static int check_label(struct tester *t, struct moment moment, const char *label)
{
	const struct step *first = moment.history->steps, *step = first;
	bool is_cut;

	while (step + 1 < first + moment.history->nsteps && step[1].began <= moment.clock)
		step++;
	is_cut = step > first && step->ended > moment.clock;
	t->ngrowing += is_cut && !strcmp(step->what, "grow");
	t->nleaping += is_cut && !strcmp(step->what, "leap");
	t->nrelabelling += is_cut && !strcmp(step->what, "label");
	if (!strcmp(label, step->label) || (is_cut && !strcmp(label, step[-1].label)))
		return 0;
	return diag_set(&t->diag, -EUCLEAN, "its label is '%s', not '%s'", label, step->label);
}

static bool labels_agree(const struct volume *vol)
{
	struct disk_label label;

	for (unsigned i = 0; i < vol->ndevs; i++)
		if (label_read(vol->devs[i], &label, NULL) < 0 ||
		    strcmp(label.name, vol->label.name) != 0)
			return false;
	return true;
}

static int read_volume(struct tester *t, struct rig *rig, struct moment moment, struct model *found)
{
	struct fs *fs;
	int err = open_volume(t, rig, true, &fs);

	if (err)
		return err;
	count_orphans(t, fs);
	err = model_read(found, fs, rig, find_in_history, &moment);
	err = err ? diag_set(&t->diag, err, "reading the files: %s", strerror(-err))
		  : check_label(t, moment, fs->vol.label.name);
	fs_close(fs);
	return err;
}

static bool is_partial(const struct model *found, const struct step *step)
{
	const struct model_node *file =
		step->partial_ino ? model_node(found, step->partial_ino) : NULL;

	return file && model_equal(found, &step->after, file->ino) &&
	       blob_between(file->data, model_node(&step[-1].after, file->ino)->data,
			    model_node(&step->after, file->ino)->data);
}

/* The volume must be as it was after some step, or within a write, and no earlier than promised. */
static int compare(struct tester *t, const struct history *history, size_t clock,
		   const struct model *found)
{
	size_t promised = 0, last = 0;

	for (size_t i = 0; i < history->nsteps && history->steps[i].began <= clock; i++) {
		last = i;
		if (history->steps[i].ended <= clock)
			promised = history->steps[i].promised;
	}
	for (size_t i = last + 1; i--;) {
		bool whole = model_equal(found, &history->steps[i].after, 0);

		if (!whole && !(i && is_partial(found, &history->steps[i]) &&
				!model_equal(found, &history->steps[i - 1].after, 0)))
			continue;
		if (i < promised + !whole)
			return diag_set(&t->diag, -EUCLEAN,
					"it is as of step %zu, but step %zu (%s) had been synced",
					i, promised, history->steps[promised].what);
		t->npartial += !whole;
		t->nrolled_back += i < last;
		return 0;
	}
	return diag_set(&t->diag, -EUCLEAN, "it matches no step up to %zu (%s)", last,
			history->steps[last].what);
}

/* The moment by which every device has been flushed since `clock`. */
static size_t find_flushed(struct rig *rig, size_t clock)
{
	unsigned waiting = (1U << rig->ndevs) - 1;

	for (; waiting && clock < rig->nevents; clock++)
		if (rig->events[clock].op == BLOCK_FLUSH)
			waiting &= ~(1U << rig->events[clock].disk);
	return clock;
}

static uint64_t find_last_ino(const struct history *history, size_t clock)
{
	uint64_t last = 0;

	for (size_t i = 0; i < history->nsteps && history->steps[i].ended <= clock; i++)
		for (size_t j = 0; j < MODEL_NODES; j++)
			last = MAX(last, history->steps[i].after.nodes[j].ino);
	return last;
}

/* Opens the volume, which holds `start`, and works on it. */
static int record(struct tester *t, struct recording *recording, const struct model *start)
{
	struct fs *fs;
	size_t opened;
	int err = open_volume(t, recording->rig, false, &fs);

	if (err)
		return err;
	if (fs->next_ino <= recording->last_ino)
		err = diag_set(&t->diag, -EUCLEAN, "inode number %" PRIu64 " would be used again",
			       fs->next_ino);
	else if (!labels_agree(&fs->vol))
		err = diag_set(&t->diag, -EUCLEAN,
			       "a writer has left the devices with different labels");
	if (err) {
		fs_close(fs);
		return err;
	}
	opened = rig_clock(recording->rig);
	recording->history = workload_run(fs, recording->rig, start,
					  recording->is_recovery ? RECOVERY_STEPS : WORKLOAD_STEPS,
					  recording->leap_step, &t->rng, &t->diag);
	if (!recording->history)
		return -EUCLEAN;
	recording->history->steps[0].ended = opened;
	if (recording->follows_kill) /* until then, a cut could still undo what was found */
		recording->first_clock =
			MIN(opened, find_flushed(recording->rig, recording->first_clock));
	return 0;
}

/* A step is drawn first, so that one with many commits does not crowd out the rest. The moments
 * just before a flush have the most at stake. */
static size_t pick_clock(struct tester *t, const struct recording *recording)
{
	const struct rig *rig = recording->rig;
	const struct history *history = recording->history;
	size_t clock = recording->first_clock + below(t, rig->nevents - recording->first_clock + 1);
	const struct step *step = &history->steps[1 + below(t, history->nsteps - 1)];
	bool in_leap = recording->leap_step && !below(t, 4);

	if (in_leap)
		step = &history->steps[recording->leap_step];
	if (in_leap || below(t, 2))
		clock = step->began + below(t, step->ended - step->began + 1);
	if (below(t, 2))
		while (clock < rig->nevents && rig->events[clock].op != BLOCK_FLUSH)
			clock++;
	return MAX(clock, recording->first_clock);
}

static int try_cuts(struct tester *t, const struct recording *recording, unsigned ncuts);

static int recover(struct tester *t, struct rig *rig, const struct model *found, bool killed,
		   uint64_t last_ino)
{
	struct recording recording = { rig, NULL, rig_clock(rig), true, killed, last_ino, 0 };
	int err = record(t, &recording, found) ?: try_cuts(t, &recording, CUTS_PER_RECOVERY);

	free(recording.history);
	return err;
}

/* With one device as it was earlier, the volume must be refused, or else be sound. */
static int try_mixture(struct tester *t, const struct recording *recording)
{
	size_t clock = pick_clock(t, recording), earlier = pick_clock(t, recording);
	unsigned disk = below(t, recording->rig->ndevs);
	struct rig *rig, *old;
	int err;

	if (below(t, 2))
		earlier = clock - below(t, MIN(clock - recording->first_clock, 60) + 1);
	rig = rig_kill(recording->rig, MAX(clock, earlier));
	old = rig_kill(recording->rig, MIN(clock, earlier));
	rig->devs[disk] = old->devs[disk];
	err = run_fsck(t, rig, false);
	t->nmixed++;
	t->nrefused += err == -ESTALE;
	rig_destroy(old);
	rig_destroy(rig);
	if (!err || err == -ESTALE)
		return 0;
	return diag_set(&t->diag, err, "disk%u as after request %zu, and the rest after %zu: %s",
			disk, MIN(clock, earlier), MAX(clock, earlier), t->diag.text);
}

/* A device that has grown has no tail at its end until the volume has moved it there. */
static int lose_a_header(struct tester *t, struct rig *rig)
{
	unsigned disk = below(t, rig->ndevs);
	struct block_dev *dev = rig->devs[disk];
	struct disk_label label;

	if (label_read(dev, &label, NULL) > 0 && (label_tail(dev, &label) != last_tail_block(dev) ||
						  label_state(dev, &label) != LABEL_SOUND))
		return 0;
	rig_wipe_header(rig, disk);
	t->nrestored++;
	return run_fsck(t, rig, true);
}

static int try_state(struct tester *t, const struct recording *recording)
{
	size_t clock = pick_clock(t, recording);
	bool killed = !recording->is_recovery && !below(t, 10);
	struct rig *rig = killed ? rig_kill(recording->rig, clock)
				 : rig_cut(recording->rig, clock, &t->rng, &t->tally);
	struct model found;
	int err = killed || recording->is_recovery || below(t, 20) ? 0 : lose_a_header(t, rig);

	err = err ?: run_fsck(t, rig, false) ?: read_volume(t, rig, (struct moment){ recording->history, clock }, &found);
	t->nstates += !killed;
	t->nsecond += recording->is_recovery && !recording->follows_kill;
	t->nafter_kill += recording->follows_kill;
	err = err ?: compare(t, recording->history, clock, &found);
	if (!err && !recording->is_recovery && (killed || !below(t, 5)))
		err = recover(t, rig, &found, killed, find_last_ino(recording->history, clock));
	if (err)
		diag_format(&t->diag, "%s after request %zu: %s", killed ? "killed" : "power cut",
			    clock, t->diag.text);
	rig_destroy(rig);
	return err;
}

static int try_cuts(struct tester *t, const struct recording *recording, unsigned ncuts)
{
	int err = 0;

	for (unsigned i = 0; i < ncuts && t->nstates < t->goal && !err; i++)
		err = try_state(t, recording);
	return err;
}

/* In turn: one member; three with a metadata device; one; two without. */
static int try_workload(struct tester *t)
{
	static const unsigned shapes[][2] = { { 1, 0 }, { 3, 1 }, { 1, 0 }, { 2, 0 } };
	const unsigned *shape = shapes[t->nworkloads++ % ARRAY_SIZE(shapes)];
	struct rig *rig = rig_create(shape[0] + shape[1]);
	struct fs_format_options options = {
		.stripe_bytes = 16 * KIB,
		.meta = shape[1] ? rig->devs[shape[0]] : NULL,
		.key = keys_for_volume(),
	};
	struct model empty = { .nodes[0] = { .ino = FS_ROOT_INO, .mode = S_IFDIR | 0755 } };
	int err = fs_format(rig->devs, shape[0], &options, NULL, &t->diag);
	struct recording recording = { .rig = rig, .first_clock = rig_clock(rig) };

	rig->lie = t->lie;
	recording.leap_step = t->nworkloads % 3 == 1 && !t->lie ? LEAP_STEP : 0;
	err = err ?: record(t, &recording, &empty) ?: try_cuts(t, &recording, CUTS_PER_WORKLOAD);
	for (unsigned i = 0; i < MIXTURES_PER_WORKLOAD && rig->ndevs > 1 && !t->lie && !err; i++)
		err = try_mixture(t, &recording);
	free(recording.history);
	rig_destroy(rig);
	return err;
}

static int try_images(struct tester *t)
{
	uint64_t before = t->on_images.nstates;
	int err = images_try(t->images, &t->rng, &t->tally, &t->on_images, &t->diag);

	t->nstates += t->on_images.nstates - before;
	return err;
}

static bool parse(int argc, char **argv, struct tester *t)
{
	static const struct option names[] = {
		{ "states", required_argument, NULL, 'n' },
		{ "seed", required_argument, NULL, 's' },
		{ "skip-flush", required_argument, NULL, 'f' },
		{ 0 },
	};
	int option;

	while ((option = getopt_long(argc, argv, "", names, NULL)) != -1) {
		char *end = optarg;

		if (option == 'n' || option == 's')
			*(option == 'n' ? &t->goal : &t->rng) = strtoull(optarg, &end, 10);
		else if (option == 'f' && strcmp(optarg, "before-record") == 0)
			t->lie = RIG_SKIPS_FLUSH_BEFORE_RECORD;
		else if (option == 'f' && strcmp(optarg, "after-record") == 0)
			t->lie = RIG_SKIPS_FLUSH_AFTER_RECORD;
		else
			return false;
		if (option != 'f' && (end == optarg || *end))
			return false;
	}
	return optind == argc && t->goal;
}

/* Returns whether every kind of state came up, as it must in a run of some length. */
static bool summarize(const struct tester *t)
{
	const struct {
		const char *what;
		uint64_t count;
	} rows[] = {
		{ "power-cut states, all sound", t->nstates },
		{ "workloads", t->nworkloads },
		{ "cuts during or after the recovery from another", t->nsecond },
		{ "cuts during or after the recovery from a kill", t->nafter_kill },
		{ "states that had lost steps which were not synced", t->nrolled_back },
		{ "states within a write or an fallocate", t->npartial },
		{ "states with an unlinked inode to reclaim", t->norphaned },
		{ "states with a truncate to finish", t->ntruncating },
		{ "states that then lost a first MiB, and were repaired", t->nrestored },
		{ "cuts in the growth of a volume that was in use", t->ngrowing },
		{ "cuts in such growth that added a group", t->nleaping },
		{ "cuts in a change of label", t->nrelabelling },
		{ "cuts in the migration of a version 1 image", t->on_images.nmigrating },
		{ "cuts in a resize", t->on_images.nresizing },
		{ "cuts in the repair of a lost first MiB", t->on_images.nrepairing },
		{ "volumes with one device from earlier, not counted above", t->nmixed },
		{ "of those refused; the rest were sound", t->nrefused },
		{ "unflushed requests kept", t->tally.nkept },
		{ "unflushed requests lost", t->tally.nlost },
		{ "unflushed requests torn", t->tally.ntorn },
	};
	bool complete = true;

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		printf("%8" PRIu64 " %s\n", rows[i].count, rows[i].what);
		complete &= rows[i].count != 0;
	}
	return complete || t->goal < 1000;
}

int main(int argc, char **argv)
{
	struct tester t = { .rng = 1, .goal = 1000 };
	int err = 0;

	if (!parse(argc, argv, &t)) {
		fputs(usage, stderr);
		return 2;
	}
	/* Or most of the time goes to faulting in the memory that the last state gave back. */
	mallopt(M_MMAP_THRESHOLD, 32 * MIB);
	mallopt(M_TRIM_THRESHOLD, GIB);
	if (!t.lie)
		err = images_load(&t.images, &t.diag);
	while (t.nstates < t.goal && !err)
		err = try_workload(&t) ?: t.lie ? 0 : try_images(&t);
	images_free(t.images);
	if (err)
		printf("%s state %" PRIu64 ", in workload %" PRIu64 ": %s\n",
		       t.lie ? "the skipped flush was caught at" : "FAILED at", t.nstates,
		       t.nworkloads, t.diag.text);
	else if (t.lie)
		puts("FAILED: the skipped flush went unnoticed");
	if (t.lie)
		return !err;
	return err || !summarize(&t);
}
