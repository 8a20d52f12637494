/* Prints metrics. Each has the volume's UUID, so that the files of several volumes can be served
 * together, and a series outlasts a change of label or mount point. */
#include "tools/prometheus.h"

#include <errno.h>
#include <string.h>
#include <sys/statvfs.h>
#include <uuid.h>

#include "common/util.h"
#include "fs/core/admin_ioctl.h"
#include "tools/json.h"
#include "tools/sample.h"

#define ZERO_CELSIUS_KELVINS 273 /* as NVMe rounds it */

struct reading {
	struct sample sample;
	struct statvfs space;
	char uuid[UUID_STR_LEN];
	const char *family; /* the metric that is being printed */
	unsigned ndevices;
	struct admin_device devices[FS_MAX_DEVICES];
};

static void begin_family(struct reading *r, const char *name, const char *help)
{
	r->family = name;
	printf("# HELP gpunvme_%s %s\n# TYPE gpunvme_%s %s\n", name, help, name,
	       strstr(name, "_total") ? "counter" : "gauge");
}

/* A value must be UTF-8, as JSON's strings are. */
static void print_label(const char *key, const char *value)
{
	json_t *text = json_text(value);

	printf(",%s=\"", key);
	for (const char *at = json_string_value(text); at && *at; at++)
		printf("%s%c", strchr("\\\"\n", *at) ? "\\" : "", *at == '\n' ? 'n' : *at);
	putchar('"');
	json_decref(text);
}

/* `key` may be NULL. */
static void print_series(const struct reading *r, const char *key, const char *text, double value)
{
	printf("gpunvme_%s{uuid=\"%s\"", r->family, r->uuid);
	if (key)
		print_label(key, text);
	printf("} %.16g\n", value);
}

static void print_single(struct reading *r, const char *name, const char *help, uint64_t value)
{
	begin_family(r, name, help);
	print_series(r, NULL, NULL, (double)value);
}

static void print_volume(struct reading *r, const char *path)
{
	const struct stats_volume *volume = &r->sample.volume;
	const struct statvfs *space = &r->space;

	begin_family(r, "volume_info",
		     "Always 1. Gives the volume's label, and the path asked about.");
	printf("gpunvme_%s{uuid=\"%s\"", r->family, r->uuid);
	print_label("label", r->devices[0].info.volume.label);
	print_label("path", path);
	puts("} 1");
	print_single(r, "size_bytes", "The volume's size.", space->f_blocks * space->f_frsize);
	print_single(r, "free_bytes", "Its free space.", space->f_bavail * space->f_frsize);
	print_single(r, "inodes", "Inodes in use.", space->f_files - space->f_ffree);
	print_single(r, "read_only", "1 if it is mounted so, or a commit has failed.",
		     volume->read_only);
	print_single(r, "connections", "Library clients.", volume->held.connections);
	print_single(r, "leases", "Leases that clients hold.", volume->held.leases);
	print_single(r, "queues", "Queue pairs that clients hold.", volume->held.queues);
	print_single(r, "damaged_blocks_total",
		     "Blocks that failed their checksums in the daemon: for the mount, a scrub "
		     "or a proxy client.",
		     volume->damaged_blocks);
}

static void print_traffic(struct reading *r)
{
	static const char *const families[][2] = {
		{ "commands_total", "Commands to the devices." },
		{ "read_bytes_total", "Bytes read from the devices." },
		{ "written_bytes_total", "Bytes written to the devices." },
		{ "errors_total", "Commands that failed, and checksum failures." },
	};

	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		begin_family(r, families[i][0], families[i][1]);
		for (enum stats_scope scope = STATS_VOLUME; scope <= STATS_MOUNT; scope++) {
			const struct stats_row *row = r->sample.scopes[scope].rows;
			struct gnv_stats sum = counters_digest(&row->counters);
			uint64_t moved = sum.bytes_in_place + sum.bytes_staged;
			const uint64_t values[] = { sum.commands,
						    moved - MIN(moved, sum.bytes_written),
						    sum.bytes_written,
						    sum.errors - row->mount_errors };

			print_series(r, "by", scope == STATS_MOUNT ? "mount" : "library",
				     (double)values[i]);
		}
	}
}

static void print_ssds(struct reading *r)
{
	static const struct {
		const char *name, *help;
		bool is_smart;
	} families[] = {
		{ "ssd_up", "0 if the controller is lost.", false },
		{ "ssd_resets_total", "Resets of the controller.", false },
		{ "ssd_timeouts_total", "The daemon's commands that timed out.", false },
		{ "ssd_critical_warning", "SMART's critical warning bits.", true },
		{ "ssd_temperature_celsius", "The composite temperature.", true },
		{ "ssd_spare_ratio", "The share of its spare blocks that is left.", true },
		{ "ssd_endurance_used_ratio", "The share of its rated life that is used.", true },
		{ "ssd_media_errors_total", "Unrecovered data errors in its whole life.", true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		for (const struct admin_device *dev = r->devices; dev < r->devices + r->ndevices;
		     dev++) {
			const struct ssd_smart *smart = &dev->ssd.smart;
			const double values[] = {
				!dev->ssd.lost,
				(double)dev->ssd.resets,
				(double)dev->ssd.timeouts,
				smart->warnings,
				smart->kelvins - ZERO_CELSIUS_KELVINS,
				smart->spare_percent / 100.0,
				smart->used_percent / 100.0,
				(double)smart->media_errors,
			};

			if (!dev->is_ssd || (families[i].is_smart && !smart->known))
				continue;
			if (r->family != families[i].name)
				begin_family(r, families[i].name, families[i].help);
			print_series(r, "device", dev->name, values[i]);
		}
	}
}

static int take_reading(int fd, struct reading *r)
{
	int err = sample_take(fd, &r->sample) ?: fstatvfs(fd, &r->space) ? -errno : 0;

	for (; !err && r->ndevices < FS_MAX_DEVICES; r->ndevices++) {
		r->devices[r->ndevices].index = r->ndevices;
		if (ioctl(fd, ADMIN_DEVICE_IOCTL, &r->devices[r->ndevices]))
			return errno == ENXIO ? 0 : errno == ENOTTY ? -EPROTONOSUPPORT : -errno;
	}
	return err;
}

int prometheus_print(const char *path, int fd)
{
	static struct reading reading;
	int err = take_reading(fd, &reading);

	if (!err) {
		uuid_unparse_lower(reading.devices[0].info.volume.uuid, reading.uuid);
		print_volume(&reading, path);
		print_traffic(&reading);
		print_ssds(&reading);
	}
	sample_free(&reading.sample);
	return err ? sample_fail(path, err) : 0;
}
