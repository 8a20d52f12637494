/* gpunvme scrub: has the daemon check every checksum, and reports the damage. */
#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/progress.h"
#include "common/units.h"
#include "driver/proto/scrub_ioctl.h"
#include "tools/commands.h"
#include "tools/json.h"

struct scrub {
	const char *path;
	json_t *damage; /* NULL unless the report is JSON */
	uint64_t ndamaged;
	uint64_t total_bytes;
	struct progress progress;
	struct scrub_step step;
};

static void report_damage(struct scrub *scrub)
{
	const struct scrub_step *step = &scrub->step;
	const char *kind = step->damaged_len_bytes ? "data" : *step->path ? "metadata" : "volume";
	char name[4 * sizeof(step->path)];

	scrub->ndamaged++;
	if (scrub->damage) {
		json_array_append_new(scrub->damage,
				      json_pack("{ss so sI sI}", "kind", kind, "file",
						json_text(step->path), "offset",
						(json_int_t)step->damaged_off_bytes, "length",
						(json_int_t)step->damaged_len_bytes));
		return;
	}
	progress_clear(&scrub->progress);
	diag_escape(name, sizeof(name), step->path);
	if (step->damaged_len_bytes)
		printf("%s: %" PRIu64 " bytes at %" PRIu64 " are damaged; restore the file\n", name,
		       step->damaged_len_bytes, step->damaged_off_bytes);
	else if (*name)
		printf("%s: metadata is damaged, here or just after; unmount, and run fsck.gpunvme\n",
		       name);
	else
		puts("the volume's own records are damaged; unmount, and run fsck.gpunvme");
	fflush(stdout);
}

static int refuse(const char *path, int err)
{
	if (err == -ENOTTY || err == -ENOSYS)
		return command_fail(EXIT_FAILURE,
				    "%s: not on a mounted gpunvme volume; fsck.gpunvme "
				    "--data checks one that is not mounted",
				    path);
	if (err == -EPERM)
		return command_fail(
			EXIT_FAILURE,
			"%s: only root (with CAP_SYS_ADMIN, as the daemon sees it) and the mount's owner may scrub",
			path);
	return command_fail(EXIT_FAILURE, "%s: %s", path, strerror(-err));
}

static int run(struct scrub *scrub, int fd)
{
	struct scrub_step *step = &scrub->step;
	struct statfs fs;
	struct stat st;

	if (fstat(fd, &st) || fstatfs(fd, &fs))
		return -errno;
	if (fs.f_type != FUSE_SUPER_MAGIC)
		return -ENOTTY;
	scrub->total_bytes = S_ISDIR(st.st_mode)
				     ? (fs.f_blocks - fs.f_bfree) * (uint64_t)fs.f_frsize
				     : (uint64_t)st.st_blocks * 512;
	while (!step->done) {
		if (ioctl(fd, SCRUB_IOCTL, step))
			return -errno;
		step->path[sizeof(step->path) - 1] = '\0';
		if (step->damaged)
			report_damage(scrub);
		progress_show(&scrub->progress, "scrubbing", step->data_bytes, scrub->total_bytes);
	}
	return 0;
}

static void conclude(struct scrub *scrub)
{
	const struct scrub_step *step = &scrub->step;
	json_t *report;

	if (!scrub->damage) {
		printf("%s: %" PRIu64 " inodes and %s of data checked\n",
		       scrub->ndamaged ? "damaged" : "clean", step->ninodes,
		       units_size(step->data_bytes).text);
		return;
	}
	report = json_pack("{sb sI sI sO}", "ok", !scrub->ndamaged, "inodes",
			   (json_int_t)step->ninodes, "data_bytes", (json_int_t)step->data_bytes,
			   "damage", scrub->damage);
	json_print(report, true);
	json_decref(report);
}

int command_scrub(int argc, char **argv)
{
	struct scrub scrub = { 0 };
	bool as_json;
	int fd, err, status = command_parse_json(argc, argv, &as_json);

	if (status >= 0)
		return status;
	if (optind != argc - 1)
		return command_fail(EXIT_USAGE,
				    "scrub: name one mount or file; see `gpunvme scrub --help`");
	scrub.path = argv[optind];
	fd = command_open(scrub.path);
	if (fd < 0)
		return EXIT_FAILURE;
	scrub.damage = as_json ? json_array() : NULL;
	err = run(&scrub, fd);
	close(fd);
	progress_clear(&scrub.progress);
	if (!err)
		conclude(&scrub);
	json_decref(scrub.damage);
	if (err)
		return refuse(scrub.path, err);
	return scrub.ndamaged ? EXIT_DAMAGED : 0;
}
