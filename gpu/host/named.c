/* Sorts a list of objects into rounds, and opens their folders. */
#include "gpu/host/named.h"

#include <limits.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "gpu/host/landlock.h"

#define ROUND_BYTES GIB /* which files that replace others need free */

void named_end(struct named_round *round, const struct named_entry *entry, ssize_t result)
{
	struct gnv_object *object = entry->object;

	object->result = result;
	if (result >= 0 || (round->failed && round->failed < object))
		return;
	round->failed = object;
	diag_format(&round->why, "%s: %s", object->name ?: "an object",
		    result == -ENOENT ? strerror(ENOENT) : error_diag()->text);
}

static int describe(int fd, struct stat *st)
{
	struct statx found;

	/* After each change to a folder, fstat() would be a request to its daemon. */
	if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &found))
		return -errno;
	*st = (struct stat){ .st_dev = makedev(found.stx_dev_major, found.stx_dev_minor),
			     .st_mode = found.stx_mode };
	return 0;
}

bool named_may_have_daemon(const struct named_round *round, const struct named_folder *folder)
{
	struct statfs fs;
	struct stat st = { 0 };

	if (round->settings.best_path == PATH_LOCAL || round->is_confined || folder->fd < 0 ||
	    describe(folder->fd, &st) || !S_ISDIR(st.st_mode))
		return false;
	return session_knows_device(st.st_dev) ||
	       (!fstatfs(folder->fd, &fs) && fs.f_type == FUSE_SUPER_MAGIC);
}

void named_attach(struct named_round *round, struct named_folder *folder, int fd)
{
	struct session *session;
	struct stat st = { 0 };
	struct diag reason;

	folder->has_token = false;
	if (describe(fd, &st))
		return;
	if (S_ISDIR(st.st_mode))
		source_of_folder(&folder->source, fd, st.st_dev);
	else
		source_own(&folder->source, fd, O_RDONLY, &st);
	folder->source.verify = !(round->flags & GNV_NO_VERIFY);
	if (session_acquire(&folder->source, &round->settings, &session, &reason))
		return;
	folder->source.own.fd = folder->source.path_fd = -1;
	if (!round->terms.session && session->path != PATH_LOCAL &&
	    (session->path == PATH_DIRECT || !(round->flags & GNV_REQUIRE_DIRECT))) {
		round->terms.session = session;
		session_hold(session);
	}
	folder->has_token = session == round->terms.session;
	session_release(session);
}

size_t named_pick(struct named_round *round, size_t *next, size_t most,
		  bool (*suits)(const struct named_entry *entry))
{
	size_t count = 0;

	for (; *next < round->count && count < most; ++*next) {
		struct named_entry *entry = &round->entries[*next];

		if (entry->object->result == HOST_PENDING && (!suits || suits(entry)))
			round->picked[count++] = entry;
	}
	return count;
}

struct host_segment named_segment(const struct named_entry *entry, gnv_file *file,
				  struct lease *lease)
{
	const struct gnv_object *object = entry->object;

	return (struct host_segment){
		.file = file,
		.lease = lease,
		.off_bytes = (uint64_t)object->off,
		.len_bytes = entry->len_bytes,
		.buf = object->niov ? object->iov->iov_base : NULL,
		.iov = object->niov > 1 ? object->iov : NULL,
		.result = entry->len_bytes ? HOST_PENDING : 0,
	};
}

void named_move(struct named_round *round, size_t count,
		void (*move)(const struct host_terms *terms, struct host_segment *segments,
			     size_t count))
{
	struct host_segment *segments = round->segments;

	for (size_t first = 0, end = 1; first < count; first = end++) {
		struct host_terms terms = round->terms;

		if (!segments[first].file)
			continue;
		terms.session = segments[first].file->session;
		while (end < count &&
		       (!segments[end].file || segments[end].file->session == terms.session))
			end++;
		move(&terms, segments + first, end - first);
	}
}

/* Linux gives system calls on the mount no timeout, so ask the daemon before making any. */
static bool has_stopped_daemon(struct named_round *round, int fd)
{
	struct stat st = { 0 };

	if (describe(fd, &st) || !session_knows_device(st.st_dev))
		return false;
	if (st.st_dev != round->pinged_dev)
		round->is_stopped = session_finds_stopped(st.st_dev, round->settings.timeout_ms);
	round->pinged_dev = st.st_dev;
	return round->is_stopped;
}

static int open_folder(struct named_round *round, const char *path, size_t path_bytes)
{
	char copy[PATH_MAX] = ".";
	int fd, dirfd = round->dirfd;

	if (*path != '/' && has_stopped_daemon(round, dirfd))
		return -ETIMEDOUT;
	if (!path_bytes && dirfd != AT_FDCWD)
		return dirfd < 0 ? -EBADF : dirfd;
	if (path_bytes)
		*(char *)mempcpy(copy, path, path_bytes) = '\0';
	fd = openat(dirfd, copy, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	if (!has_stopped_daemon(round, fd))
		return fd;
	close(fd);
	return -ETIMEDOUT;
}

/* NULL if the round has no room for another. */
static struct named_folder *find_folder(struct named_round *round, const char *path,
					size_t path_bytes)
{
	struct named_folder *folder;

	for (folder = round->folders; folder < round->folders + round->nfolders; folder++)
		if (folder->path_bytes == path_bytes && !memcmp(folder->path, path, path_bytes))
			return folder;
	if (round->nfolders == NAMED_FOLDERS)
		return NULL;
	round->nfolders++;
	*folder = (struct named_folder){ path, path_bytes,
					 .fd = open_folder(round, path, path_bytes) };
	return folder;
}

/* Returns its length in bytes. */
static ssize_t check_object(const struct gnv_object *object)
{
	if (!object->name)
		return fail(-EFAULT, "the name is NULL");
	if (strnlen(object->name, PATH_MAX) == PATH_MAX)
		return fail(-ENAMETOOLONG, "the name is too long");
	if (object->off < 0)
		return fail(-EINVAL, "the offset is negative");
	return buffers_check_list(object->iov, object->niov);
}

static int explain_folder(int err)
{
	return err == -ETIMEDOUT ? fail(err, "its folder's daemon does not answer; is it stopped?")
				 : fail_errno(err, "cannot open its folder");
}

/* Returns how many of the objects it took, or refused. */
static size_t fill_round(struct named_round *round, struct gnv_object *objects, size_t count)
{
	uint64_t total_bytes = 0;
	size_t index = 0;

	for (; index < count && round->count < PROTO_MAX_NAMES && total_bytes < ROUND_BYTES;
	     index++) {
		struct named_entry *entry = &round->entries[round->count];
		ssize_t len = check_object(&objects[index]);
		const char *name = objects[index].name, *slash;

		*entry =
			(struct named_entry){ .object = &objects[index], .len_bytes = (size_t)len };
		if (len < 0) {
			named_end(round, entry, len);
			continue;
		}
		slash = strrchr(name, '/');
		entry->base = slash ? slash + 1 : name;
		entry->folder = find_folder(round, name, (size_t)(entry->base - name));
		if (!entry->folder)
			break;
		if (entry->folder->fd < 0) {
			named_end(round, entry, explain_folder(entry->folder->fd));
			continue;
		}
		objects[index].result = HOST_PENDING;
		total_bytes += (uint64_t)len;
		round->count++;
	}
	return index;
}

static void empty_round(struct named_round *round)
{
	for (size_t i = 0; i < round->nfolders; i++)
		if (round->folders[i].fd != round->dirfd)
			close_if_open(round->folders[i].fd);
	if (round->terms.session)
		session_release(round->terms.session);
	round->terms.session = NULL;
	round->nfolders = round->count = 0;
}

static int prepare(struct named_round *round, size_t count)
{
	int err = settings_read(&round->settings);

	count = MIN(count, PROTO_MAX_NAMES);
	round->is_confined = landlock_confines_thread();
	round->terms = (struct host_terms){
		.timeout_ms = round->settings.timeout_ms,
		.depth = HOST_LIST_DEPTH,
		.order = { round->flags & GNV_UNORDERED ? 0 : now_ns(),
			   round->settings.timeout_ms },
		.host_only = !cuda_in_use(),
	};
	round->entries = malloc(count * sizeof(*round->entries));
	round->picked = malloc(count * sizeof(struct named_entry *));
	round->segments = malloc(count * sizeof(*round->segments));
	round->wants = malloc(count * sizeof(*round->wants));
	if (!round->entries || !round->picked || !round->segments || !round->wants)
		return fail_errno(-ENOMEM, "cannot hold the list");
	return err;
}

int named_call(int dirfd, struct gnv_object *objects, size_t count, unsigned flags,
	       unsigned known_flags, void (*run)(struct named_round *round))
{
	struct named_round round = { .dirfd = dirfd, .flags = flags };
	int err;

	if (!objects || !count)
		return count ? fail(-EFAULT, "the objects are NULL") : 0;
	err = flags & ~known_flags ? fail(-EINVAL, "unknown flags %#x", flags & ~known_flags)
				   : prepare(&round, count);
	for (size_t i = 0; i < count && err; i++)
		objects[i].result = err;
	for (size_t done = 0; done < count && !err; empty_round(&round)) {
		done += fill_round(&round, objects + done, count - done);
		if (round.count)
			run(&round);
	}
	free(round.entries);
	free(round.picked);
	free(round.segments);
	free(round.wants);
	return round.failed ? fail((int)round.failed->result, "%s", round.why.text) : err;
}
