/* gnv_read_files(). The daemon leases the files that it can find, and the rest are opened. */
#include <limits.h>
#include <stdlib.h>
#include <sys/sysmacros.h>

#include "gpu/host/named.h"

static bool suits_daemon(const struct named_entry *entry)
{
	return entry->folder->has_token && *entry->base && strlen(entry->base) <= NAME_MAX;
}

/* The daemon knows of no mounts. The kernel has this name in its cache, or the daemon would not
 * have said so, and then the look costs no request. */
static bool is_covered(const struct named_entry *entry, uint64_t ino)
{
	struct statx found;

	return statx(entry->folder->fd, entry->base, AT_SYMLINK_NOFOLLOW | AT_STATX_DONT_SYNC,
		     STATX_INO, &found) ||
	       found.stx_ino != ino ||
	       makedev(found.stx_dev_major, found.stx_dev_minor) != entry->folder->source.dev;
}

/* Any refusal but -ENOENT and -ETIMEDOUT leaves its object pending, for the kernel to judge. */
static void read_by_daemon(struct named_round *round, size_t count, struct lease_hint *hints)
{
	struct session *session = round->terms.session;
	struct named_entry **picked = round->picked;
	size_t nleased = 0;

	for (size_t i = 0; i < count; i++) {
		round->wants[i] = (struct lease_want){ &picked[i]->folder->source,
						       (uint64_t)picked[i]->object->off,
						       .len_bytes = picked[i]->len_bytes };
		hints[i] = (struct lease_hint){ .name = picked[i]->base };
	}
	session->ops->take(session, LEASE_SNAPSHOT, round->wants, hints, count);
	for (size_t i = 0; i < count; i++) {
		const struct lease_want *want = &round->wants[i];

		if (want->err == -ENOENT || want->err == -ETIMEDOUT) {
			named_end(round, picked[i], want->err);
		} else if (want->err || (hints[i].referenced_ino &&
					 is_covered(picked[i], hints[i].referenced_ino))) {
			lease_drop(want->lease);
		} else {
			round->segments[nleased] = named_segment(picked[i], NULL, want->lease);
			picked[nleased++] = picked[i];
		}
	}
	if (nleased)
		host_read(&round->terms, round->segments, nleased);
	for (size_t i = 0; i < nleased; i++) {
		named_end(round, picked[i], round->segments[i].result);
		lease_drop(round->segments[i].lease);
	}
	session->ops->announce_puts(session);
}

static void read_as_usual(struct named_round *round, size_t count)
{
	struct file_opening *list = malloc(count * sizeof(*list));

	for (size_t i = 0; list && i < count; i++)
		list[i].name = round->picked[i]->object->name;
	if (list)
		file_open_annexed(round->dirfd, list, count, round->flags, &round->settings);
	for (size_t i = 0; i < count; i++) {
		int err = list ? list[i].err : -ENOMEM;

		round->segments[i] = err ? (struct host_segment){ .result = err }
					 : named_segment(round->picked[i], list[i].file, NULL);
		if (err)
			named_end(round, round->picked[i],
				  fail(err, "%s", list ? list[i].why.text : "out of memory"));
	}
	free(list);
	named_move(round, count, host_read_files);
	for (size_t i = 0; i < count; i++) {
		if (!round->segments[i].file)
			continue;
		named_end(round, round->picked[i], round->segments[i].result);
		file_release(round->segments[i].file);
	}
}

static void read_round(struct named_round *round)
{
	struct lease_hint *hints = malloc(round->count * sizeof(*hints));
	size_t count, next = 0;

	for (size_t i = 0; i < round->nfolders && hints; i++)
		if (named_may_have_daemon(round, &round->folders[i]))
			named_attach(round, &round->folders[i], round->folders[i].fd);
	count = named_pick(round, &next, round->count, suits_daemon);
	if (count && hints)
		read_by_daemon(round, count, hints);
	free(hints);
	for (next = 0; (count = named_pick(round, &next, NAMED_FILES, NULL));)
		read_as_usual(round, count);
}

int gnv_read_files(int dirfd, struct gnv_object *objects, size_t n, unsigned flags)
{
	return named_call(dirfd, objects, n, flags, FILE_KNOWN_FLAGS, read_round);
}
