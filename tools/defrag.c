/* gpunvme defrag: has the daemon make files contiguous, and reports what that did. */
#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/progress.h"
#include "common/units.h"
#include "driver/proto/defrag_ioctl.h"
#include "driver/proto/stats_ioctl.h"
#include "tools/commands.h"
#include "tools/json.h"

/* On a full volume, each pass frees places for the next. */
#define MAX_PASSES 32

struct outcome {
	uint64_t nextents_before, nextents;
	uint64_t moved_bytes, damaged_bytes;
};

static int count_extents(int fd, uint64_t *count)
{
	struct stats_extents extents = { 0 };

	if (ioctl(fd, STATS_EXTENTS_IOCTL, &extents))
		return -errno;
	*count = extents.nextents;
	return 0;
}

static int run_pass(int fd, uint64_t size_bytes, struct outcome *outcome)
{
	struct progress progress = { 0 };
	struct defrag_call call = { 0 };
	int err = 0;

	while (!err && !call.done) {
		err = ioctl(fd, DEFRAG_IOCTL, &call) ? -errno : 0;
		progress_show(&progress, "defragmenting", call.position_bytes, size_bytes);
	}
	progress_clear(&progress);
	outcome->moved_bytes += call.moved_bytes;
	outcome->damaged_bytes = MAX(outcome->damaged_bytes, call.damaged_bytes);
	if (!err && call.moved_bytes && fsync(fd))
		err = -errno;
	return err ?: count_extents(fd, &outcome->nextents);
}

/* A writer leaves new strays behind each pass, and each pass may copy the whole file for them. */
static bool is_chasing_writer(int fd, const struct stat *first, const struct outcome *outcome)
{
	struct stat st;

	return outcome->moved_bytes >= (uint64_t)first->st_blocks * S_BLKSIZE && !fstat(fd, &st) &&
	       memcmp(&st.st_mtim, &first->st_mtim, sizeof(st.st_mtim)) != 0;
}

static int run_passes(int fd, const struct stat *st, struct outcome *outcome)
{
	int nfruitless = 0, err = count_extents(fd, &outcome->nextents);

	outcome->nextents_before = outcome->nextents;
	for (int i = 0; !err && i < MAX_PASSES && nfruitless < 2 && outcome->nextents > 1; i++) {
		struct outcome before = *outcome;

		err = run_pass(fd, (uint64_t)st->st_size, outcome);
		if (outcome->moved_bytes == before.moved_bytes ||
		    is_chasing_writer(fd, st, outcome))
			break;
		nfruitless = outcome->nextents < before.nextents ? 0 : nfruitless + 1;
	}
	return err;
}

/* Nothing but a regular file on a FUSE mount is opened for writing. */
static int defrag(const char *path, struct outcome *outcome)
{
	struct statfs fs;
	struct stat st;
	int fd, err;

	if (stat(path, &st) || statfs(path, &fs))
		return -errno;
	if (!S_ISREG(st.st_mode))
		return -EISDIR;
	if (fs.f_type != FUSE_SUPER_MAGIC)
		return -ENOTTY;
	fd = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	err = run_passes(fd, &st, outcome);
	close(fd);
	return err;
}

static const char *explain(int err)
{
	switch (-err) {
	case EISDIR:
		return "not a regular file";
	case ENOTTY:
	case ENOSYS:
		return "not on a mounted gpunvme volume, or its daemon is an older one; remount";
	case EACCES:
		return "defragmenting needs permission to write to it";
	case ENOSPC:
		return "stopped for lack of space; free some, or let the views of this file be put";
	default:
		return strerror(-err);
	}
}

static void report(const char *path, const struct outcome *outcome, bool as_json)
{
	char name[4 * PATH_MAX];
	json_t *line;

	if (!as_json) {
		printf("%s: %" PRIu64 " -> %" PRIu64 " extents, %s moved\n",
		       diag_escape(name, sizeof(name), path), outcome->nextents_before,
		       outcome->nextents, units_size(outcome->moved_bytes).text);
		return;
	}
	line = json_pack("{so}", "file", json_text(path));
	json_set_count(line, "extents_before", outcome->nextents_before);
	json_set_count(line, "extents", outcome->nextents);
	json_set_count(line, "moved_bytes", outcome->moved_bytes);
	json_set_count(line, "damaged_bytes", outcome->damaged_bytes);
	json_dumpf(line, stdout, 0);
	putchar('\n');
	json_decref(line);
}

static int defrag_and_report(const char *path, bool as_json)
{
	struct outcome outcome = { 0 };
	int err = defrag(path, &outcome);

	if (err)
		return command_fail(EXIT_FAILURE, "%s: %s", path, explain(err));
	report(path, &outcome, as_json);
	fflush(stdout);
	if (!outcome.damaged_bytes)
		return 0;
	return command_fail(EXIT_DAMAGED,
			    "%s: %s is damaged, and was not moved; `gpunvme scrub` says where",
			    path, units_size(outcome.damaged_bytes).text);
}

int command_defrag(int argc, char **argv)
{
	bool as_json;
	int worst = 0, status = command_parse_json(argc, argv, &as_json);

	if (status >= 0)
		return status;
	if (optind == argc)
		return command_fail(EXIT_USAGE, "defrag: name a file; see `gpunvme defrag --help`");
	for (int i = optind; i < argc; i++) {
		status = defrag_and_report(argv[i], as_json);
		worst = MAX(worst, status);
	}
	return worst;
}
