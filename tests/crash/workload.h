/* A seeded mixture of operations on an open volume, and the history of what it should hold. */
#ifndef TESTS_CRASH_WORKLOAD_H
#define TESTS_CRASH_WORKLOAD_H

#include "tests/crash/model.h"

struct step {
	char label[FS_LABEL_MAX + 1]; /* after it */
	const char *what;
	size_t began, ended;  /* by the rig's clock */
	size_t promised;      /* once it has ended, the steps up to this one are durable */
	uint64_t partial_ino; /* a write or fallocate may be found in part, in this file */
	struct model after;
};

/* Step 0 is what the volume held when it was opened, and the last is closing it. */
struct history {
	size_t nsteps;
	struct step steps[];
};

/* Runs `nsteps` operations and closes `fs`. Step `leap_step`, unless that is 0, grows the volume by
 * a whole group. The result is for free(); NULL, with `diag` set, means that an operation failed.
 */
struct history *workload_run(struct fs *fs, struct rig *rig, const struct model *start,
			     size_t nsteps, size_t leap_step, uint64_t *rng, struct diag *diag);

#endif
