/* The ioctls: a token or a connection for the library, a step of a scrub or of defragmenting,
 * and statistics. */
#include <errno.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>

#include "common/util.h"
#include "driver/proto/commit_ioctl.h"
#include "driver/proto/defrag_ioctl.h"
#include "driver/proto/scrub_ioctl.h"
#include "fs/core/admin_ioctl.h"
#include "fs/core/data/defrag.h"
#include "fs/core/data/lease.h"
#include "fs/core/volume/damage.h"
#include "fs/core/volume/key.h"
#include "fs/fuse/door.h"
#include "fs/fuse/ops.h"

/* `handle` is NULL for a folder. */
static void reply_attach(fuse_req_t req, uint64_t ino, struct handle *handle)
{
	struct clients *clients = server_of(req)->clients;
	struct attach_reply attach;
	int err = 0;

	if (!handle) {
		clients_attach_folder(clients, ino, fuse_req_ctx(req)->uid, &attach);
	} else if (handle->made_as.dir) {
		clients_attach_template(clients, handle->made_as.dir, &handle->made_as.like,
					handle->made_as.made_ns, &attach);
	} else {
		handle->attached = true;
		err = clients_attach_file(clients, ino, handle->oflags, &handle->pass, &attach);
	}
	if (err)
		fuse_reply_err(req, -err);
	else
		fuse_reply_ioctl(req, 0, &attach, sizeof(attach));
}

static void reply_connect(fuse_req_t req, uint64_t ino, const void *in)
{
	const struct fuse_ctx *ctx = fuse_req_ctx(req);
	struct connect_call call;
	struct caller caller;

	memset(&call, 0, sizeof(call));
	memcpy(&call, in, offsetof(struct connect_call, err));
	if (!clients_connect(server_of(req)->clients, ino, ctx->pid, ctx->uid, &call, &caller) ||
	    !call.has_folder || !door_open(req, &call, &caller))
		fuse_reply_ioctl(req, 0, &call, sizeof(call));
}

/* `only_ino` is 0 for the whole volume. */
static void reply_scrub(fuse_req_t req, uint64_t only_ino, const struct scrub_step *last)
{
	struct fs *fs = server_of(req)->fs;
	struct scrub_step step = { 0 };
	struct fs_scrub scrub;
	int result = ops_check_owner(req); /* it reads everyone's files, and gives their names */

	_Static_assert(sizeof(scrub) <= sizeof(step.state), "the state fits");
	if (result) {
		fuse_reply_err(req, -result);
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

/* Moving blocks takes space and wears the devices, so it is for those who could write them. */
static void reply_defrag(fuse_req_t req, uint64_t ino, const struct handle *handle, const void *in)
{
	struct defrag_call call = { 0 };
	struct defrag pass;
	int mode = handle->oflags & O_ACCMODE, result = -EBADF;

	_Static_assert(sizeof(pass) <= sizeof(call.state), "the state fits");
	memcpy(&pass, in, sizeof(pass));
	if (mode == O_WRONLY || mode == O_RDWR)
		result = defrag_step(server_of(req)->fs, ino, &pass);
	if (result < 0) {
		fuse_reply_err(req, -result);
		return;
	}
	memcpy(call.state, &pass, sizeof(pass));
	call.position_bytes = pass.at * BLOCK_BYTES;
	call.moved_bytes = pass.nmoved * BLOCK_BYTES;
	call.damaged_bytes = pass.ndamaged * BLOCK_BYTES;
	call.done = !result;
	fuse_reply_ioctl(req, 0, &call, sizeof(call));
}

static void reply_page(fuse_req_t req, uint64_t ino, const void *in)
{
	struct stats_page page;

	memcpy(&page, in, offsetof(struct stats_page, rows));
	clients_list_stats(server_of(req)->clients, ino, page.scope, page.first, &page);
	fuse_reply_ioctl(req, 0, &page, sizeof(page));
}

static void reply_volume(fuse_req_t req)
{
	struct server *server = server_of(req);
	const struct options *options = server->options;
	struct stats_volume volume = {
		.damaged_blocks = damage_total(server->fs),
		.cache_bytes = options->cache_bytes,
		.stripe_bytes = (uint64_t)lease_layout(server->fs)->stripe_blocks * BLOCK_BYTES,
		.commit_ms = options->commit_ms,
		.direct_group = options->direct_group,
		.discards = !options->no_discard,
	};
	struct statvfs st;

	volume.read_only = !fs_statfs(server->fs, &st) && st.f_flag & ST_RDONLY;
	snprintf(volume.cipher, sizeof(volume.cipher), "%s", key_describe(lease_key(server->fs)));
	clients_get_stats(server->clients, &volume.held);
	fuse_reply_ioctl(req, 0, &volume, sizeof(volume));
}

static void reply_extents(fuse_req_t req, uint64_t ino)
{
	struct fs *fs = server_of(req)->fs;
	struct stats_extents extents = { 0 };
	struct lease *lease;
	int err = lease_take(fs, ino, 0, UINT64_MAX, NULL, NULL, &lease);

	if (err) {
		fuse_reply_err(req, -err);
		return;
	}
	extents.nextents = lease->nextents;
	for (size_t i = 0; i < MIN(lease->nextents, STATS_EXTENTS); i++) {
		extents.first[i].file_block = lease->extents[i].file_block;
		extents.first[i].block = lease->extents[i].block;
		extents.first[i].nblocks = lease->extents[i].nblocks;
	}
	lease_put(fs, lease);
	fuse_reply_ioctl(req, 0, &extents, sizeof(extents));
}

static void op_ioctl(fuse_req_t req, fuse_ino_t ino, unsigned command, void *arg,
		     struct fuse_file_info *fi, unsigned flags, const void *in, size_t in_bytes,
		     size_t out_bytes)
{
	bool is_directory = flags & FUSE_IOCTL_DIR;

	/* The kernel takes both sizes from the command's number, which has its struct's. */
	(void)arg, (void)in_bytes, (void)out_bytes;
	if (command == ATTACH_IOCTL)
		reply_attach(req, ino, is_directory ? NULL : handle_of(fi));
	else if (command == CONNECT_IOCTL)
		reply_connect(req, ino, in);
	else if (command == SCRUB_IOCTL)
		reply_scrub(req, is_directory ? 0 : ino, in);
	else if (command == DEFRAG_IOCTL && !is_directory)
		reply_defrag(req, ino, handle_of(fi), in);
	else if (command == STATS_PAGE_IOCTL)
		reply_page(req, ino, in);
	else if (command == STATS_VOLUME_IOCTL)
		reply_volume(req);
	else if (command == STATS_EXTENTS_IOCTL && !is_directory)
		reply_extents(req, ino);
	else if (command == COMMIT_IOCTL)
		ops_reply_commit(req, in);
	else if (command == WRITABLE_IOCTL)
		ops_reply_writable(req);
	else if (command == ADMIN_DEVICE_IOCTL || command == ADMIN_FIND_IOCTL)
		ops_reply_device(req, command, in);
	else if (command == ADMIN_LABEL_IOCTL || command == ADMIN_GROW_IOCTL)
		ops_reply_change(req, command, in);
	else if (command == FITRIM)
		ops_reply_trim(req, in);
	else
		fuse_reply_err(req, ENOTTY);
}

void ops_add_ioctl(struct fuse_lowlevel_ops *ops)
{
	ops->ioctl = op_ioctl;
}
