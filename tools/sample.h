/* One reading of a mounted volume's counters. */
#ifndef TOOLS_SAMPLE_H
#define TOOLS_SAMPLE_H

#include <jansson.h>

#include "driver/proto/stats_ioctl.h"

struct sample_rows {
	struct stats_row *rows;
	size_t count;
};

struct sample {
	uint64_t time_ns;
	struct stats_volume volume;
	struct sample_rows scopes[STATS_QUEUES + 1]; /* no file's row for a directory */
};

/* -ENOTTY if `fd` is not on a gpunvme volume, and -EPROTONOSUPPORT if its daemon has other
 * counters. Free the sample whatever happens. */
int sample_take(int fd, struct sample *sample);
void sample_free(struct sample *sample);

/* Says why a sample could not be taken, and returns the exit status. */
int sample_fail(const char *path, int err);

/* Adds the counters to a report. With `earlier`, they are what has happened since. */
void sample_add_json(json_t *report, const struct sample *sample, const struct sample *earlier);

/* The same as a table. With `earlier`, it shows rates. It stops after `most_rows`. */
void sample_print(const struct sample *sample, const struct sample *earlier, size_t most_rows);

#endif
