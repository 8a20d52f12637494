/* Power cuts in what rewrites the headers, starting from the version 1 images. */
#ifndef TESTS_CRASH_IMAGES_H
#define TESTS_CRASH_IMAGES_H

#include "tests/crash/rig.h"

struct images;

struct images_tally {
	uint64_t nstates, nmigrating, nresizing, nrepairing;
};

int images_load(struct images **out, struct diag *diag);
void images_free(struct images *images); /* it may be NULL */

/* Tries some states of the next image. */
int images_try(struct images *images, uint64_t *rng, struct rig_tally *requests,
	       struct images_tally *tally, struct diag *diag);

#endif
