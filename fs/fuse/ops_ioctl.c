/* The ioctls: a ticket for the library, and a step of a scrub. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "driver/scrub_ioctl.h"
#include "driver/util.h"
#include "fs/fuse/ops.h"

static void reply_ticket(fuse_req_t req, uint64_t ino, const struct handle *handle)
{
	struct ticket ticket;

	clients_issue_ticket(server_of(req)->clients, ino, handle->oflags, &ticket);
	fuse_reply_ioctl(req, 0, &ticket, sizeof(ticket));
}

/* `only_ino` is 0 for the whole volume. */
static void reply_scrub(fuse_req_t req, uint64_t only_ino, const struct scrub_step *last)
{
	struct fs *fs = server_of(req)->fs;
	uid_t uid = fuse_req_ctx(req)->uid;
	struct scrub_step step = { 0 };
	struct fs_scrub scrub;
	int result;

	_Static_assert(sizeof(scrub) <= sizeof(step.state), "the state fits");
	/* It reads everyone's files, and gives their names. */
	if (uid && uid != geteuid()) {
		fuse_reply_err(req, EPERM);
		return;
	}
	memcpy(&scrub, last->state, sizeof(scrub));
	scrub.ino = scrub.ino ? scrub.ino : only_ino;
	scrub.last_ino = only_ino;
	scrub.done = false;
	result = fs_scrub_step(fs, &scrub);
	if (result < 0) {
		fuse_reply_err(req, -result);
		return;
	}
	memcpy(step.state, &scrub, sizeof(scrub));
	step.ninodes = scrub.ninodes;
	step.data_bytes = scrub.data_bytes;
	step.done = scrub.done;
	step.damaged = (uint32_t)result;
	step.damaged_off_bytes = scrub.damaged_off_bytes;
	step.damaged_len_bytes = scrub.damaged_len_bytes;
	if (scrub.damaged_ino)
		fs_inode_path(fs, scrub.damaged_ino, step.path, sizeof(step.path));
	fuse_reply_ioctl(req, 0, &step, sizeof(step));
}

static void op_ioctl(fuse_req_t req, fuse_ino_t ino, unsigned command, void *arg,
		     struct fuse_file_info *fi, unsigned flags, const void *in, size_t in_bytes,
		     size_t out_bytes)
{
	bool is_directory = flags & FUSE_IOCTL_DIR;

	(void)arg;
	if (command == TICKET_IOCTL && !is_directory && out_bytes >= sizeof(struct ticket))
		reply_ticket(req, ino, handle_of(fi));
	else if (command == SCRUB_IOCTL && MIN(in_bytes, out_bytes) >= sizeof(struct scrub_step))
		reply_scrub(req, is_directory ? 0 : ino, in);
	else
		fuse_reply_err(req, ENOTTY);
}

void ops_add_ioctl(struct fuse_lowlevel_ops *ops)
{
	ops->ioctl = op_ioctl;
}
