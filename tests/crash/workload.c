/* The operations of a workload. Each changes the volume, and if that works the model too. */
#include "tests/crash/workload.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/core/data/defrag.h"
#include "fs/core/names/acl.h"
#include "fs/core/state.h"
#include "tests/unit/lease_holder.h"
#include "tests/unit/sample.h"
#include "tests/unit/unit.h"
#include "tests/unit/write_behind.h"

#define MAX_FILES 12 /* at their largest they nearly fill a volume, so blocks are soon reused */
#define NNAMES 8
#define TINY_BUDGET_BYTES (64 * KIB)

struct workload {
	struct fs *fs;
	struct rig *rig;
	uint64_t *rng;
	size_t index;
	struct step *step;
	struct model *model;
	uint64_t last_ino; /* the last to be changed */
};

struct range {
	size_t off_bytes, len_bytes;
};

static uint64_t below(struct workload *w, uint64_t limit)
{
	return unit_random(w->rng) % limit;
}

/* A node of that kind, or of any if it is 0. */
static struct model_node *pick_node(struct workload *w, mode_t kind)
{
	struct model_node *choice = NULL;
	unsigned nseen = 0;

	for (struct model_node *node = w->model->nodes; node < w->model->nodes + MODEL_NODES;
	     node++)
		if (node->ino && (!kind || (node->mode & S_IFMT) == kind) && !below(w, ++nseen))
			choice = node;
	return choice;
}

static struct model_entry *pick_entry(struct workload *w)
{
	struct model_entry *choice = NULL;
	unsigned nseen = 0;

	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (w->model->entries[i].dir && !below(w, ++nseen))
			choice = &w->model->entries[i];
	return choice;
}

static struct model_entry pick_place(struct workload *w)
{
	uint64_t dir = pick_node(w, S_IFDIR)->ino;

	return (struct model_entry){ .dir = dir, .name = below(w, NNAMES) };
}

static void touch(struct workload *w, uint64_t ino)
{
	model_node(w->model, ino)->changed = w->index;
	w->last_ino = ino;
}

static void forget_if_dead(struct workload *w, struct model_node *node)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (w->model->entries[i].dir && w->model->entries[i].ino == node->ino)
			return;
	if (!node->held)
		*node = (struct model_node){ 0 };
}

static struct blob random_blob(struct workload *w, size_t len_bytes)
{
	char *bytes = rig_alloc(w->rig, len_bytes + 1);

	unit_pattern(bytes, len_bytes, 0, unit_random(w->rng));
	return blob_of(bytes, len_bytes);
}

static bool has_room(struct workload *w, mode_t kind)
{
	unsigned nfiles = 0;

	for (size_t i = 0; i < MODEL_NODES; i++)
		nfiles += S_ISREG(w->model->nodes[i].mode);
	return model_node(w->model, 0) && model_entry(w->model, 0, 0) &&
	       (kind != S_IFREG || nfiles < MAX_FILES);
}

static int do_create(struct workload *w)
{
	static const mode_t kinds[] = { S_IFREG, S_IFREG, S_IFREG, S_IFDIR, S_IFLNK };
	char *target = memset(rig_alloc(w->rig, FS_SYMLINK_MAX + 1), 0, FS_SYMLINK_MAX + 1);
	struct fs_new what = { .mode = kinds[below(w, ARRAY_SIZE(kinds))], .target = target };
	struct model_entry place = pick_place(w);
	uint32_t user = model_node(w->model, place.dir)->default_user;
	bool named = !S_ISREG(what.mode) || below(w, 8);
	struct stat st;
	int err;

	if (!has_room(w, what.mode) || model_entry(w->model, place.dir, place.name))
		return 0;
	if (S_ISLNK(what.mode))
		memset(target, 'a' + (int)below(w, 26), 1 + below(w, FS_SYMLINK_MAX));
	err = fs_create(w->fs, place.dir, named ? model_name(place.name).text : NULL, &what, &st);
	if (err)
		return err;
	place.ino = st.st_ino;
	*model_node(w->model, 0) =
		(struct model_node){ .ino = st.st_ino,
				     .mode = what.mode,
				     .data = blob_of(target, strlen(target)),
				     .access_user = S_ISLNK(what.mode) ? 0 : user,
				     .default_user = S_ISDIR(what.mode) ? user : 0,
				     .held = !named };
	touch(w, st.st_ino);
	if (named) {
		*model_entry(w->model, 0, 0) = place;
		touch(w, place.dir);
		fs_forget(w->fs, st.st_ino, 1);
	}
	return 0;
}

static int do_link(struct workload *w)
{
	struct model_node *file = pick_node(w, S_IFREG);
	struct model_entry place = pick_place(w);
	int err;

	if (!file || !has_room(w, 0) || model_entry(w->model, place.dir, place.name))
		return 0;
	place.ino = file->ino;
	err = fs_link(w->fs, file->ino, place.dir, model_name(place.name).text, NULL);
	fs_forget(w->fs, file->ino, 1);
	*model_entry(w->model, 0, 0) = place;
	touch(w, place.dir);
	return err;
}

static void drop_entry(struct workload *w, struct model_entry *entry)
{
	touch(w, entry->dir);
	entry->dir = 0;
	forget_if_dead(w, model_node(w->model, entry->ino));
}

static int do_remove(struct workload *w)
{
	struct model_entry *entry = pick_entry(w);
	int err;

	if (!entry)
		return 0;
	err = (S_ISDIR(model_node(w->model, entry->ino)->mode) ? fs_rmdir : fs_unlink)(
		w->fs, entry->dir, model_name(entry->name).text);
	if (!err)
		drop_entry(w, entry);
	return err == -ENOTEMPTY ? 0 : err;
}

static int do_rename(struct workload *w)
{
	struct model_entry *from = pick_entry(w), *to, place;
	unsigned flags;
	int err;

	if (!from)
		return 0;
	place = below(w, 2) ? pick_place(w) : *pick_entry(w);
	to = model_entry(w->model, place.dir, place.name);
	flags = to && !below(w, 3) ? RENAME_EXCHANGE : 0;
	if (to && to->ino == from->ino)
		return 0;
	err = fs_rename(w->fs, from->dir, model_name(from->name).text, place.dir,
			model_name(place.name).text, flags);
	if (err)
		return err == -EINVAL || err == -ENOTEMPTY || err == -EISDIR || err == -ENOTDIR
			       ? 0
			       : err;
	touch(w, from->dir);
	touch(w, place.dir);
	place.ino = from->ino;
	if (flags) {
		from->ino = to->ino;
		*to = place;
		return 0;
	}
	*from = place;
	if (to)
		drop_entry(w, to);
	return 0;
}

/* Opens a file, so that it outlives its names, or closes it. */
static int do_hold(struct workload *w)
{
	struct model_entry *entry = pick_entry(w);
	struct model_node *node = entry && below(w, 2) ? model_node(w->model, entry->ino) : NULL;

	if (node && S_ISREG(node->mode) && !node->held) {
		node->held = true;
		return fs_lookup(w->fs, entry->dir, model_name(entry->name).text, NULL);
	}
	node = pick_node(w, S_IFREG);
	if (node && node->held) {
		fs_forget(w->fs, node->ino, 1);
		node->held = false;
		forget_if_dead(w, node);
	}
	return 0;
}

/* A copy of the file's bytes at a new size, for the caller to change before end_change(). */
static char *begin_change(struct workload *w, struct model_node *file, size_t size_bytes)
{
	char *bytes = memset(rig_alloc(w->rig, size_bytes), 0, size_bytes);

	memcpy(bytes, file->data.bytes, MIN(size_bytes, file->data.len_bytes));
	file->data = (struct blob){ .bytes = bytes, .len_bytes = size_bytes };
	return bytes;
}

static int end_change(struct workload *w, struct model_node *file, int err)
{
	file->data = blob_of(file->data.bytes, file->data.len_bytes);
	touch(w, file->ino);
	return err;
}

static int write_range(struct workload *w, uint64_t ino, char *bytes, size_t off_bytes,
		       size_t len_bytes)
{
	char *buf = aligned_alloc(BLOCK_BYTES, round_up(len_bytes + BLOCK_BYTES, BLOCK_BYTES));
	ssize_t result;

	if (!buf)
		abort();
	unit_pattern(bytes + off_bytes, len_bytes, off_bytes, unit_random(w->rng));
	result = (len_bytes % 2 ? write_behind : fs_write)(
		w->fs, ino, memcpy(buf + off_bytes % BLOCK_BYTES, bytes + off_bytes, len_bytes),
		len_bytes, off_bytes);
	free(buf);
	return result < 0 ? (int)result : (size_t)result == len_bytes ? 0 : -ENOSPC;
}

/* From a few bytes to most of a file, and often at its end. */
static struct range pick_range(struct workload *w, const struct model_node *file)
{
	static const size_t limits[] = { 100, 10000, 100000, MODEL_FILE_BYTES };
	size_t len_bytes = 1 + below(w, limits[below(w, ARRAY_SIZE(limits))]);
	size_t off_bytes =
		below(w, 3) ? below(w, file->data.len_bytes + 20000) : file->data.len_bytes;

	return (struct range){ MIN(off_bytes, MODEL_FILE_BYTES - len_bytes), len_bytes };
}

static int do_write(struct workload *w, struct model_node *file)
{
	struct range range = pick_range(w, file);
	char *bytes =
		begin_change(w, file, MAX(file->data.len_bytes, range.off_bytes + range.len_bytes));

	w->step->partial_ino = file->ino;
	return end_change(w, file,
			  write_range(w, file->ino, bytes, range.off_bytes, range.len_bytes));
}

/* As a write view does, with a commit while it is held. No state may show a part of it. */
static int do_publish(struct workload *w, struct model_node *file)
{
	struct holder *holder = rig_alloc(w->rig, sizeof(*holder));
	struct range range = pick_range(w, file);
	char *bytes =
		begin_change(w, file, MAX(file->data.len_bytes, range.off_bytes + range.len_bytes));
	int err = holder_take(holder, w->fs, file->ino, range.off_bytes, range.len_bytes);

	if (err)
		return err;
	unit_pattern(bytes + range.off_bytes, range.len_bytes, range.off_bytes,
		     unit_random(w->rng));
	err = below(w, 2) ? fs_sync(w->fs) : 0;
	err = err ?: holder_write_all(holder, bytes);
	return end_change(w, file, holder_publish(holder) ?: err);
}

/* Leaves more extents than one batch of an orphan's or a truncate's work removes. */
static int do_comb(struct workload *w, struct model_node *file)
{
	char *bytes = begin_change(w, file, MODEL_FILE_BYTES);
	int err = 0;

	w->step->partial_ino = file->ino;
	for (size_t at = BLOCK_BYTES; at < MODEL_FILE_BYTES && !err; at += 2 * BLOCK_BYTES)
		err = write_range(w, file->ino, bytes, at, BLOCK_BYTES);
	return end_change(w, file, err);
}

/* It changes nothing in the model, so every state must show the file's bytes. Some passes are
 * abandoned, as by a kill. */
static int do_defrag(struct workload *w, struct model_node *file)
{
	struct defrag pass = { 0 };
	int result;

	do
		result = defrag_step(w->fs, file->ino, &pass);
	while (result > 0 && below(w, 8));
	return pass.ndamaged ? -EIO : MIN(result, 0);
}

static int do_truncate(struct workload *w, struct model_node *file)
{
	struct stat to = { .st_size = below(w, below(w, 3) ? file->data.len_bytes / 2 + 1
							   : MODEL_FILE_BYTES) };

	begin_change(w, file, to.st_size);
	return end_change(w, file, fs_setattr(w->fs, file->ino, &to, FS_SET_SIZE, NULL));
}

static int do_fallocate(struct workload *w, struct model_node *file)
{
	static const int modes[] = { 0, FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE,
				     FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE };
	int mode = modes[below(w, ARRAY_SIZE(modes))];
	struct range range = pick_range(w, file);
	size_t size_bytes = MAX(file->data.len_bytes,
				mode & FALLOC_FL_KEEP_SIZE ? 0 : range.off_bytes + range.len_bytes);
	char *bytes = begin_change(w, file, size_bytes);

	if ((mode & ~FALLOC_FL_KEEP_SIZE) && range.off_bytes < size_bytes)
		memset(bytes + range.off_bytes, 0,
		       MIN(range.len_bytes, size_bytes - range.off_bytes));
	w->step->partial_ino = file->ino;
	return end_change(w, file,
			  fs_fallocate(w->fs, file->ino, mode, range.off_bytes, range.len_bytes));
}

static int do_attribute(struct workload *w)
{
	struct model_node *node = pick_node(w, 0);
	struct stat to = { .st_mode = (node->mode & S_IFMT) | below(w, 01000) };

	touch(w, node->ino);
	if (!below(w, 4)) {
		node->mode = to.st_mode;
		return fs_setattr(w->fs, node->ino, &to, FS_SET_MODE, NULL);
	}
	if (node->xattr.len_bytes && !below(w, 3)) {
		node->xattr = blob_of(NULL, 0);
		return fs_removexattr(w->fs, node->ino, MODEL_XATTR);
	}
	node->xattr = random_blob(w, 1 + below(w, 20000));
	return fs_setxattr(w->fs, node->ino, MODEL_XATTR, node->xattr.bytes, node->xattr.len_bytes,
			   0);
}

/* No state may show an ACL without its mode, or a new inode without the ACLs that it inherits. */
static int do_acl(struct workload *w)
{
	struct model_node *node = pick_node(w, below(w, 2) ? S_IFDIR : 0);
	uint32_t user = 1 + (uint32_t)below(w, 1000);
	mode_t mode = below(w, 01000);

	if (S_ISLNK(node->mode))
		return 0;
	touch(w, node->ino);
	if (S_ISDIR(node->mode) && below(w, 2)) {
		node->default_user = user;
		return sample_set_acl(w->fs, node->ino, ACL_DEFAULT_NAME, mode, user);
	}
	node->access_user = user;
	node->mode = (node->mode & ~0777) | mode;
	return sample_set_acl(w->fs, node->ino, ACL_ACCESS_NAME, mode, user);
}

/* Most often of what has just changed: a file that was written, or a directory with a new name. */
static int do_fsync(struct workload *w)
{
	struct model_node *node =
		w->last_ino && below(w, 4) ? model_node(w->model, w->last_ino) : NULL;

	node = node ?: pick_node(w, 0);
	w->step->promised = MAX(w->step->promised, node->changed);
	return fs_fsync(w->fs, node->ino);
}

static int do_sync(struct workload *w)
{
	w->step->promised = w->index;
	return fs_sync(w->fs);
}

/* By a few blocks, so that the volume stays nearly full and they are soon used. */
static int do_grow(struct workload *w)
{
	if (w->rig->lie) /* it is a commit that must give the lie away */
		return 0;
	for (unsigned i = 0; i < w->rig->ndevs; i++)
		rig_grow(w->rig, i, below(w, 48));
	return fs_grow_open(w->fs, NULL);
}

/* The new group needs a table, which goes in the new blocks or on the metadata device. */
static int do_leap(struct workload *w)
{
	const struct volume *vol = &w->fs->vol;
	unsigned nareas = vol->nareas;

	w->step->what = "leap";
	for (unsigned i = 0; i < vol->label.nmembers; i++)
		rig_grow(w->rig, i, GROUP_BLOCKS / vol->label.nmembers);
	return fs_grow_open(w->fs, NULL) ?: vol->nareas > nareas ? 0 : -ENOSPC;
}

static int do_label(struct workload *w)
{
	if (w->rig->lie)
		return 0;
	snprintf(w->step->label, sizeof(w->step->label), "%u", (unsigned)unit_random(w->rng));
	return fs_set_label(w->fs, w->step->label, NULL);
}

static const struct operation {
	const char *name;
	unsigned weight;
	bool may_hurry;
	int (*run)(struct workload *w);
	int (*run_on_file)(struct workload *w, struct model_node *file);
} operations[] = {
	{ "create", 18, false, do_create, NULL },     { "link", 3, false, do_link, NULL },
	{ "remove", 8, true, do_remove, NULL },       { "rename", 8, true, do_rename, NULL },
	{ "hold", 6, true, do_hold, NULL },           { "write", 18, true, NULL, do_write },
	{ "comb", 4, false, NULL, do_comb },          { "truncate", 7, true, NULL, do_truncate },
	{ "fallocate", 6, true, NULL, do_fallocate }, { "attribute", 5, false, do_attribute, NULL },
	{ "fsync", 15, false, do_fsync, NULL },       { "sync", 2, false, do_sync, NULL },
	{ "publish", 10, true, NULL, do_publish },    { "acl", 4, false, do_acl, NULL },
	{ "defrag", 10, true, NULL, do_defrag },      { "grow", 3, false, do_grow, NULL },
	{ "label", 2, false, do_label, NULL },
};

static const struct operation *pick_operation(struct workload *w)
{
	const struct operation *choice = operations;
	unsigned total = 0;

	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (below(w, total += operations[i].weight) < operations[i].weight)
			choice = &operations[i];
	return choice;
}

static void set_budget(struct fs *fs, uint64_t limit_bytes)
{
	fs_lock(fs);
	fs->vol.budget.limit_bytes = limit_bytes;
	fs_unlock(fs);
}

/* A workload is too small to reach what growth has added. So its search for free blocks is sent to
 * the new group, or to that group's table, which it must pass over. */
static void aim_at_growth(struct fs *fs, bool at_table)
{
	const struct volume *vol = &fs->vol;

	fs_lock(fs);
	for (int kind = 0; kind < SPACE_KINDS && vol->nareas > 1; kind++)
		fs->space.rotors[kind] =
			at_table ? vol->areas[1].block : (vol->ngroups - 1) * GROUP_BLOCKS;
	fs_unlock(fs);
}

/* With next to no memory there is a commit between any two parts of an operation, as there may be
 * in a much larger one. */
static int run_operation(struct workload *w)
{
	const struct operation *operation = pick_operation(w);
	struct model_node *file = pick_node(w, S_IFREG);
	int err = 0;

	w->step->what = operation->name;
	if (w->index % 4)
		aim_at_growth(w->fs, w->index % 4 == 1);
	if (operation->may_hurry && !below(w, 6))
		set_budget(w->fs, TINY_BUDGET_BYTES);
	if (operation->run)
		err = operation->run(w);
	else if (file)
		err = operation->run_on_file(w, file);
	set_budget(w->fs, w->fs->options.cache_bytes);
	return err;
}

static void begin_step(struct workload *w, struct history *history)
{
	const struct step *last = &history->steps[history->nsteps - 1];

	w->index = history->nsteps++;
	w->step = &history->steps[w->index];
	*w->step = (struct step){ .began = rig_clock(w->rig),
				  .promised = last->promised,
				  .after = last->after };
	memcpy(w->step->label, last->label, sizeof(last->label));
	w->model = &w->step->after;
}

struct history *workload_run(struct fs *fs, struct rig *rig, const struct model *start,
			     size_t nsteps, size_t leap_step, uint64_t *rng, struct diag *diag)
{
	struct history *history = malloc(sizeof(*history) + (nsteps + 2) * sizeof(struct step));
	struct workload w = { .fs = fs, .rig = rig, .rng = rng };
	int err = 0, close_err;

	if (!history)
		abort();
	history->nsteps = 1;
	history->steps[0] = (struct step){ .what = "open", .after = *start };
	memcpy(history->steps[0].label, fs->vol.label.name, sizeof(fs->vol.label.name));
	while (history->nsteps <= nsteps && !err) {
		begin_step(&w, history);
		err = w.index == leap_step ? do_leap(&w) : run_operation(&w);
		w.step->ended = rig_clock(rig);
	}
	if (!err) {
		begin_step(&w, history);
		w.step->what = "close";
		w.step->promised = w.index;
	}
	close_err = fs_close(fs);
	w.step->ended = rig_clock(rig);
	if (!err && !close_err)
		return history;
	diag_format(diag, "step %zu, %s: %s", w.index, w.step->what, strerror(-(err ?: close_err)));
	free(history);
	return NULL;
}
