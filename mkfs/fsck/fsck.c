/* Rounds of checking and repairing. */
#include <string.h>

#include "fs/core/volume/owner.h"
#include "mkfs/fsck/checker.h"

#define MAX_ROUNDS 32 /* each stage takes a few at most */

/* A repair reads the data last, when the metadata is sound and files have their final names. */
static int check(struct checker *ck, struct fsck_result *result)
{
	const struct fsck_options *options = ck->options;
	uint64_t nbefore;
	int err = check_headers(ck) ?: check_items(ck) ?: check_names(ck);

	err = err ?: check_overlaps(ck) ?: check_space(ck);
	nbefore = ck->nproblems;
	if (!ck->quiet)
		result->nfound = nbefore;
	if (!err && options->data && !(options->repair && ck->nproblems)) {
		ck->quiet = false;
		err = check_data(ck);
	}
	result->nfound += ck->nproblems - nbefore + ck->nrecomputed_files;
	result->nleft = ck->nproblems + ck->ndamaged_files;
	result->ndamaged_files = ck->ndamaged_files;
	result->ninodes = ck->ninodes;
	result->used_bytes = ck->used.count * BLOCK_BYTES;
	result->verified_bytes = ck->verified_bytes;
	return err;
}

static int explain(const struct checker *ck, int err, const char *verb, struct diag *diag)
{
	const char *cause = *ck->detail.text && err != -ENOMEM ? ck->detail.text : strerror(-err);

	if (err == -ENOSPC)
		cause = "it has too little free space; mount it read-only and copy the files off";
	return diag_set(diag, err, "%s: cannot %s the volume: %s", ck->devs[0]->name, verb, cause);
}

/* Returns 1 if it changed the volume, which must then be checked again. */
static int run_round(struct checker *ck, bool may_repair, struct fsck_result *result,
		     struct diag *diag)
{
	int err = checker_open(ck, false, diag);

	if (err)
		return err;
	err = check(ck, result);
	if (err)
		return explain(ck, err, "check", diag);
	if (!may_repair || !(ck->nproblems || ck->headers_wrong))
		return 0;
	err = repair(ck);
	return err ? explain(ck, err, "repair", diag) : ck->nproblems != 0;
}

int fsck_run(struct block_dev *const *devs, size_t ndevs, const struct fsck_options *options,
	     struct fsck_result *result, struct diag *diag)
{
	struct owner_options owner_options = { .take_over = options->take_over };
	struct volume vol = { 0 };
	int again = owner_open(&vol, devs, ndevs, options->repair, &owner_options, diag);

	*result = (struct fsck_result){ 0 };
	if (!again && options->take_over)
		again = owner_claim(vol.owner, diag);
	again = again ?: 1;
	for (unsigned round = 0; again > 0; round++) {
		struct checker ck = {
			.options = options,
			.devs = devs,
			.ndevs = ndevs,
			.owner = vol.owner,
			.quiet = round != 0,
			.stage = STAGE_NONE,
		};

		again = run_round(&ck, options->repair && round < MAX_ROUNDS, result, diag);
		checker_destroy(&ck);
	}
	owner_release(vol.owner);
	owner_free(vol.owner);
	result->nfound = MAX(result->nfound + result->ndamaged_files, result->nleft);
	return again;
}
