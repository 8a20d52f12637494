/* gpunvme stat: a file's path and extents, and its volume's settings and counters. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"
#include "tools/commands.h"
#include "tools/json.h"
#include "tools/prometheus.h"
#include "tools/sample.h"

#define EXTENTS_SHOWN 16 /* to people */

/* What a program that opened the file now would get. */
static int describe_file(json_t *report, const char *path)
{
	struct gnv_settings settings = { .size = sizeof(settings) };
	gnv_file *file;

	if (gnv_open(path, O_RDONLY, 0, &file))
		return command_fail(EXIT_FAILURE, "%s", gnv_last_error());
	gnv_get_settings(file, &settings);
	json_set_count(report, "size", (uint64_t)gnv_size(file));
	json_object_set_new(report, "path", json_string(gnv_path_name(file)));
	json_object_set_new(report, "reason", json_text(gnv_path_reason(file)));
	json_set_count(report, "timeout_ms", settings.timeout_ms);
	json_set_count(report, "buffers", settings.nbuffers);
	gnv_close(file);
	return 0;
}

static void describe_volume(json_t *report, const struct stats_volume *volume)
{
	json_set_count(report, "damaged_blocks", volume->damaged_blocks);
	json_set_count(report, "cache_bytes", volume->cache_bytes);
	json_set_count(report, "commit_ms", volume->commit_ms);
	json_set_count(report, "stripe_bytes", volume->stripe_bytes);
	json_object_set_new(report, "read_only", json_boolean(volume->read_only));
	json_object_set_new(report, "discard", json_boolean(volume->discards));
	json_object_set_new(
		report, "cipher",
		json_stringn(volume->cipher, strnlen(volume->cipher, sizeof(volume->cipher))));
	if (volume->direct_group != (gid_t)-1)
		json_set_count(report, "direct_group", volume->direct_group);
#define ADD(field) json_set_count(report, #field, volume->held.field)
	ADD(connections);
	ADD(leases);
	ADD(queues);
	ADD(mappings);
	ADD(proxy_blocks);
	ADD(daemon_commands);
	ADD(resets);
}

static json_t *extents_json(const struct stats_extents *extents)
{
	json_t *list = json_array();

	for (size_t i = 0; i < MIN(extents->nextents, STATS_EXTENTS); i++)
		json_array_append_new(list,
				      json_pack("{sI sI sI}", "file_block",
						(json_int_t)extents->first[i].file_block,
						"volume_block", (json_int_t)extents->first[i].block,
						"blocks", (json_int_t)extents->first[i].nblocks));
	return list;
}

static void print_extents(const struct stats_extents *extents)
{
	if (extents->nextents)
		printf("\n%14s %14s %10s\n", "FILE BLOCK", "VOLUME BLOCK", "BLOCKS");
	for (size_t i = 0; i < MIN(extents->nextents, EXTENTS_SHOWN); i++)
		printf("%14" PRIu64 " %14" PRIu64 " %10" PRIu64 "\n", extents->first[i].file_block,
		       extents->first[i].block, extents->first[i].nblocks);
	if (extents->nextents > EXTENTS_SHOWN)
		printf("and %" PRIu64 " more\n", extents->nextents - EXTENTS_SHOWN);
}

static int report_volume(json_t *report, const char *path, int fd, const struct sample *sample,
			 bool as_json)
{
	bool is_file = sample->scopes[STATS_FILE].count;
	struct stats_extents extents = { 0 };

	if (is_file && ioctl(fd, STATS_EXTENTS_IOCTL, &extents))
		return command_fail(EXIT_FAILURE, "%s: cannot list its extents: %m", path);
	if (is_file)
		json_set_count(report, "extent_count", extents.nextents);
	describe_volume(report, &sample->volume);
	if (as_json && is_file)
		json_object_set_new(report, "extents", extents_json(&extents));
	if (as_json)
		sample_add_json(report, sample, NULL);
	json_print(report, as_json);
	if (!as_json) {
		print_extents(&extents);
		putchar('\n');
		sample_print(sample, NULL, SIZE_MAX);
	}
	return 0;
}

/* The sample comes first, so that it shows nothing of ours. */
static int report_on(json_t *report, const char *path, int fd, bool as_json)
{
	struct sample sample;
	struct stat st;
	bool is_file = fstat(fd, &st) || !S_ISDIR(st.st_mode);
	int status = 0, err = sample_take(fd, &sample);

	json_object_set_new(report, is_file ? "file" : "mount", json_text(path));
	if (err == -ENOTTY && is_file && command_describe_device(path, as_json))
		return 0;
	if (err && ((err != -ENOTTY && err != -EPROTONOSUPPORT) || !is_file))
		status = sample_fail(path, err);
	else if (is_file)
		status = describe_file(report, path);
	if (!status && err)
		json_print(report, as_json);
	else if (!status)
		status = report_volume(report, path, fd, &sample, as_json);
	sample_free(&sample);
	return status;
}

static int take_format(int option, void *format)
{
	*(int *)format = option;
	return 0;
}

int command_stat(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "prometheus", no_argument, NULL, 'p' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	static const struct command_syntax syntax = { options, "mount or file", take_format };
	const char *path;
	json_t *report;
	int fd, format = 0, status = command_parse(argc, argv, &syntax, &format, &path);

	if (!path)
		return status;
	if (format != 'p' && access(path, F_OK) && command_describe_device(path, format == 'j'))
		return 0; /* a PCI address */
	fd = command_open(path);
	if (fd < 0)
		return EXIT_FAILURE;
	report = json_object();
	if (!report)
		status = command_fail(EXIT_FAILURE, "out of memory");
	else if (format == 'p')
		status = prometheus_print(path, fd);
	else
		status = report_on(report, path, fd, format == 'j');
	json_decref(report);
	close(fd);
	return status;
}
