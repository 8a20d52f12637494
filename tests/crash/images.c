/* Migrating, growing and repairing a sample volume, each from a state that a cut in the one before
 * has left. Every state must be clean, and list as the image did. */
#include "tests/crash/images.h"

#include <stdlib.h>
#include <string.h>

#include "common/crypto/secret.h"
#include "fs/core/open.h"
#include "mkfs/fsck/fsck.h"
#include "tests/unit/keys.h"
#include "tests/unit/sample.h"
#include "tests/unit/unit.h"

#define NIMAGES 3
#define DEPTH 3

struct image {
	struct rig *rig;
	struct fs_key *key;
	char *listing;
};

struct images {
	struct image at[NIMAGES];
	unsigned next;
};

struct trial {
	const struct image *image;
	uint64_t *rng;
	struct rig_tally *requests;
	struct images_tally *tally;
	struct diag *diag;
};

enum action {
	MOUNT,
	RESIZE,
	REPAIR
};

static int open_volume(const struct image *image, struct rig *rig, bool read_only, struct fs **fs,
		       struct diag *diag)
{
	struct fs_options options = { .read_only = read_only,
				      .cache_bytes = FS_MIN_CACHE_BYTES,
				      .key = image->key };

	return fs_open(rig->devs, rig->ndevs, &options, fs, diag);
}

static char *list(const struct image *image, struct rig *rig, struct diag *diag)
{
	struct fs *fs;
	char *listing;

	if (open_volume(image, rig, true, &fs, diag))
		return NULL;
	listing = sample_list(fs, true);
	fs_close(fs);
	return listing;
}

static int load(struct image *image, const char *const *names, const char *passphrase,
		struct diag *diag)
{
	unsigned ndevs = names[1] ? 3 : 1;
	int err = 0;

	image->rig = rig_create(ndevs);
	for (unsigned i = 0; i < ndevs; i++)
		if (!rig_load(image->rig, i, names[i]))
			return diag_set(diag, -ENOENT, "run it from the top of the source tree");
	if (passphrase) {
		struct user_key *user = keys_passphrase(passphrase);

		err = key_unwrap(image->rig->devs, ndevs, user, &image->key, diag);
		secret_free(user);
	}
	image->listing = err ? NULL : list(image, image->rig, diag);
	return image->listing ? 0 : -EUCLEAN;
}

int images_load(struct images **out, struct diag *diag)
{
	static const char *const names[NIMAGES][3] = { { "v1/single" },
						       { "v1/member0", "v1/member1", "v1/meta" },
						       { "v1/encrypted" } };
	int err = 0;

	*out = calloc(1, sizeof(**out));
	if (!*out)
		abort();
	for (unsigned i = 0; i < NIMAGES && !err; i++)
		err = load(&(*out)->at[i], names[i], i == 2 ? "sample passphrase" : NULL, diag);
	return err;
}

void images_free(struct images *images)
{
	for (unsigned i = 0; images && i < NIMAGES && images->at[i].rig; i++) {
		rig_destroy(images->at[i].rig);
		key_free(images->at[i].key);
		free(images->at[i].listing);
	}
	free(images);
}

static void keep_line(void *ctx, const char *line)
{
	diag_format(ctx, "fsck: %s", line);
}

static int run_fsck(struct trial *t, struct rig *rig, bool repair)
{
	struct fsck_options options = { .repair = repair,
					.data = !repair,
					.key = t->image->key,
					.say = keep_line,
					.ctx = t->diag };
	struct fsck_result result;
	int err = fsck_run(rig->devs, rig->ndevs, &options, &result, t->diag);

	return err ?: (repair ? result.nleft : result.nfound) ? -EUCLEAN : 0;
}

static struct disk_label label_of(struct rig *rig, unsigned disk)
{
	struct disk_label label = { 0 };

	label_read(rig->devs[disk], &label, NULL);
	return label;
}

static bool is_migrated(struct rig *rig)
{
	for (unsigned i = 0; i < rig->ndevs; i++) {
		struct disk_label label = label_of(rig, i);

		if (label.version != FORMAT_VERSION || !label_tail(rig->devs[i], &label) ||
		    label_state(rig->devs[i], &label) != LABEL_SOUND)
			return false;
	}
	return true;
}

/* A program that knows only version 1 would mount it, and heed neither tails nor stamps. */
static int check_version_1(struct trial *t, struct rig *rig)
{
	for (unsigned i = 0; i < rig->ndevs; i++)
		if (label_of(rig, i).version != 1)
			return 0;
	for (unsigned i = 0; i < rig->ndevs; i++)
		for (size_t block = STAMP_BLOCK; block < RIG_DEVICE_BLOCKS; block++)
			if (rig->disks[i].now[block] != t->image->rig->disks[i].now[block])
				return diag_set(t->diag, -EUCLEAN,
						"block %zu of disk%u changed under version 1",
						block, i);
	return 0;
}

static int check(struct trial *t, struct rig *rig)
{
	int err = check_version_1(t, rig) ?: run_fsck(t, rig, false);
	char *listing = err ? NULL : list(t->image, rig, t->diag);

	if (!listing)
		return -EUCLEAN;
	if (strcmp(listing, t->image->listing) != 0)
		err = diag_set(t->diag, -EUCLEAN, "its files have changed");
	free(listing);
	return err;
}

static int act(struct trial *t, struct rig *rig, enum action action)
{
	size_t start = rig->nevents;
	struct fs *fs;
	int err;

	if (action == REPAIR) {
		rig_wipe_header(rig, unit_random(t->rng) % rig->ndevs);
		return run_fsck(t, rig, true);
	}
	for (unsigned i = 0; action == RESIZE && i < rig->ndevs; i++)
		rig->devs[i]->size_bytes += (1 + unit_random(t->rng) % 80) * BLOCK_BYTES;
	if (action == RESIZE)
		err = fs_grow(rig->devs, rig->ndevs, t->image->key, NULL, t->diag);
	else
		err = open_volume(t->image, rig, false, &fs, t->diag) ?: fs_close(fs);
	if (!err && !is_migrated(rig) && (action == MOUNT || rig->nevents > start))
		err = diag_set(t->diag, -EUCLEAN, "a device was left without a tail");
	return err;
}

/* A tail is found only at the very end of its device. */
static bool can_be_repaired(struct rig *rig)
{
	for (unsigned i = 0; i < rig->ndevs; i++)
		if (label_of(rig, i).tail_block != last_tail_block(rig->devs[i]))
			return false;
	return is_migrated(rig);
}

/* After a cut in a resize, another resize is what finishes it. */
static int explore(struct trial *t, const struct rig *from, enum action last, unsigned depth)
{
	static const char *const names[] = { "a mount", "a resize", "a repair" };
	struct rig *rig = rig_kill(from, from->nevents);
	bool migrating = !is_migrated(rig) && last == MOUNT;
	enum action action = last == RESIZE || unit_random(t->rng) % 6 == 0 ? RESIZE : MOUNT;
	size_t start = rig->nevents;
	int err;

	if (!start && can_be_repaired(rig) && unit_random(t->rng) % 4)
		action = REPAIR;
	err = act(t, rig, action);
	for (unsigned i = 0; i < (depth == DEPTH ? 4U : 1U) && !err; i++) {
		size_t clock = start + unit_random(t->rng) % (rig->nevents - start + 1);
		struct rig *cut = rig_cut(rig, clock, t->rng, t->requests);

		t->tally->nstates++;
		t->tally->nmigrating += action == MOUNT && migrating;
		t->tally->nresizing += action == RESIZE;
		t->tally->nrepairing += action == REPAIR;
		err = (action == REPAIR ? run_fsck(t, cut, true) : 0) ?: check(t, cut);
		if (!err && depth > 1)
			err = explore(t, cut, action == REPAIR ? last : action, depth - 1);
		if (err)
			diag_format(t->diag, "power cut after request %zu of %s: %s", clock,
				    names[action], t->diag->text);
		rig_destroy(cut);
	}
	rig_destroy(rig);
	return err;
}

int images_try(struct images *images, uint64_t *rng, struct rig_tally *requests,
	       struct images_tally *tally, struct diag *diag)
{
	struct trial t = { &images->at[images->next++ % NIMAGES], rng, requests, tally, diag };

	return explore(&t, t.image->rig, MOUNT, DEPTH);
}
