/* Takes samples of a volume's counters, and shows them. */
#include "tools/sample.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>

#include "common/diag.h"
#include "common/units.h"
#include "common/util.h"
#include "tools/commands.h"
#include "tools/json.h"

static int take_rows(int fd, enum stats_scope scope, struct sample_rows *out)
{
	struct stats_page page = { .scope = scope };

	do {
		struct stats_row *rows =
			reallocarray(out->rows, out->count + STATS_PAGE_ROWS, sizeof(*rows));

		if (!rows)
			return -ENOMEM;
		out->rows = rows;
		page.first = (uint32_t)out->count;
		if (ioctl(fd, STATS_PAGE_IOCTL, &page))
			return errno == ENOTTY ? -EPROTONOSUPPORT : -errno;
		for (uint32_t i = 0; i < MIN(page.nrows, STATS_PAGE_ROWS); i++) {
			page.rows[i].name[sizeof(page.rows[i].name) - 1] = '\0';
			rows[out->count++] = page.rows[i];
		}
	} while (page.nrows == STATS_PAGE_ROWS);
	return 0;
}

int sample_take(int fd, struct sample *sample)
{
	struct statfs fs;
	struct stat st;
	int err = 0;

	*sample = (struct sample){ .time_ns = now_ns() };
	if (fstatfs(fd, &fs) || fstat(fd, &st))
		return -errno;
	if (fs.f_type != FUSE_SUPER_MAGIC)
		return -ENOTTY;
	if (ioctl(fd, STATS_VOLUME_IOCTL, &sample->volume))
		return errno == ENOSYS || errno == EINVAL ? -ENOTTY : -errno;
	sample->volume.read_only |= fs.f_flags & ST_RDONLY; /* a remount is the kernel's affair */
	for (enum stats_scope scope = 0; scope <= STATS_QUEUES && !err; scope++)
		if (scope != STATS_FILE || S_ISREG(st.st_mode))
			err = take_rows(fd, scope, &sample->scopes[scope]);
	return err;
}

void sample_free(struct sample *sample)
{
	for (size_t i = 0; i < ARRAY_SIZE(sample->scopes); i++)
		free(sample->scopes[i].rows);
}

int sample_fail(const char *path, int err)
{
	if (err == -EPROTONOSUPPORT)
		return command_fail(
			EXIT_FAILURE,
			"%s: the volume's daemon is of another version; unmount it, and "
			"mount it with this version's mount.gpunvme",
			path);
	return command_fail(EXIT_FAILURE, "%s: %s", path,
			    err == -ENOTTY ? "not on a mounted gpunvme volume" : strerror(-err));
}

/* Queues come and go, and the other rows keep their places. */
static struct gnv_stats digest(const struct sample *sample, const struct sample *earlier,
			       enum stats_scope scope, size_t index)
{
	const struct stats_row *row = &sample->scopes[scope].rows[index];
	struct gnv_counters counters = row->counters;

	for (size_t i = 0; earlier && i < earlier->scopes[scope].count; i++) {
		const struct stats_row *old = &earlier->scopes[scope].rows[i];

		if (scope == STATS_QUEUES ? old->serial == row->serial : i == index)
			counters_subtract(&counters, &old->counters);
	}
	return counters_digest(&counters);
}

static double ratio(uint64_t part, uint64_t whole)
{
	return whole ? (double)part / (double)whole : 0;
}

static double completions_per_poll(const struct gnv_stats *stats)
{
	return ratio(stats->completions, stats->polls - MIN(stats->polls, stats->idle_polls));
}

static json_t *row_json(const struct stats_row *row, enum stats_scope scope,
			const struct gnv_stats *stats)
{
	json_t *object = json_object();

	if (*row->name)
		json_object_set_new(object, "device", json_text(row->name));
	if (scope == STATS_QUEUES)
		json_object_update_new(
			object, json_pack("{sI sI sI ss}", "id", (json_int_t)row->serial, "pid",
					  (json_int_t)row->pid, "depth", (json_int_t)row->depth,
					  "owner", row->for_kernels ? "gpu" : "host"));
#define ADD(field) json_set_count(object, #field, stats->field)
	ADD(commands);
	ADD(bytes_in_place);
	ADD(bytes_staged);
	ADD(bytes_written);
	ADD(doorbells);
	ADD(polls);
	ADD(idle_polls);
	ADD(completions);
	json_object_set_new(object, "completions_per_poll", json_real(completions_per_poll(stats)));
	ADD(slot_waits);
	ADD(bank_waits);
	ADD(errors);
	ADD(resets);
	ADD(cache_hits);
	ADD(cache_misses);
	ADD(latency_p50_ns);
	ADD(latency_p99_ns);
	ADD(latency_p999_ns);
	return object;
}

void sample_add_json(json_t *report, const struct sample *sample, const struct sample *earlier)
{
	static const char *const keys[] = { "volume", "mount", "file", "devices", "queues" };
	json_t *all = json_object();

	for (enum stats_scope scope = 0; scope <= STATS_QUEUES; scope++) {
		const struct sample_rows *rows = &sample->scopes[scope];
		json_t *list = json_array();

		for (size_t i = 0; i < rows->count; i++) {
			struct gnv_stats stats = digest(sample, earlier, scope, i);

			json_array_append_new(list, row_json(&rows->rows[i], scope, &stats));
		}
		if (scope >= STATS_DEVICES || rows->count)
			json_object_set(all, keys[scope],
					scope >= STATS_DEVICES ? list : json_array_get(list, 0));
		json_decref(list);
	}
	json_object_set_new(report, "stats", all);
}

struct cell {
	char text[24];
};

/* In five characters or fewer. */
static struct cell count_cell(double count)
{
	const char *unit = " kMGTPE";
	struct cell cell;

	for (; count >= (*unit == ' ' ? 99999.5 : 9999.5) && unit[1]; unit++)
		count /= 1000;
	snprintf(cell.text, sizeof(cell.text), "%.0f%.*s", count, *unit != ' ', unit);
	return cell;
}

static struct cell time_cell(uint64_t ns)
{
	struct cell cell = { "-" };

	if (ns >= 10 * NS_PER_MS)
		snprintf(cell.text, sizeof(cell.text), "%.0fms", ratio(ns, NS_PER_MS));
	else if (ns)
		snprintf(cell.text, sizeof(cell.text), "%.0fus", ratio(ns, NS_PER_US));
	return cell;
}

static void print_row(const struct stats_row *row, enum stats_scope scope,
		      const struct gnv_stats *stats, double seconds)
{
	static const char *const labels[] = { "volume", "mount", "file", "device", "queue" };
	uint64_t bytes = stats->bytes_in_place + stats->bytes_staged;
	const uint64_t counts[] = { stats->doorbells,  stats->polls,      stats->idle_polls,
				    stats->slot_waits, stats->bank_waits, stats->errors,
				    stats->resets,     stats->cache_hits };
	char name[4 * sizeof(row->name)];

	printf("%-6s %5s", labels[scope], count_cell((double)stats->commands / seconds).text);
	printf(" %9s",
	       units_size((uint64_t)((double)(bytes - MIN(bytes, stats->bytes_written)) / seconds))
		       .text);
	printf(" %9s %4.0f%%", units_size((uint64_t)((double)stats->bytes_written / seconds)).text,
	       100 * ratio(stats->bytes_in_place, bytes));
	printf(" %6s %6s %6s", time_cell(stats->latency_p50_ns).text,
	       time_cell(stats->latency_p99_ns).text, time_cell(stats->latency_p999_ns).text);
	for (size_t i = 0; i < ARRAY_SIZE(counts); i++)
		printf(" %5s", count_cell((double)counts[i] / seconds).text);
	printf(" %5.1f", completions_per_poll(stats));
	if (scope == STATS_QUEUES)
		printf(" pid %u, %s, depth %u%s", row->pid, row->for_kernels ? "gpu" : "host",
		       row->depth, *row->name ? "," : "");
	printf("%s%s\n", *row->name ? " " : "", diag_escape(name, sizeof(name), row->name));
}

void sample_print(const struct sample *sample, const struct sample *earlier, size_t most_rows)
{
	double seconds = earlier ? ratio(sample->time_ns - earlier->time_ns, NS_PER_S) : 1;

	puts("        CMDS      READ   WRITTEN PLACE    P50    P99  P99.9 BELLS POLLS  IDLE SLOTW BANKW  ERRS RESET  HITS /POLL");
	for (enum stats_scope scope = 0; scope <= STATS_QUEUES; scope++) {
		for (size_t i = 0; i < sample->scopes[scope].count && most_rows; i++, most_rows--) {
			struct gnv_stats stats = digest(sample, earlier, scope, i);

			print_row(&sample->scopes[scope].rows[i], scope, &stats, seconds);
		}
	}
}
