/* The marks that other file systems, RAID sets and partition tables leave on a device. */
#ifndef MKFS_MKFS_SIGNATURES_H
#define MKFS_MKFS_SIGNATURES_H

#include "driver/block/block.h"

/* Returns 0 if there is none, 1 with words such as "a gpt partition table" in `kind`, or -errno. */
int signatures_find(struct block_dev *dev, char *kind, size_t kind_bytes);

/* Erases them all, so that nothing takes the device for what it was. */
int signatures_wipe(struct block_dev *dev);

#endif
