/* gnv_write_files(). Each file is written with no name, and then takes its own in one step. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "gpu/host/named.h"
#include "gpu/session/remote.h"

#define TEMPLATE_TRIES 4

/* A name that a file has until it is renamed; or empty. */
struct parking {
	char name[32];
};

static void park_as(struct parking *parking, uint64_t number)
{
	snprintf(parking->name, sizeof(parking->name), PROTO_PARKED_NAME, number);
}

static void park_anywhere(struct parking *parking)
{
	uint64_t number = now_ns();

	(void)!getrandom(&number, sizeof(number), 0);
	park_as(parking, number);
}

/* Where the kernel or the file system can't make a file with no name, it is parked. */
static int create(int dirfd, int mode, struct parking *parking)
{
	int fd = openat(dirfd, ".", O_TMPFILE | O_CLOEXEC | mode, 0666);

	*parking->name = '\0';
	if (fd >= 0 || errno != EOPNOTSUPP)
		return fd < 0 ? fail_errno(-errno, "cannot create it") : fd;
	park_anywhere(parking);
	fd = openat(dirfd, parking->name, O_CREAT | O_EXCL | O_CLOEXEC | mode, 0666);
	if (fd >= 0)
		return fd;
	*parking->name = '\0';
	return fail_errno(-errno, "cannot create it");
}

/* Gives a parked file its name, or after `err` removes it. */
static int unpark(const struct named_entry *entry, const struct parking *parking, int err)
{
	int dirfd = entry->folder->fd;

	if (!*parking->name)
		return err;
	if (!err && renameat(dirfd, parking->name, dirfd, entry->base))
		err = fail_errno(-errno, "cannot replace it");
	if (err)
		unlinkat(dirfd, parking->name, 0);
	return err;
}

/* By making a template, the kernel checks all that it would for any new file here, and tells the
 * daemon our user, group and umask. */
static void attach(struct named_round *round, struct named_folder *folder)
{
	struct parking parking;
	int fd = named_may_have_daemon(round, folder)
			 ? create(folder->fd, TEMPLATE_OFLAGS, &parking)
			 : -1;

	if (fd < 0)
		return;
	if (*parking.name)
		unlinkat(folder->fd, parking.name, 0);
	named_attach(round, folder, fd);
	close(fd);
}

static bool suits_daemon(const struct named_entry *entry)
{
	return entry->folder->has_token && entry->len_bytes;
}

/* After these, the usual way may still succeed. */
static void end_by_daemon(struct named_round *round, const struct named_entry *entry, int err)
{
	if (err != -ESTALE && err != -ECONNRESET && err != -EMFILE)
		named_end(round, entry, err ?: (ssize_t)entry->len_bytes);
}

/* Returns how many are left, at the front of `writes` and `picked`, for want of a fresh token. */
static size_t install(struct named_round *round, struct lease_write *writes, size_t count,
		      struct proto_offered *results)
{
	size_t nleft = 0;

	remote_install(round->terms.session, writes, count, results);
	for (size_t i = 0; i < count; i++) {
		struct parking parking = { "" };

		if (results[i].parked_ino)
			park_as(&parking, results[i].parked_ino);
		end_by_daemon(round, round->picked[i],
			      unpark(round->picked[i], &parking, results[i].err));
		if (results[i].err == -ESTALE) {
			writes[nleft] = writes[i];
			round->picked[nleft++] = round->picked[i];
		}
	}
	return nleft;
}

static void install_written(struct named_round *round, size_t count)
{
	struct proto_offered *results = malloc(count * sizeof(*results));
	struct lease_write *writes = malloc(count * sizeof(*writes));
	size_t nleft = 0;

	for (size_t i = 0; i < count && results && writes; i++) {
		const struct host_segment *segment = &round->segments[i];
		struct named_entry *entry = round->picked[i];

		if (segment->result < 0) {
			end_by_daemon(round, entry, (int)segment->result);
			continue;
		}
		writes[nleft] = (struct lease_write){ &entry->folder->source, segment->lease,
						      host_writes_of(segment), entry->base,
						      .len_bytes = strlen(entry->base) };
		round->picked[nleft++] = entry;
	}
	for (int ntries = 0; nleft && ntries < TEMPLATE_TRIES; ntries++) {
		for (size_t i = 0; ntries && i < round->nfolders; i++)
			attach(round, &round->folders[i]);
		nleft = install(round, writes, nleft, results);
	}
	free(results);
	free(writes);
}

static void write_by_daemon(struct named_round *round, size_t count)
{
	struct session *session = round->terms.session;
	struct named_entry **picked = round->picked;
	size_t nleased = 0;

	for (size_t i = 0; i < count; i++)
		round->wants[i] = (struct lease_want){ &picked[i]->folder->source,
						       .len_bytes = picked[i]->len_bytes };
	leases_take(session, LEASE_WRITE, round->wants, count);
	for (size_t i = 0; i < count; i++) {
		if (round->wants[i].err) {
			end_by_daemon(round, picked[i], round->wants[i].err);
			continue;
		}
		round->segments[nleased] = named_segment(picked[i], NULL, round->wants[i].lease);
		picked[nleased++] = picked[i];
	}
	if (!nleased)
		return;
	host_write(&round->terms, round->segments, nleased);
	install_written(round, nleased);
	for (size_t i = 0; i < nleased; i++) {
		lease_drop(round->segments[i].lease);
		free(round->segments[i].kept);
	}
	session->ops->announce_puts(session);
}

static int link_as(int fd, int dirfd, const char *name)
{
	char path[48];

	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	if (!linkat(AT_FDCWD, path, dirfd, name, AT_SYMLINK_FOLLOW) ||
	    (errno == ENOENT && !linkat(fd, "", dirfd, name, AT_EMPTY_PATH)))
		return 0;
	return fail_errno(-errno, "cannot give it its name");
}

/* Linux links no file over another, so one that replaces another is parked first. */
static int name_or_park(const struct named_entry *entry, const gnv_file *file,
			struct parking *parking)
{
	int err = *parking->name ? 0 : link_as(file->source.own.fd, entry->folder->fd, entry->base);

	if (err != -EEXIST)
		return err;
	park_anywhere(parking);
	return link_as(file->source.own.fd, entry->folder->fd, parking->name);
}

static void write_as_usual(struct named_round *round, size_t count)
{
	struct parking parkings[NAMED_FILES];

	for (size_t i = 0; i < count; i++) {
		const struct named_entry *entry = round->picked[i];
		int fd = create(entry->folder->fd, O_WRONLY, &parkings[i]);
		gnv_file *file = NULL;
		int err = fd < 0 ? fd
				 : file_take_over(fd, 0, round->flags & FILE_KNOWN_FLAGS,
						  &round->settings, &file);

		round->segments[i] = err ? (struct host_segment){ .result = err }
					 : named_segment(entry, file, NULL);
		if (err)
			named_end(round, entry, unpark(entry, &parkings[i], err));
	}
	named_move(round, count, host_write_files);
	for (size_t i = 0; i < count; i++) {
		const struct named_entry *entry = round->picked[i];
		gnv_file *file = round->segments[i].file;
		int err = (int)MIN(round->segments[i].result, 0);

		if (!file)
			continue;
		if (!err && round->flags & GNV_SYNC)
			err = gnv_fsync(file);
		err = unpark(entry, &parkings[i], err ?: name_or_park(entry, file, &parkings[i]));
		named_end(round, entry, err ?: (ssize_t)entry->len_bytes);
		file_release(file);
	}
}

/* On a volume, that commits its files too. */
static void sync_folder(struct named_round *round, const struct named_folder *folder)
{
	struct source source;
	int err;

	if (folder->fd < 0)
		return;
	source_of_folder(&source, folder->fd, 0);
	err = source_fsync(&source);
	if (err)
		fail_errno(err, "cannot make its folder durable");
	for (const struct named_entry *entry = round->entries;
	     err && entry < round->entries + round->count; entry++)
		if (entry->folder == folder && entry->object->result >= 0)
			named_end(round, entry, err);
}

static int check_entry(const struct named_entry *entry)
{
	if (entry->object->off)
		return fail(-EINVAL, "a file is written whole, so its offset must be 0");
	if (!*entry->object->name)
		return -ENOENT;
	if (!*entry->base || !strcmp(entry->base, ".") || !strcmp(entry->base, ".."))
		return fail(-EISDIR, "is a directory");
	return strlen(entry->base) > NAME_MAX ? fail(-ENAMETOOLONG, "the name is too long") : 0;
}

static void write_round(struct named_round *round)
{
	size_t count, most_bytes = 0, next = 0;
	bool is_limited;

	for (size_t i = 0; i < round->count; i++)
		most_bytes = MAX(most_bytes, round->entries[i].len_bytes);
	is_limited = file_check_limit(most_bytes);
	for (const struct named_entry *entry = round->entries;
	     entry < round->entries + round->count; entry++) {
		int err = check_entry(entry) ?: is_limited ? file_check_limit(entry->len_bytes) : 0;

		if (err)
			named_end(round, entry, err);
	}
	for (size_t i = 0; i < round->nfolders; i++)
		attach(round, &round->folders[i]);
	count = named_pick(round, &next, round->count, suits_daemon);
	if (count)
		write_by_daemon(round, count);
	for (next = 0; (count = named_pick(round, &next, NAMED_FILES, NULL));)
		write_as_usual(round, count);
	for (size_t i = 0; round->flags & GNV_SYNC && i < round->nfolders; i++)
		sync_folder(round, &round->folders[i]);
}

int gnv_write_files(int dirfd, struct gnv_object *objects, size_t n, unsigned flags)
{
	return named_call(dirfd, objects, n, flags, FILE_KNOWN_FLAGS | GNV_SYNC, write_round);
}
