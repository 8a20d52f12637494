/* The table that tells clients which files are open for writing, and so may have dirty pages. */
#include <errno.h>
#include <fcntl.h>

#include "fs/clients/internal.h"

int writers_init(struct dma_region *writers)
{
	int err = dma_create(writers, "gpunvme-writers", PROTO_WRITERS * sizeof(uint32_t));

	if (err)
		return err;
	/* Every client sees this table, so none may change it. */
	return fcntl(writers->fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) ? -errno : 0;
}

void clients_count_writer(struct clients *clients, uint64_t ino, int delta)
{
	uint32_t *writers = (uint32_t *)clients->writers.ptr;

	gnv_atomic_add(&writers[ino % PROTO_WRITERS], (uint32_t)delta);
}
