/* gpunvme top: a volume's counters, interval by interval. */
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/diag.h"
#include "common/util.h"
#include "tools/commands.h"
#include "tools/json.h"
#include "tools/sample.h"

#define CLEAR_SCREEN "\033[H\033[J"
#define HEADING_ROWS 4

struct top {
	const char *path;
	bool as_json;
	double seconds;
	unsigned long long count; /* 0 for no end */
};

static int take_option(int option, void *ctx)
{
	struct top *top = ctx;
	char *end;

	if (option == 'j') {
		top->as_json = true;
		return 0;
	}
	if (option == 'i') {
		top->seconds = strtod(optarg, &end);
		if (*end || !(top->seconds >= 0.01 && top->seconds <= 86400))
			return command_fail(
				EXIT_USAGE,
				"top: --interval: '%s' is not a number of seconds from 0.01 to 86400",
				optarg);
		return 0;
	}
	top->count = strtoull(optarg, &end, 10);
	if (*end || !top->count || top->count > INT64_MAX)
		return command_fail(EXIT_USAGE, "top: --count: '%s' is not a whole number above 0",
				    optarg);
	return 0;
}

/* If it leaves the path NULL, the command is over, with the status returned. */
static int parse(int argc, char **argv, struct top *top)
{
	static const struct option options[] = {
		{ "interval", required_argument, NULL, 'i' },
		{ "count", required_argument, NULL, 'c' },
		{ "json", no_argument, NULL, 'j' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	static const struct command_syntax syntax = { options, "mount or file", take_option };

	return command_parse(argc, argv, &syntax, top, &top->path);
}

static void show_json(const struct sample *sample, const struct sample *earlier)
{
	json_t *report = json_object();

	json_set_count(report, "interval_ns", sample->time_ns - earlier->time_ns);
	sample_add_json(report, sample, earlier);
	json_dumpf(report, stdout, JSON_COMPACT);
	json_decref(report);
}

static void show_table(const struct top *top, const struct sample *sample,
		       const struct sample *earlier)
{
	const struct gnv_volume_stats *held = &sample->volume.held;
	size_t most_rows = SIZE_MAX;
	struct winsize screen;
	struct diag name;

	if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen)) {
		fputs(CLEAR_SCREEN, stdout);
		most_rows = screen.ws_row > HEADING_ROWS ? (size_t)screen.ws_row - HEADING_ROWS
							 : most_rows;
	}
	printf("%s, each second; processes %" PRIu64 ", queues %" PRIu64 ", leases %" PRIu64 "\n",
	       diag_escape(name.text, sizeof(name.text), top->path), held->connections,
	       held->queues, held->leases);
	sample_print(sample, earlier, most_rows);
}

/* It holds nothing open in between, which would keep the volume from being unmounted. */
static int take(const struct top *top, struct sample *sample)
{
	int err, fd = command_open(top->path);

	*sample = (struct sample){ 0 };
	if (fd < 0)
		return EXIT_FAILURE;
	err = sample_take(fd, sample);
	close(fd);
	return err ? sample_fail(top->path, err) : 0;
}

int command_top(int argc, char **argv)
{
	struct top top = { .seconds = 1 };
	struct sample earlier, sample;
	int status = parse(argc, argv, &top);

	if (!top.path)
		return status;
	status = take(&top, &earlier);
	for (unsigned long long i = 0; !status && (!top.count || i < top.count) && !fflush(stdout);
	     i++) {
		sleep_ns((uint64_t)(top.seconds * (double)NS_PER_S));
		status = take(&top, &sample);
		if (!status && top.as_json)
			show_json(&sample, &earlier);
		else if (!status)
			show_table(&top, &sample, &earlier);
		if (!status)
			putchar('\n');
		sample_free(&earlier);
		earlier = sample;
	}
	sample_free(&earlier);
	return status;
}
