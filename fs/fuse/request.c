/* Looks into a request's header and arguments, as <linux/fuse.h> lays them out. */
#include "fs/fuse/request.h"

#include <fcntl.h>

#include "common/util.h"
#include "driver/proto/defrag_ioctl.h"
#include "driver/proto/scrub_ioctl.h"

#define LARGE_BYTES (128 * KIB)

/* Newer than some systems' headers. */
#define OPCODE_TMPFILE 51
#define OPCODE_STATX 52

bool request_is_slow(const struct fuse_in_header *request)
{
	const struct fuse_write_in *write = (const void *)(request + 1);
	const struct fuse_ioctl_in *call = (const void *)(request + 1);

	switch (request->opcode) {
	case FUSE_WRITE:
		return write->flags & O_DSYNC || request->len >= LARGE_BYTES;
	case FUSE_IOCTL:
		return call->cmd == DEFRAG_IOCTL || call->cmd == SCRUB_IOCTL;
	case FUSE_FSYNC:
	case FUSE_FSYNCDIR:
	case FUSE_SYNCFS:
	case FUSE_FALLOCATE:
	case FUSE_COPY_FILE_RANGE:
		return true;
	default:
		return request->len >= LARGE_BYTES;
	}
}

bool request_is_small_read(const struct fuse_in_header *request)
{
	const struct fuse_read_in *read = (const void *)(request + 1);

	return request->opcode == FUSE_READ && read->size < LARGE_BYTES;
}

void request_recast(struct fuse_in_header *request)
{
	struct fuse_fsync_in *fsync = (void *)(request + 1);

	switch (request->opcode) {
	case OPCODE_STATX:
		/* Some builds of libfuse 3.18 never answer it. An unknown request gets ENOSYS, and
		 * the kernel then uses GETATTR. */
		request->opcode = UINT32_MAX;
		break;
	case OPCODE_TMPFILE: /* it has the same form; libfuse knows it from 3.17 */
		request->opcode = FUSE_CREATE;
		break;
	case FUSE_SYNCFS: /* libfuse has no handler for it */
		*fsync = (struct fuse_fsync_in){ 0 };
		request->opcode = FUSE_FSYNCDIR;
		request->nodeid = REQUEST_WHOLE_VOLUME;
		request->len = sizeof(*request) + sizeof(*fsync);
		break;
	default:
		break;
	}
}
