/* Makes leased blocks, and bytes from memory, part of a file in one step.
 *
 * A block that the bytes touch, a lease's ragged edges among them, is merged with what the file has
 * there and goes to a fresh block. A few such blocks may join the write buffer within the step.
 * Many are read and written beforehand, side by side. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/data/data_write.h"
#include "fs/core/data/file_op.h"
#include "fs/core/data/write_lease.h"
#include "fs/core/space/release.h"
#include "gpunvme/span.h"

#define ITEMS_PER_PART 3   /* itself, and the two ends of an extent that it splits */
#define BUFFERED_BLOCKS 32 /* the most that are copied within the step */
#define MERGE_BLOCKS 512   /* at a time */
#define SERIAL_READS 2     /* that take less time than making a queue does */

/* Some bytes of one block. */
struct fragment {
	const char *data;
	uint64_t off_bytes;
	size_t len_bytes;
};

struct merged {
	uint64_t file_block;
	uint64_t block; /* claimed; 0 until then */
	size_t first_fragment, nfragments;
	size_t new_bytes;
};

struct publication {
	struct fs *fs;
	uint64_t ino;
	const struct write_piece *pieces;
	size_t npieces;
	unsigned flags;
	uint64_t end_bytes; /* of what was written */

	/* Claims, cut where written blocks meet unwritten ones, which are freed. */
	struct extent *parts;
	size_t nparts, parts_capacity;
	struct fragment *fragments;
	size_t nfragments, fragments_capacity;
	struct merged *merged;
	size_t nmerged, merged_capacity;

	struct lease *spare; /* blocks for those merged ones that no lease has a place for */
	char *blocks;        /* for merging */
	size_t nbuffered;    /* of them, that go to the write buffer: all or none */
	uint64_t nchanges;   /* that the step has made */
};

/* Joins it to the last part if it can. A claim does not leave its group. */
static int add_block(struct publication *pub, uint64_t file_block, uint64_t block, bool written)
{
	const struct extent part = { file_block, block, 1, !written };
	struct extent *last = pub->nparts ? &pub->parts[pub->nparts - 1] : NULL, *parts;

	if (last && extent_end(last) == part.file_block && last->unwritten == part.unwritten &&
	    last->block + last->nblocks == part.block && part.block % GROUP_BLOCKS) {
		last->nblocks++;
		return 0;
	}
	if (pub->nparts > UINT64_C(2) * WRITE_LEASE_MAX_RUNS)
		return -E2BIG;
	parts = array_grow(pub->parts, pub->nparts, &pub->parts_capacity, sizeof(*parts));
	if (!parts)
		return -ENOMEM;
	pub->parts = parts;
	parts[pub->nparts++] = part;
	return 0;
}

static int start_merged(struct publication *pub, uint64_t file_block)
{
	struct merged *merged;

	if (pub->nmerged && pub->merged[pub->nmerged - 1].file_block == file_block)
		return 0;
	merged = array_grow(pub->merged, pub->nmerged, &pub->merged_capacity, sizeof(*merged));
	if (!merged)
		return -ENOMEM;
	pub->merged = merged;
	merged[pub->nmerged++] = (struct merged){ file_block, .first_fragment = pub->nfragments };
	return 0;
}

/* `claim` is a lease's block for it, or 0. */
static int add_fragment(struct publication *pub, struct fragment fragment, uint64_t claim)
{
	uint64_t file_block = fragment.off_bytes / BLOCK_BYTES;
	struct fragment *fragments;
	struct merged *merged;

	if (!fragment.data)
		return add_block(pub, file_block, claim, false);
	fragments = array_grow(pub->fragments, pub->nfragments, &pub->fragments_capacity,
			       sizeof(*fragments));
	if (fragments)
		pub->fragments = fragments;
	if (!fragments || start_merged(pub, file_block))
		return -ENOMEM;
	fragments[pub->nfragments++] = fragment;
	pub->end_bytes = fragment.off_bytes + fragment.len_bytes;
	merged = &pub->merged[pub->nmerged - 1];
	merged->nfragments++;
	merged->new_bytes += fragment.len_bytes;
	if (claim && merged->block)
		return add_block(pub, file_block, claim, false);
	merged->block |= claim;
	return 0;
}

static int add_bytes(struct publication *pub, const struct write_piece *piece)
{
	int err = 0;

	for (uint64_t done = 0, count; done < piece->len_bytes && !err; done += count) {
		uint64_t at = piece->off_bytes + done;

		count = MIN(piece->len_bytes - done, BLOCK_BYTES - at % BLOCK_BYTES);
		err = add_fragment(
			pub, (struct fragment){ (const char *)piece->data + done, at, count }, 0);
	}
	return err;
}

static int add_leased_block(struct publication *pub, const struct gnv_span *span,
			    const struct write_lease_result *result, uint64_t file_block,
			    uint64_t block)
{
	const struct fragment head = { result->head, span->off_bytes, span->head_bytes };
	const struct fragment tail = { result->tail, file_block * BLOCK_BYTES, span->tail_bytes };
	uint64_t index = file_block - span->first_block;
	bool written;

	if (index >= span->nblocks)
		return add_fragment(pub, file_block < span->first_block ? head : tail, block);
	written = result->written[index / 32] >> index % 32 & 1;
	if (written)
		pub->end_bytes = (file_block + 1) * BLOCK_BYTES;
	return add_block(pub, file_block, block, written);
}

/* Does for the whole blocks what the volume does after writes of its own. */
static int record_checksums(struct publication *pub, const struct gnv_span *span,
			    const uint32_t *crcs, size_t first_part)
{
	int err = 0;

	for (size_t i = first_part; i < pub->nparts && !err; i++) {
		struct lease_extent run = extent_run(&pub->parts[i]);
		uint64_t skip = span->first_block - MIN(run.file_block, span->first_block);

		if (pub->parts[i].unwritten || skip >= run.nblocks)
			continue;
		run = (struct lease_extent){ run.file_block + skip, run.block + skip,
					     run.nblocks - skip };
		err = csum_store(&pub->fs->csums, pub->ino, &run,
				 crcs + (run.file_block - span->first_block));
	}
	for (uint32_t i = 0; i < pub->fs->vol.layout.nmembers; i++)
		pub->fs->vol.unflushed[i] = true;
	return err;
}

static int add_lease(struct publication *pub, const struct write_piece *piece)
{
	const struct gnv_span span = gnv_span_of(piece->off_bytes, piece->len_bytes);
	size_t first_part = pub->nparts - !!pub->nparts; /* which the lease's first may join */
	int err = 0;

	for (uint64_t i = 0; i < piece->lease->nextents; i++) {
		const struct lease_extent *claim = &piece->lease->extents[i];

		for (uint64_t at = 0; at < claim->nblocks && !err; at++)
			err = add_leased_block(pub, &span, &piece->result, claim->file_block + at,
					       claim->block + at);
	}
	return err ?: record_checksums(pub, &span, piece->result.crcs, first_part);
}

/* Finds a block for each merged one that has none, and makes parts of them all. */
static int place_merged(struct publication *pub)
{
	uint64_t nspares = 0, index = 0, at = 0;
	int err = 0;

	for (size_t i = 0; i < pub->nmerged; i++)
		nspares += !pub->merged[i].block;
	if (nspares)
		err = write_lease_take(pub->fs, pub->ino, pub->merged->file_block * BLOCK_BYTES,
				       nspares * BLOCK_BYTES - 1, &pub->spare);
	for (struct merged *merged = pub->merged; merged < pub->merged + pub->nmerged && !err;
	     merged++) {
		if (!merged->block) {
			merged->block = pub->spare->extents[index].block + at++;
			if (at == pub->spare->extents[index].nblocks)
				index++, at = 0;
		}
		err = add_block(pub, merged->file_block, merged->block, true);
	}
	return err;
}

/* No lock is held. */
static int plan(struct publication *pub)
{
	uint64_t end_bytes = 0;
	int err = 0;

	for (const struct write_piece *piece = pub->pieces;
	     piece < pub->pieces + pub->npieces && !err; piece++) {
		if (piece->off_bytes < end_bytes || !piece->len_bytes)
			return -EINVAL;
		if (!file_can_hold(piece->off_bytes, piece->len_bytes))
			return -EFBIG;
		end_bytes = piece->off_bytes + piece->len_bytes;
		err = piece->lease ? add_lease(pub, piece) : add_bytes(pub, piece);
	}
	if (err || !pub->nmerged)
		return err;
	if (pub->flags & WRITE_BEHIND &&
	    pub->nmerged <= MIN(BUFFERED_BLOCKS, pub->fs->write_buffer.capacity))
		pub->nbuffered = pub->nmerged;
	pub->blocks = aligned_alloc(BLOCK_BYTES, MIN(pub->nmerged, MERGE_BLOCKS) * BLOCK_BYTES);
	return pub->blocks ? place_merged(pub) : -ENOMEM;
}

static void end_read(struct fs_read *read, ssize_t result)
{
	if (result < 0)
		*(int *)read->ctx = (int)result;
	else
		memset((char *)read->buf + result, 0, BLOCK_BYTES - (size_t)result);
}

/* No lock is held. Gives those blocks as they are to be, in pub->blocks. `queue` may be NULL. */
static int merge(struct publication *pub, const struct merged *merged, size_t count,
		 struct block_queue *queue)
{
	struct fs_read *reads = calloc(count, sizeof(*reads));
	int err = reads ? 0 : -ENOMEM;

	for (size_t i = 0; i < count && !err; i++) {
		struct fs_read *read = &reads[i];

		*read = (struct fs_read){ pub->ino,    merged[i].file_block * BLOCK_BYTES,
					  BLOCK_BYTES, pub->blocks + i * BLOCK_BYTES,
					  end_read,    &err };
		if (merged[i].new_bytes == BLOCK_BYTES)
			continue;
		if (!queue)
			end_read(read, fs_read(pub->fs, pub->ino, read->buf, BLOCK_BYTES,
					       read->off_bytes));
		else
			fs_read_start(pub->fs, queue, read);
		if (queue && i % 32 == 31)
			block_queue_poll(queue, false);
	}
	if (queue)
		block_queue_drain(queue);
	free(reads);
	for (size_t i = 0; i < count && !err; i++) {
		const struct fragment *fragment = &pub->fragments[merged[i].first_fragment];

		for (size_t left = merged[i].nfragments; left; left--, fragment++)
			memcpy(pub->blocks + i * BLOCK_BYTES + fragment->off_bytes % BLOCK_BYTES,
			       fragment->data, fragment->len_bytes);
	}
	return err;
}

static struct lease_extent run_of(const struct merged *merged)
{
	return (struct lease_extent){ merged->file_block, merged->block, 1 };
}

/* No lock is held. */
static int write_merged(struct publication *pub, const struct merged *merged, size_t count)
{
	struct data_write write;

	data_write_init(&write, pub->fs, count);
	for (size_t i = 0; i < count; i++)
		data_write_add(&write, pub->ino, run_of(&merged[i]), pub->blocks + i * BLOCK_BYTES);
	return data_write_run(&write);
}

/* May wait. */
static int merge_all(struct publication *pub)
{
	struct block_queue *queue = NULL;
	size_t nreads = 0;
	int err = 0;

	if (!pub->nmerged)
		return 0;
	fs_unlock(pub->fs);
	for (size_t i = 0; i < pub->nmerged; i++)
		nreads += pub->merged[i].new_bytes < BLOCK_BYTES;
	if (nreads > SERIAL_READS)
		err = block_queue_create(&queue);
	for (size_t first = 0; first < pub->nmerged && !err; first += MERGE_BLOCKS) {
		size_t count = MIN(pub->nmerged - first, MERGE_BLOCKS);

		err = merge(pub, pub->merged + first, count, queue);
		if (!err && !pub->nbuffered)
			err = write_merged(pub, pub->merged + first, count);
	}
	if (queue)
		block_queue_destroy(queue);
	fs_lock(pub->fs);
	return err;
}

/* What the step may touch. */
struct reach {
	uint64_t nextents, nleaves, nlookups;
	struct key_range leaf; /* the last */
};

/* May wait. Looking also brings the items into the cache, and finds a damaged node while the step
 * can still be refused. */
static int survey(struct publication *pub, const struct write_piece *piece, struct reach *reach)
{
	uint64_t at = piece->off_bytes / BLOCK_BYTES;
	uint64_t end = div_round_up(piece->off_bytes + piece->len_bytes, BLOCK_BYTES);
	const struct key key = { pub->ino, ITEM_EXTENT, at };
	struct btree_visit path[MAX_HEIGHT];
	struct fs *fs = pub->fs;
	struct extent old;
	int err = 0;

	if (!reach->nleaves || key_compare(key, reach->leaf.high) >= 0) {
		err = fetching(fs, btree_list_path(&fs->tree, key, false, &reach->leaf, path));
		reach->nleaves++;
	}
	while (err >= 0) {
		fs_give_way(fs, ++reach->nlookups);
		err = fetching(fs, extent_next(fs, pub->ino, at, end, &old));
		if (!err && ++reach->nextents > WRITE_LEASE_MAX_RUNS)
			return -E2BIG;
		at = err ? at : extent_end(&old);
	}
	return err == -ENOENT ? 0 : err;
}

/* May wait. */
static int begin_step(struct publication *pub)
{
	struct write_buffer *buffer = &pub->fs->write_buffer;
	struct reach reach = { 0 };
	int err = 0;

	for (size_t i = 0; i < pub->npieces && !err; i++)
		err = survey(pub, &pub->pieces[i], &reach);
	while (!err) {
		err = txn_begin_wide(pub->fs, ITEMS_PER_PART * (reach.nextents + pub->nparts),
				     reach.nleaves - 1);
		if (err || write_buffer_takes(buffer, pub->nbuffered))
			break;
		err = write_buffer_drain(pub->fs, buffer->filling);
	}
	return err;
}

static int map_part(struct publication *pub, struct inode *inode, struct extent part)
{
	struct fs *fs = pub->fs;

	while (part.nblocks) {
		struct extent piece;
		int err = extent_map(fs, inode->ino, part.file_block, extent_end(&part), &piece);

		piece = (struct extent){ part.file_block, part.block, err ? 0 : piece.nblocks,
					 false };
		pin_note_changed(fs, inode->ino, piece.file_block, extent_end(&piece));
		err = err ?: extent_replace(fs, inode, &piece) ?: txn_give_way(fs, inode, ++pub->nchanges);
		if (err)
			return err;
		part.file_block += piece.nblocks;
		part.block += piece.nblocks;
		part.nblocks -= piece.nblocks;
	}
	return 0;
}

/* The one step. Once it has begun, a failure stops all commits. */
static int step(struct publication *pub)
{
	struct fs *fs = pub->fs;
	struct inode inode;
	int err = inode_load(fs, pub->ino, &inode);

	if (err)
		return err;
	for (size_t i = 0; i < pub->npieces; i++)
		if (pub->pieces[i].lease)
			write_lease_spend(pub->pieces[i].lease);
	if (pub->spare)
		write_lease_spend(pub->spare);
	for (size_t i = 0; i < pub->nbuffered; i++) {
		struct lease_extent run = run_of(&pub->merged[i]);

		write_buffer_add(&fs->write_buffer, pub->ino, &run, pub->blocks + i * BLOCK_BYTES);
	}
	for (const struct extent *part = pub->parts; part < pub->parts + pub->nparts && !err;
	     part++) {
		if (part->unwritten)
			release_claim(fs, (struct run){ part->block, part->nblocks });
		err = part->unwritten ? txn_give_way(fs, &inode, ++pub->nchanges)
				      : map_part(pub, &inode, *part);
	}
	if (err) {
		fs->torn_ino = inode.ino;
		return txn_check(fs, err);
	}
	if (pub->flags & WRITE_DROP_SET_IDS)
		inode_drop_set_ids(&inode.disk);
	return pub->end_bytes ? file_changed(fs, &inode, 0, 0, pub->end_bytes) : 0;
}

static int publish(struct publication *pub)
{
	const struct write_piece *last = &pub->pieces[pub->npieces - 1];
	struct file_op op;
	int err = file_begin(pub->fs, pub->ino, pub->pieces->off_bytes / BLOCK_BYTES,
			     div_round_up(last->off_bytes + last->len_bytes, BLOCK_BYTES), &op);

	if (err)
		return err;
	err = merge_all(pub) ?: begin_step(pub);
	if (!err) {
		err = step(pub);
		txn_end_wide(pub->fs);
	}
	file_end(&op);
	return err;
}

int write_publish(struct fs *fs, uint64_t ino, const struct write_piece *pieces, size_t count,
		  unsigned flags)
{
	struct publication pub = { fs, ino, pieces, count, .flags = flags };
	int err = plan(&pub);

	if (!err && count) {
		fs_lock(fs);
		err = publish(&pub);
		fs_unlock(fs);
	}
	if (pub.spare)
		write_lease_put(fs, pub.spare);
	free(pub.parts);
	free(pub.fragments);
	free(pub.merged);
	free(pub.blocks);
	return err;
}
