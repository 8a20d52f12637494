/* Opening and closing a volume. */
#include <stdlib.h>
#include <string.h>

#include "common/thread.h"
#include "common/units.h"
#include "fs/core/commit.h"
#include "fs/core/names/dir.h"
#include "fs/core/names/orphan.h"
#include "fs/core/open.h"
#include "fs/core/space/release.h"
#include "fs/core/volume/owner.h"

struct fs *fs_alloc(const struct fs_options *options)
{
	struct fs *fs = calloc(1, sizeof(*fs));

	if (!fs)
		return NULL;
	if (options)
		fs->options = *options;
	fs->options.cache_bytes = fs->options.cache_bytes ?: FS_DEFAULT_CACHE_BYTES;
	fs->options.commit_ms = fs->options.commit_ms ?: FS_DEFAULT_COMMIT_MS;
	fs->vol.budget.limit_bytes = fs->options.cache_bytes;
	fs->vol.key = fs->options.key;
	fs->vol.owner = fs->options.owner;
	fs->vol.log = fs->options.log;
	fs->vol.log_ctx = fs->options.log_ctx;

	pthread_mutex_init(&fs->lock, NULL);
	pthread_mutex_init(&fs->invalidate_lock, NULL);
	pthread_cond_init(&fs->wake, NULL);
	pthread_cond_init(&fs->progress, NULL);
	pthread_cond_init(&fs->range_unlocked, NULL);
	pthread_cond_init(&fs->write_buffer.sealed, NULL);
	pthread_cond_init(&fs->write_buffer.drained, NULL);
	return fs;
}

int fs_init_parts(struct fs *fs)
{
	const struct disk_record *record = fs->vol.record;
	int err;

	fs->next_ino = record->next_ino;
	fs->ninodes = record->ninodes;
	memcpy(fs->hash_seed, record->hash_seed, sizeof(fs->hash_seed));
	fs->next_record = record_alloc();
	if (!fs->next_record)
		return -ENOMEM;
	err = space_init(&fs->space, &fs->vol) ?: btree_init(&fs->tree, &fs->space, item_check);
	err = err ?: csum_init(&fs->csums, &fs->vol) ?: table_init(&fs->lives);
	err = err ?: table_init(&fs->holds);
	return err || fs->options.read_only ? err : write_buffer_init(fs);
}

static void free_live(struct table_link *link)
{
	free(container_of(link, struct live, link));
}

static void stop_threads(struct fs *fs)
{
	fs_lock(fs);
	fs->stopping = true;
	pthread_cond_signal(&fs->wake);
	pthread_cond_signal(&fs->write_buffer.sealed);
	fs_unlock(fs);
	while (fs->nthreads)
		pthread_join(fs->threads[--fs->nthreads], NULL);
}

void fs_free(struct fs *fs)
{
	stop_threads(fs);
	if (!fs->options.owner)
		owner_free(fs->vol.owner);
	table_destroy(&fs->lives, free_live);
	table_destroy(&fs->holds, hold_free_group);
	release_destroy(fs);
	write_buffer_destroy(&fs->write_buffer);
	csum_destroy(&fs->csums);
	btree_destroy(&fs->tree);
	space_destroy(&fs->space);
	free(fs->next_record);
	free(fs->vol.record);
	free(fs);
}

static int explain(struct fs *fs, int err, const char *what, const char *fix, struct diag *diag)
{
	const char *name = volume_primary(&fs->vol)->name;

	if (err == -ENOMEM)
		return diag_set(diag, err, "%s: out of memory", name);
	return diag_set(diag, -EUCLEAN, "%s: %s is damaged; %s", name, what, fix);
}

void fs_set_invalidate(struct fs *fs, fs_invalidate_fn *fn, void *ctx)
{
	pthread_mutex_lock(&fs->invalidate_lock);
	fs->invalidate = fn;
	fs->invalidate_ctx = ctx;
	pthread_mutex_unlock(&fs->invalidate_lock);
}

/* Calls already fail. This is for the caches that answer without making one. */
static void recall_all(void *ctx)
{
	struct fs *fs = ctx;
	uint64_t *inos;
	size_t count;

	pthread_mutex_lock(&fs->invalidate_lock);
	fs_lock(fs);
	inos = hold_list(fs, &count);
	for (struct table_link *link = NULL; (link = table_next(&fs->lives, link));)
		pin_note_changed(fs, link->key, 0, UINT64_MAX);
	fs_unlock(fs);
	for (size_t i = 0; fs->invalidate && i <= count; i++)
		fs->invalidate(fs->invalidate_ctx, i ? inos[i - 1] : FS_ROOT_INO);
	pthread_mutex_unlock(&fs->invalidate_lock);
	free(inos);
}

/* What is left of a device that has been cut short may be read. */
static int check_devices(const struct volume *vol, bool writable, struct diag *diag)
{
	int err = vol->headless ? label_explain_headless(vol->headless, diag) : 0;

	for (unsigned i = 0; i < vol->ndevs && !err; i++) {
		struct diag cut;
		uint64_t size_bytes;

		if (writable && header_check_size(vol, i, false, &size_bytes, &cut))
			return diag_set(diag, -EUCLEAN,
					"%s; mount it read-only, or run fsck.gpunvme -y", cut.text);
		if (header_check_size(vol, i, true, &size_bytes, &cut))
			volume_log(vol, "%s", cut.text);
		err = stamp_match(vol, i, diag);
	}
	return err;
}

static int load_volume(struct fs *fs, struct block_dev *const *devs, size_t ndevs,
		       struct diag *diag)
{
	struct owner_options options = { .beat_ms = fs->options.beat_ms,
					 .lost = recall_all,
					 .ctx = fs };
	bool writable = !fs->options.read_only;
	struct volume *vol = &fs->vol;
	int err = vol->owner ? label_match(vol, devs, ndevs, writable, diag)
			     : owner_open(vol, devs, ndevs, writable, &options, diag);

	return err ?: record_load(vol, diag) ?: check_devices(vol, writable, diag);
}

int fs_assemble(struct block_dev *const *devs, size_t ndevs, const struct fs_options *options,
		struct fs **out, struct diag *diag)
{
	struct fs *fs = fs_alloc(options);
	int err = 0;

	if (!fs)
		return diag_set(diag, -ENOMEM, "out of memory");
	if (fs->options.cache_bytes < FS_MIN_CACHE_BYTES)
		err = diag_set(diag, -EINVAL, "a cache of %s is too small; give it at least %s",
			       units_size(fs->options.cache_bytes).text,
			       units_size(FS_MIN_CACHE_BYTES).text);
	err = err ?: load_volume(fs, devs, ndevs, diag);
	if (!err) {
		err = fs_init_parts(fs);
		if (err)
			err = explain(fs, err, "the commit record", "run fsck.gpunvme", diag);
	}
	if (err)
		fs_free(fs);
	else
		*out = fs;
	return err;
}

/* A scrub of a read-only volume may have loaded the summary, with zeros for a damaged page. */
static int load_space(struct fs *fs, struct diag *diag)
{
	int err = fs->space.summary ? space_count_groups(&fs->space) : space_load(&fs->space);

	return err ? explain(fs, err, "the free-space map",
			     "run fsck.gpunvme -y, or mount it read-only", diag)
		   : 0;
}

/* The commit that was found may have been written and never flushed. Reusing the blocks that it
 * freed would then ruin the one before, which is what a power cut would leave. */
int fs_prepare_writes(struct fs *fs, struct diag *diag)
{
	int err = load_space(fs, diag) ?: owner_claim(fs->vol.owner, diag);

	if (err)
		return err;
	err = volume_flush(&fs->vol, true);
	if (err)
		return diag_set(diag, err, "%s: cannot flush the volume's devices: %s",
				volume_primary(&fs->vol)->name, strerror(-err));
	return 0;
}

int fs_hold_headers(struct fs *fs, struct diag *diag)
{
	/* A wide step counts on the free blocks, of which growth may take some for tables. */
	while (fs->committing || fs->wide_ino)
		pthread_cond_wait(&fs->progress, &fs->lock);
	if (!fs->options.read_only && !fs->failed)
		return 0;
	return diag_set(diag, -EROFS, "%s: the volume is read-only",
			volume_primary(&fs->vol)->name);
}

static int check_root(struct fs *fs, struct diag *diag)
{
	struct inode root;
	int err = dir_load(fs, FS_ROOT_INO, &root);

	if (err || root.disk.parent != FS_ROOT_INO)
		return explain(fs, err, "the root directory", "run fsck.gpunvme -y", diag);
	return 0;
}

static int start_threads(struct fs *fs, struct diag *diag)
{
	static void *(*const workers[])(void *) = { commit_worker, write_buffer_worker };
	static const char *const names[] = { "fs-commit", "fs-drain" };
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(workers) && !err; i++) {
		err = thread_start(&fs->threads[i], names[i], workers[i], fs);
		fs->nthreads += !err;
	}
	return err ? diag_set(diag, err, "cannot start a thread: %s", strerror(-err)) : 0;
}

static int start_writing(struct fs *fs, struct diag *diag)
{
	bool skip_inodes = owner_inodes_out(fs->vol.owner);
	int err;

	owner_set_inodes_out(fs->vol.owner, true);
	err = fs_prepare_writes(fs, diag) ?: upgrade_volume(fs, false, skip_inodes, diag);
	fs->orphan_cursor = FS_ROOT_INO;
	return err ?: start_threads(fs, diag);
}

static int start_reading(struct fs *fs, struct diag *diag)
{
	header_check(&fs->vol, false);
	fs->orphan_cursor = FS_ROOT_INO;
	return owner_follow(fs->vol.owner, diag);
}

int fs_start(struct fs *fs, struct diag *diag)
{
	int err;

	fs_lock(fs);
	err = fs->options.read_only ? start_reading(fs, diag) : start_writing(fs, diag);
	fs->started = !err;
	fs_unlock(fs);
	return err;
}

static int turn_writable(struct fs *fs, struct diag *diag)
{
	struct volume *vol = &fs->vol, scratch = { 0 };
	int err;

	if (fs->stays_read_only)
		return diag_set(diag, -EROFS,
				"%s: could not be made writable before; unmount it first",
				volume_primary(vol)->name);
	err = label_match(&scratch, vol->devs, vol->ndevs, true, diag)
		      ?: check_devices(vol, true, diag);
	if (err)
		return err;
	err = write_buffer_init(fs) ? diag_set(diag, -ENOMEM, "out of memory")
				    : start_writing(fs, diag);
	fs->options.read_only = fs->stays_read_only = err != 0;
	return err;
}

int fs_allow_writes(struct fs *fs, struct diag *diag)
{
	int err = 0;

	fs_lock(fs);
	for (unsigned i = 0; i < fs->vol.ndevs && !err; i++)
		err = block_allow_writes(fs->vol.devs[i], diag);
	if (!err && fs->options.read_only)
		err = turn_writable(fs, diag);
	fs_unlock(fs);
	return err;
}

int fs_open(struct block_dev *const *devs, size_t ndevs, const struct fs_options *options,
	    struct fs **out, struct diag *diag)
{
	struct fs *fs;
	int err = fs_assemble(devs, ndevs, options, &fs, diag);

	if (err)
		return err;
	fs_lock(fs);
	err = check_root(fs, diag);
	if (!err && !fs->options.read_only)
		err = load_space(fs, diag);
	fs_unlock(fs);
	if (!err && !fs->options.start_later)
		err = fs_start(fs, diag);
	if (err)
		fs_close(fs);
	else
		*out = fs;
	return err;
}

static int finish(struct fs *fs)
{
	int err;

	commit_all(fs); /* reclaiming may take long, or meet damage; a failure here lasts */
	table_clear(&fs->lives, free_live);
	table_clear(&fs->holds, hold_free_group);
	for (fs->orphan_cursor = FS_ROOT_INO; fs->orphan_cursor;)
		orphan_work(fs);
	err = commit_all(fs);
	while (release_work(fs))
		;
	return err;
}

int fs_close(struct fs *fs)
{
	int err;

	stop_threads(fs);
	fs_lock(fs);
	err = fs->started ? finish(fs) : 0;
	fs_unlock(fs);
	if (fs->started && !fs->options.read_only && !err)
		owner_set_inodes_out(fs->vol.owner, false);
	owner_release(fs->vol.owner);
	fs_free(fs);
	return err;
}
