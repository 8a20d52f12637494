/* The page that all clients see. It tells them which files are open for writing, and so may have
 * dirty pages. */
#include <errno.h>
#include <fcntl.h>

#include "fs/clients/internal.h"

int public_init(struct clients *clients)
{
	struct dma_region *region = &clients->public_region;
	int err = dma_create(region, "gpunvme-public", sizeof(*clients->public));

	if (err)
		return err;
	clients->public = (struct proto_public *)region->ptr;
	return fcntl(region->fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) ? -errno : 0;
}

void clients_count_writer(struct clients *clients, uint64_t ino, int delta)
{
	gnv_atomic_add(&clients->public->writers[ino % PROTO_WRITERS], (uint32_t)delta);
}
