/* Tells a profiler where a benchmark's timed parts are, by the protocol of perf's --control option.
 * PERF_CTL_FD and PERF_ACK_FD name the two descriptors. Without them nothing happens. */
#ifndef COMMON_PERF_MARK_H
#define COMMON_PERF_MARK_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Call it before the clock starts, and after the clock stops. Returns whether anyone listened. */
static inline bool perf_mark(bool timed)
{
	const char *control = getenv("PERF_CTL_FD"), *ack = getenv("PERF_ACK_FD");
	const char *word = timed ? "enable\n" : "disable\n";
	char answer[8];

	return control && ack && write((int)strtol(control, NULL, 10), word, strlen(word)) > 0 &&
	       read((int)strtol(ack, NULL, 10), answer, sizeof(answer)) > 0;
}

#endif
