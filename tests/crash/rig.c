/* The recording block back end, and replaying what it recorded. */
#include "tests/crash/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "fs/core/format.h"
#include "fs/core/space/runs.h"
#include "tests/unit/unit.h"

struct rig_memory {
	struct rig_memory *next;
	_Alignas(64) char bytes[];
};

static const char zeros[BLOCK_BYTES];
static const char discarded[BLOCK_BYTES] = { [0 ... BLOCK_BYTES - 1] = 'D' };

static void *alloc_locked(struct rig *rig, size_t len_bytes)
{
	struct rig_memory *memory = aligned_alloc(64, sizeof(*memory) + round_up(len_bytes, 64));

	if (!memory)
		abort();
	memory->next = rig->memory;
	rig->memory = memory;
	return memory->bytes;
}

void *rig_alloc(struct rig *rig, size_t len_bytes)
{
	void *bytes;

	pthread_mutex_lock(&rig->lock);
	bytes = alloc_locked(rig, len_bytes);
	pthread_mutex_unlock(&rig->lock);
	return bytes;
}

static const char *new_contents(const struct rig_event *event, uint64_t index)
{
	return event->data ? event->data + index * BLOCK_BYTES : discarded;
}

static void apply(const char **blocks, const struct rig_event *event)
{
	for (uint64_t i = 0; i < event->nblocks; i++)
		blocks[event->block + i] = new_contents(event, i);
}

static void record(struct rig *rig, struct rig_event event)
{
	rig->events = array_grow(rig->events, rig->nevents, &rig->capacity, sizeof(event));
	if (!rig->events)
		abort();
	rig->events[rig->nevents++] = event;
	apply(rig->disks[event.disk].now, &event);
}

static bool is_skipped(struct rig_disk *disk)
{
	bool after_record = disk->header_written;

	disk->header_written = false;
	return disk->rig->lie ==
	       (after_record ? RIG_SKIPS_FLUSH_AFTER_RECORD : RIG_SKIPS_FLUSH_BEFORE_RECORD);
}

/* The blocks of one write lie side by side, and one long copy is much the fastest. */
static void read_blocks(const char *const *blocks, uint64_t nblocks, char *out)
{
	for (uint64_t i = 0, count; i < nblocks; i += count) {
		for (count = 1;
		     i + count < nblocks && blocks[i] &&
		     (uintptr_t)blocks[i + count] == (uintptr_t)blocks[i] + count * BLOCK_BYTES;)
			count++;
		memcpy(out + i * BLOCK_BYTES, blocks[i] ?: zeros, count * BLOCK_BYTES);
	}
}

static void submit(struct block_dev *dev, struct block_req *req)
{
	struct rig_disk *disk = container_of(dev, struct rig_disk, dev);
	struct rig *rig = disk->rig;
	struct rig_event event = { req->op, disk - rig->disks, req->off_bytes / BLOCK_BYTES,
				   req->len_bytes / BLOCK_BYTES, NULL };

	if (event.block + event.nblocks >
	    __atomic_load_n(&dev->size_bytes, __ATOMIC_RELAXED) / BLOCK_BYTES)
		abort();
	pthread_mutex_lock(&rig->lock);
	if (req->op == BLOCK_WRITE) {
		event.data = memcpy(alloc_locked(rig, req->len_bytes), req->buf, req->len_bytes);
		disk->header_written |=
			event.block == record_block(0, 0) || event.block == record_block(1, 0);
	}
	if (req->op == BLOCK_READ)
		read_blocks(disk->now + event.block, event.nblocks, req->buf);
	if (req->op != BLOCK_READ && !(req->op == BLOCK_FLUSH && is_skipped(disk)))
		record(rig, event);
	pthread_mutex_unlock(&rig->lock);
	block_complete(req, 0);
}

static int measure(struct block_dev *dev, uint64_t *size_bytes, struct diag *diag)
{
	(void)diag;
	*size_bytes = container_of(dev, struct rig_disk, dev)->grown_bytes;
	return 0;
}

static const char **extend(const char **blocks, size_t nold, size_t nblocks)
{
	blocks = reallocarray(blocks, nblocks, sizeof(*blocks));
	if (!blocks)
		abort();
	memset(blocks + nold, 0, (nblocks - nold) * sizeof(*blocks));
	return blocks;
}

static void make_room(struct rig_disk *disk, size_t nblocks)
{
	if (nblocks <= disk->nblocks)
		return;
	disk->start = extend(disk->start, disk->nblocks, nblocks);
	disk->now = extend(disk->now, disk->nblocks, nblocks);
	disk->nblocks = nblocks;
}

void rig_grow(struct rig *rig, unsigned disk, uint64_t nblocks)
{
	uint64_t end = rig->devs[disk]->size_bytes / BLOCK_BYTES;

	pthread_mutex_lock(&rig->lock);
	make_room(&rig->disks[disk], end + nblocks);
	record(rig, (struct rig_event){ .op = BLOCK_READ, .disk = disk, .block = end });
	pthread_mutex_unlock(&rig->lock);
	rig->disks[disk].grown_bytes = (end + nblocks) * BLOCK_BYTES;
}

struct rig *rig_create(unsigned ndevs)
{
	static const char *const names[RIG_MAX_DEVICES] = { "disk0", "disk1", "disk2", "disk3" };
	static const struct block_ops ops = { .submit = submit, .measure = measure };
	struct rig *rig = calloc(1, sizeof(*rig) + ndevs * sizeof(rig->disks[0]));

	if (!rig)
		abort();
	pthread_mutex_init(&rig->lock, NULL);
	for (rig->ndevs = 0; rig->ndevs < ndevs; rig->ndevs++) {
		struct rig_disk *disk = &rig->disks[rig->ndevs];

		disk->rig = rig;
		make_room(disk, RIG_DEVICE_BLOCKS + RIG_SPARE_BLOCKS);
		disk->dev = (struct block_dev){
			.ops = &ops,
			.name = names[rig->ndevs],
			.size_bytes = (uint64_t)RIG_DEVICE_BLOCKS * BLOCK_BYTES,
			.mem_align = BLOCK_BYTES,
			.fd = -1,
			.writable = true,
		};
		rig->devs[rig->ndevs] = &disk->dev;
	}
	return rig;
}

void rig_destroy(struct rig *rig)
{
	while (rig->memory) {
		struct rig_memory *memory = rig->memory;

		rig->memory = memory->next;
		free(memory);
	}
	for (unsigned i = 0; i < rig->ndevs; i++) {
		free(rig->disks[i].start);
		free(rig->disks[i].now);
	}
	free(rig->events);
	free(rig);
}

size_t rig_clock(struct rig *rig)
{
	size_t clock;

	pthread_mutex_lock(&rig->lock);
	clock = rig->nevents;
	pthread_mutex_unlock(&rig->lock);
	return clock;
}

static struct rig *copy_start(const struct rig *rig, size_t clock)
{
	struct rig *copy = rig_create(rig->ndevs);

	copy->lie = rig->lie;
	for (unsigned i = 0; i < rig->ndevs; i++)
		copy->devs[i]->size_bytes = rig->disks[i].dev.size_bytes;
	for (size_t i = rig->nevents; i-- > clock;)
		if (rig->events[i].op == BLOCK_READ)
			copy->devs[rig->events[i].disk]->size_bytes =
				rig->events[i].block * BLOCK_BYTES;
	for (unsigned i = 0; i < rig->ndevs; i++) {
		size_t nblocks = copy->devs[i]->size_bytes / BLOCK_BYTES;

		make_room(&copy->disks[i], nblocks);
		memcpy(copy->disks[i].now, rig->disks[i].start, nblocks * sizeof(char *));
	}
	return copy;
}

static void set_start(struct rig *rig)
{
	for (unsigned i = 0; i < rig->ndevs; i++)
		memcpy(rig->disks[i].start, rig->disks[i].now,
		       rig->disks[i].nblocks * sizeof(char *));
}

bool rig_load(struct rig *rig, unsigned disk, const char *name)
{
	char *bytes = rig_alloc(rig, (size_t)RIG_DEVICE_BLOCKS * BLOCK_BYTES), command[64];
	size_t nblocks;
	FILE *pipe;

	snprintf(command, sizeof(command), "gzip -dc tests/data/%s.img.gz", name);
	pipe = popen(command, "re");
	if (!pipe)
		return false;
	nblocks = fread(bytes, BLOCK_BYTES, RIG_DEVICE_BLOCKS, pipe);
	for (size_t i = 0; i < nblocks; i++)
		rig->disks[disk].start[i] = rig->disks[disk].now[i] = bytes + i * BLOCK_BYTES;
	return !pclose(pipe) && nblocks == RIG_DEVICE_BLOCKS;
}

void rig_wipe_header(struct rig *rig, unsigned disk)
{
	for (size_t i = 0; i < HEADER_BLOCKS; i++)
		rig->disks[disk].start[i] = rig->disks[disk].now[i] = NULL;
}

struct rig *rig_kill(const struct rig *rig, size_t clock)
{
	struct rig *copy = copy_start(rig, clock);

	set_start(copy);
	for (size_t i = 0; i < clock; i++)
		record(copy, rig->events[i]);
	return copy;
}

/* Each block is kept, lost, or a mixture of old and new sectors. */
static void tear(struct rig *rig, const struct rig_event *event, uint64_t *rng)
{
	const char **blocks = rig->disks[event->disk].now + event->block;

	for (uint64_t i = 0; i < event->nblocks; i++) {
		uint64_t dice = unit_random(rng);
		char *mixed;

		if (dice % 4 == 0)
			blocks[i] = new_contents(event, i);
		if (dice % 4 < 2 && event->nblocks > 1)
			continue;
		mixed = memcpy(alloc_locked(rig, BLOCK_BYTES), blocks[i] ?: zeros, BLOCK_BYTES);
		for (size_t at = 0; at < BLOCK_BYTES; at += SECTOR_BYTES)
			if (dice >> (8 + at / SECTOR_BYTES) & 1)
				memcpy(mixed + at, new_contents(event, i) + at, SECTOR_BYTES);
		blocks[i] = mixed;
	}
}

/* How likely a request is to be lost or torn, in sixteenths, is drawn once for the state: a bug may
 * show only when nearly all of them land, or nearly none. */
static void apply_some(struct rig *rig, const struct rig_event **pending, size_t count,
		       uint64_t *rng, struct rig_tally *tally)
{
	static const unsigned odds[][2] = { { 16, 0 }, { 0, 0 }, { 8, 0 }, { 1, 0 },
					    { 14, 1 }, { 1, 2 }, { 5, 6 }, { 0, 16 } };
	const unsigned *odd = odds[unit_random(rng) % ARRAY_SIZE(odds)];

	while (count) {
		size_t pick = unit_random(rng) % count;
		const struct rig_event *event = pending[pick];
		uint64_t dice = unit_random(rng) % 16;

		pending[pick] = pending[--count];
		if (dice < odd[0]) {
			tally->nlost++;
		} else if (dice < odd[0] + odd[1]) {
			tear(rig, event, rng);
			tally->ntorn++;
		} else {
			apply(rig->disks[event->disk].now, event);
			tally->nkept++;
		}
	}
}

struct rig *rig_cut(const struct rig *rig, size_t clock, uint64_t *rng, struct rig_tally *tally)
{
	const struct rig_event **pending = calloc(clock + 1, sizeof(*pending));
	size_t last_flush[RIG_MAX_DEVICES] = { 0 }, npending = 0;
	struct rig *copy = copy_start(rig, clock);

	if (!pending)
		abort();
	for (size_t i = 0; i < clock; i++)
		if (rig->events[i].op == BLOCK_FLUSH)
			last_flush[rig->events[i].disk] = i;
	for (size_t i = 0; i < clock; i++) {
		const struct rig_event *event = &rig->events[i];

		if (i < last_flush[event->disk])
			apply(copy->disks[event->disk].now, event);
		else if (event->nblocks)
			pending[npending++] = event;
	}
	apply_some(copy, pending, npending, rng, tally);
	free(pending);
	set_start(copy);
	return copy;
}
