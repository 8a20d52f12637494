/* A line of progress on standard error, if that is a terminal. */
#ifndef COMMON_PROGRESS_H
#define COMMON_PROGRESS_H

#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "common/util.h"

/* Starts zeroed. */
struct progress {
	uint64_t next_ns;
	bool showing;
};

static inline void progress_show(struct progress *progress, const char *stage, uint64_t done,
				 uint64_t total)
{
	if (!total || now_ns() < progress->next_ns)
		return;
	progress->next_ns = now_ns() + 100 * NS_PER_MS;
	progress->showing = isatty(STDERR_FILENO);
	if (progress->showing)
		fprintf(stderr, "\r\033[K%s: %.0f%%", stage,
			100.0 * (double)MIN(done, total) / (double)total);
}

/* Before printing anything else. */
static inline void progress_clear(struct progress *progress)
{
	if (progress->showing)
		fputs("\r\033[K", stderr);
	progress->showing = false;
}

#endif
