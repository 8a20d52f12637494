/* The checker's state: the open volume, its messages, and the edits that it plans. */
#include "mkfs/fsck/checker.h"
#include "fs/core/names/dir.h"
#include "fs/core/open.h"
#include "fs/core/txn.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CACHE_BYTES (16 * MIB)

static void keep_detail(void *ctx, const char *line)
{
	struct checker *ck = ctx;

	if (!*ck->detail.text)
		diag_format(&ck->detail, "%s", line);
}

/* As fs_assemble(), which would refuse a record whose counts of used blocks are too high. */
static int assemble_to_check(struct checker *ck, const struct fs_options *options,
			     struct diag *diag)
{
	uint64_t nused_meta, nused_data;
	struct volume *vol;
	int err;

	ck->fs = fs_alloc(options);
	if (!ck->fs)
		return diag_set(diag, -ENOMEM, "out of memory");
	vol = &ck->fs->vol;
	err = label_match(vol, ck->devs, ck->ndevs, ck->options->repair, diag)
		      ?: record_load(vol, diag);
	for (unsigned i = 0; i < vol->ndevs && !err && !ck->options->accept_members; i++)
		if (stamp_match(vol, i, diag))
			err = diag_set(diag, -ESTALE, "%s, or give --accept-members",
				       diag ? diag->text : "");
	if (err)
		return err;
	nused_meta = vol->record->nused_meta;
	nused_data = vol->record->nused_data;
	vol->record->nused_meta = vol->record->nused_data = 0;
	err = fs_init_parts(ck->fs);
	vol->record->nused_meta = nused_meta;
	vol->record->nused_data = nused_data;
	return err ? diag_set(diag, err, "out of memory") : 0;
}

int checker_open(struct checker *ck, bool writable, struct diag *diag)
{
	struct fs_options options = {
		.read_only = !writable,
		.no_discard = true,
		.cache_bytes = CACHE_BYTES,
		.key = ck->options->key,
		.owner = ck->owner,
		.log = keep_detail,
		.log_ctx = ck,
	};

	if (ck->fs)
		fs_free(ck->fs);
	ck->fs = NULL;
	if (!writable)
		return assemble_to_check(ck, &options, diag);
	return fs_assemble(ck->devs, ck->ndevs, &options, &ck->fs, diag)
		       ?: fs_prepare_writes(ck->fs, diag);
}

static void drop_edits(struct checker *ck)
{
	while (ck->edits.count)
		free(ck->edits.at[--ck->edits.count].value);
}

void checker_destroy(struct checker *ck)
{
	drop_edits(ck);
	free(ck->edits.at);
	free(ck->orphans.at);
	free(ck->dirs.at);
	free(ck->inodes.at);
	block_set_destroy(&ck->shared);
	block_set_destroy(&ck->nodes);
	block_set_destroy(&ck->used);
	if (ck->fs)
		fs_free(ck->fs);
}

void checker_fail(struct checker *ck, int err)
{
	ck->error = ck->error ?: err;
}

void checker_progress(const struct checker *ck, const char *stage, uint64_t done, uint64_t total)
{
	if (ck->options->progress)
		ck->options->progress(ck->options->ctx, stage, done, total);
}

struct item_walk {
	struct checker *ck;
	checker_item_fn *fn;
	void *ctx;
	uint64_t ndamaged;
};

static int visit_items(void *ctx, const struct btree_visit *visit)
{
	struct item_walk *walk = ctx;

	walk->ndamaged += !visit->node;
	for (unsigned slot = 0; visit->node && !visit->level && slot < visit->node->nitems;
	     slot++) {
		struct item item = node_item(visit->node, slot);

		walk->fn(walk->ctx, &item);
	}
	return walk->ck->error;
}

int checker_each_item(struct checker *ck, checker_item_fn *fn, void *ctx)
{
	struct item_walk walk = { ck, fn, ctx, 0 };
	int err = btree_walk(&ck->fs->tree, visit_items, &walk);

	if (!err && walk.ndamaged != ck->ndamaged_nodes)
		return diag_set(&ck->detail, -EIO, "two reads of the tree gave different results");
	return err;
}

struct path_text inode_path(struct checker *ck, uint64_t ino)
{
	struct path_text path;

	path_quick(ck->fs, ino, path.text, sizeof(path.text) - FS_NAME_MAX - 1);
	return path;
}

/* It copies the name first: the item may be in the cache, which finding a path disturbs. */
struct path_text entry_path(struct checker *ck, const struct item *dirent)
{
	size_t len = dirent->len_bytes - sizeof(struct disk_dirent);
	struct path_text path = { "" };
	char name[FS_NAME_MAX + 2] = "/";

	memcpy(name + 1, ((const struct disk_dirent *)dirent->value)->name, len);
	if (dirent->key.ino != FS_ROOT_INO)
		path = inode_path(ck, dirent->key.ino);
	memcpy(path.text + strlen(path.text), name, len + 2);
	return path;
}

__attribute__((format(printf, 3, 0))) static void say(struct checker *ck, const char *subject,
						      const char *format, va_list args)
{
	struct diag raw, line;

	if (!ck->options->say)
		return;
	vsnprintf(raw.text, sizeof(raw.text), format, args);
	diag_format(&line, "%s%s%s", subject, *subject ? ": " : "", raw.text);
	ck->options->say(ck->options->ctx, line.text);
}

void remark(struct checker *ck, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say(ck, "", format, args);
	va_end(args);
}

void problem(struct checker *ck, const char *format, ...)
{
	va_list args;

	ck->nproblems++;
	if (ck->quiet)
		return;
	va_start(args, format);
	say(ck, "", format, args);
	va_end(args);
}

void inode_problem(struct checker *ck, uint64_t ino, const char *format, ...)
{
	va_list args;

	ck->nproblems++;
	if (ck->quiet)
		return;
	va_start(args, format);
	say(ck, inode_path(ck, ino).text, format, args);
	va_end(args);
}

bool plan_stage(struct checker *ck, enum stage stage)
{
	if (stage < ck->stage) {
		drop_edits(ck);
		ck->stage = stage;
	}
	return ck->options->repair && stage == ck->stage;
}

void plan_put(struct checker *ck, enum stage stage, struct key key, const void *value,
	      size_t len_bytes)
{
	struct edit edit = { .kind = EDIT_PUT, .key = key, .len_bytes = len_bytes };

	if (!plan_stage(ck, stage))
		return;
	edit.value = malloc(len_bytes + 1);
	if (!edit.value || array_push(ck->edits, edit)) {
		free(edit.value);
		checker_fail(ck, -ENOMEM);
	} else if (len_bytes) {
		memcpy(edit.value, value, len_bytes);
	}
}

void plan_delete(struct checker *ck, enum stage stage, struct key key)
{
	struct edit edit = { .kind = EDIT_DELETE, .key = key };

	if (plan_stage(ck, stage))
		checker_fail(ck, array_push(ck->edits, edit));
}

void plan_move(struct checker *ck, uint64_t ino, struct key from)
{
	struct edit edit = { .kind = EDIT_MOVE, .key = from, .ino = ino };

	if (plan_stage(ck, STAGE_MOVES))
		checker_fail(ck, array_push(ck->edits, edit));
}

int remove_item(struct checker *ck, struct key key)
{
	struct item item;
	int err = btree_find(&ck->fs->tree, key, &item);

	if (err)
		return err == -ENOENT ? 0 : err;
	if (key.type == ITEM_DIRENT)
		remark(ck, "%s: removed this name", entry_path(ck, &item).text);
	return txn_delete(ck->fs, key);
}
