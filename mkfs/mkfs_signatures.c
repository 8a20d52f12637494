/* Runs libblkid on a copy of a device's two ends, where every signature lies. libblkid needs a
 * descriptor and unaligned I/O, and a controller that we drive ourselves offers neither. */
#include "mkfs/mkfs_signatures.h"

#include <blkid.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"

#define END_BYTES (5 * MIB) /* the farthest is the last copy of a LUKS2 header, at 4 MiB */

/* A partition table is found only with the sector size that it was made for. */
static const unsigned sector_sizes[] = { 512, 4096 };

struct device_end {
	uint64_t off_bytes;
	uint64_t len_bytes;
	char *data; /* as it is on the device */
};

struct copy {
	int fd; /* a sparse file in memory, of the device's size */
	struct device_end ends[2];
};

static void copy_free(struct copy *copy)
{
	close_if_open(copy->fd);
	free(copy->ends[0].data);
	free(copy->ends[1].data);
}

static int copy_end(struct block_dev *dev, struct device_end *end, int fd)
{
	int err;

	if (!end->len_bytes)
		return 0;
	end->data = aligned_alloc(BLOCK_BYTES, end->len_bytes);
	if (!end->data)
		return -ENOMEM;
	err = block_read(dev, end->data, end->len_bytes, end->off_bytes);
	if (!err &&
	    pwrite(fd, end->data, end->len_bytes, (off_t)end->off_bytes) != (ssize_t)end->len_bytes)
		err = -ENOMEM;
	return err;
}

/* Call copy_free() whatever the result. */
static int copy_load(struct copy *copy, struct block_dev *dev)
{
	uint64_t size_bytes = round_down(dev->size_bytes, BLOCK_BYTES);
	uint64_t head_bytes = MIN(size_bytes, END_BYTES);
	uint64_t tail_bytes = MIN(size_bytes - head_bytes, END_BYTES);
	int err;

	*copy = (struct copy){
		.fd = memfd_create("signatures", MFD_CLOEXEC),
		.ends = { { 0, head_bytes, NULL }, { size_bytes - tail_bytes, tail_bytes, NULL } },
	};
	if (copy->fd < 0)
		return -ENOMEM;
	if (ftruncate(copy->fd, (off_t)dev->size_bytes) < 0)
		return -EFBIG;
	err = copy_end(dev, &copy->ends[0], copy->fd);
	return err ? err : copy_end(dev, &copy->ends[1], copy->fd);
}

static blkid_probe open_probe(const struct copy *copy, unsigned sector_bytes)
{
	blkid_probe probe = blkid_new_probe();

	if (!probe)
		return NULL;
	if (blkid_probe_set_device(probe, copy->fd, 0, 0) < 0) {
		blkid_free_probe(probe);
		return NULL;
	}
	blkid_probe_set_sectorsize(probe, sector_bytes);
	blkid_probe_enable_superblocks(probe, 1);
	blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_MAGIC |
							 BLKID_SUBLKS_BADCSUM);
	blkid_probe_enable_partitions(probe, 1);
	blkid_probe_set_partitions_flags(probe, BLKID_PARTS_MAGIC | BLKID_PARTS_FORCE_GPT);
	return probe;
}

static int find_in_copy(const struct copy *copy, unsigned sector_bytes, char *kind,
			size_t kind_bytes)
{
	blkid_probe probe = open_probe(copy, sector_bytes);
	const char *type;
	int found = 0;

	if (!probe)
		return -ENOMEM;
	while (!found && blkid_do_probe(probe) == 0) {
		if (blkid_probe_lookup_value(probe, "TYPE", &type, NULL) == 0)
			found = snprintf(kind, kind_bytes, "the signature of %s", type) > 0;
		else if (blkid_probe_lookup_value(probe, "PTTYPE", &type, NULL) == 0)
			found = snprintf(kind, kind_bytes, "a %s partition table", type) > 0;
	}
	blkid_free_probe(probe);
	return found;
}

int signatures_find(struct block_dev *dev, char *kind, size_t kind_bytes)
{
	struct copy copy;
	int found = copy_load(&copy, dev);

	for (size_t i = 0; i < ARRAY_SIZE(sector_sizes) && !found; i++)
		found = find_in_copy(&copy, sector_sizes[i], kind, kind_bytes);
	copy_free(&copy);
	return found;
}

static int wipe_copy(const struct copy *copy, unsigned sector_bytes)
{
	blkid_probe probe = open_probe(copy, sector_bytes);
	int err = probe ? 0 : -ENOMEM;

	while (!err && blkid_do_probe(probe) == 0)
		err = blkid_do_wipe(probe, 0) == 0 ? 0 : -EIO;
	blkid_free_probe(probe);
	return err;
}

static int write_changes(struct block_dev *dev, const struct device_end *end, int fd)
{
	_Alignas(BLOCK_BYTES) char block[BLOCK_BYTES];
	int err = 0;

	for (uint64_t at = 0; at < end->len_bytes && !err; at += BLOCK_BYTES) {
		if (pread(fd, block, BLOCK_BYTES, (off_t)(end->off_bytes + at)) != BLOCK_BYTES)
			err = -EIO;
		else if (memcmp(block, end->data + at, BLOCK_BYTES) != 0)
			err = block_write(dev, block, BLOCK_BYTES, end->off_bytes + at);
	}
	return err;
}

int signatures_wipe(struct block_dev *dev)
{
	struct copy copy;
	int err = copy_load(&copy, dev);

	for (size_t i = 0; i < ARRAY_SIZE(sector_sizes) && !err; i++)
		err = wipe_copy(&copy, sector_sizes[i]);
	for (size_t i = 0; i < ARRAY_SIZE(copy.ends) && !err; i++)
		err = write_changes(dev, &copy.ends[i], copy.fd);
	copy_free(&copy);
	return err;
}
