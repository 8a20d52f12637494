/* Creates, checks, sizes and formats devices, with everything that can refuse done first. */
#include "mkfs/mkfs.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/units.h"
#include "driver/nvme/pci.h"
#include "mkfs/mkfs_signatures.h"

#define IMAGE_MODE 0600 /* whoever can read an image can read every file in it */

/* The metadata device, if any, follows the members. */
struct job {
	const struct mkfs_request *request;
	size_t count;
	const char *names[FS_MAX_DEVICES];
	bool created[FS_MAX_DEVICES];
	uint64_t old_bytes[FS_MAX_DEVICES];
	uint64_t new_bytes[FS_MAX_DEVICES];
	struct fs_devices devices;
	const struct fs_key *key;
};

/* Returns false if the name's folder does not exist. */
static bool find_folder(const char *name, char folder[PATH_MAX])
{
	char copy[PATH_MAX];

	snprintf(copy, sizeof(copy), "%s", name);
	return realpath(dirname(copy), folder);
}

/* A mistyped device must not become an image in memory. */
static bool is_among_devices(const char *name)
{
	char folder[PATH_MAX + 1];

	if (!find_folder(name, folder))
		return strncmp(name, "/dev/", 5) == 0;
	memcpy(folder + strlen(folder), "/", 2);
	return strncmp(folder, "/dev/", 5) == 0 && strncmp(folder, "/dev/shm/", 9) != 0;
}

static int create_if_missing(struct job *job, size_t index, struct diag *diag)
{
	const char *name = job->names[index];
	struct pci_address address;
	struct stat st;
	int fd;

	if (!*name || pci_parse_address(name, &address) || lstat(name, &st) == 0 || errno != ENOENT)
		return 0;
	if (is_among_devices(name))
		return diag_set(diag, -ENOENT, "%s: no such device", name);
	if (!job->request->size_bytes)
		return diag_set(diag, -ENOENT,
				"%s: no such file or device; --size creates an image", name);
	fd = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, IMAGE_MODE);
	if (fd < 0)
		return diag_set(diag, -errno, "%s: cannot create it: %m", name);
	job->created[index] = true;
	/* A umask may also take the owner's bits. A file system without modes may refuse this. */
	fchmod(fd, IMAGE_MODE);
	close(fd);
	return 0;
}

static int choose_size(struct job *job, size_t index, struct diag *diag)
{
	const struct block_dev *dev = job->devices.devs[index];
	uint64_t size_bytes = job->request->size_bytes;
	bool is_meta = index == job->request->nmembers;

	if (!size_bytes || (is_meta && dev->size_bytes))
		size_bytes = dev->size_bytes;
	if (!size_bytes && dev->is_file)
		return diag_set(diag, -EINVAL, "%s: the file is empty; give --size", dev->name);
	if (size_bytes > dev->size_bytes && !dev->is_file)
		return diag_set(diag, -EINVAL, "%s: holds only %s, not the %s that --size asks for",
				dev->name, units_size(dev->size_bytes).text,
				units_size(size_bytes).text);
	job->old_bytes[index] = dev->size_bytes;
	job->new_bytes[index] = size_bytes;
	return 0;
}

static int check_unused(struct block_dev *dev, struct diag *diag)
{
	char kind[64];
	int found;

	/* Even a label that this version cannot read marks a volume. */
	found = fs_probe(dev, diag);
	if (found == -EIO)
		return found;
	if (found != -EMEDIUMTYPE)
		return diag_set(diag, -EEXIST, "%s: holds a gpunvme volume; -f overwrites it",
				dev->name);
	found = signatures_find(dev, kind, sizeof(kind));
	if (found < 0)
		return diag_set(diag, found, "%s: cannot read it: %s", dev->name, strerror(-found));
	if (found)
		return diag_set(diag, -EEXIST, "%s: holds %s; -f overwrites it", dev->name, kind);
	return 0;
}

static int format(const struct job *job, struct block_dev *const *devs, bool no_discard,
		  struct fs_info *info, struct diag *diag)
{
	const struct mkfs_request *request = job->request;
	const struct fs_format_options options = {
		.label = request->label,
		.stripe_bytes = request->stripe_bytes,
		.meta = request->meta ? devs[request->nmembers] : NULL,
		.root_uid = geteuid(),
		.root_gid = getegid(),
		.no_discard = no_discard,
		.key = job->key,
	};

	return fs_format(devs, request->nmembers, &options, info, diag);
}

static void pretend(struct block_dev *dev, struct block_req *req)
{
	(void)dev;
	if (req->op == BLOCK_READ)
		memset(req->buf, 0, req->len_bytes);
	block_complete(req, 0);
}

/* Formats stand-ins of the final sizes, so that the core's refusals come before any change. */
static int rehearse(const struct job *job, struct diag *diag)
{
	static const struct block_ops ops = { .submit = pretend };
	struct block_dev stand_ins[FS_MAX_DEVICES], *devs[FS_MAX_DEVICES];

	for (size_t i = 0; i < job->count; i++) {
		stand_ins[i] = (struct block_dev){
			.ops = &ops,
			.name = job->names[i],
			.size_bytes = job->new_bytes[i],
			.mem_align = 1,
			.fd = -1,
			.writable = true,
		};
		devs[i] = &stand_ins[i];
	}
	return format(job, devs, true, NULL, diag);
}

static int grow_images(const struct job *job, struct diag *diag)
{
	size_t i = 0;
	int err;

	while (i < job->count &&
	       (job->new_bytes[i] <= job->old_bytes[i] ||
		ftruncate(job->devices.devs[i]->fd, (off_t)job->new_bytes[i]) == 0))
		i++;
	if (i == job->count)
		return 0;
	err = diag_set(diag, -errno, "%s: cannot make an image of %s there: %m", job->names[i],
		       units_size(job->new_bytes[i]).text);
	while (i--)
		if (job->new_bytes[i] > job->old_bytes[i] &&
		    ftruncate(job->devices.devs[i]->fd, (off_t)job->old_bytes[i]) < 0)
			diag_format(diag, "%s; and %s stays larger than it was", diag->text,
				    job->names[i]);
	return err;
}

/* The first step that cannot be undone. */
static int clear_device(const struct job *job, size_t index, struct diag *diag)
{
	struct block_dev *dev = job->devices.devs[index];
	int err = fs_erase_tails(dev); /* while its size is the old one */

	if (!err && job->request->force)
		err = signatures_wipe(dev);
	if (err)
		return diag_set(diag, err, "%s: cannot erase its signatures: %s", dev->name,
				strerror(-err));
	if (dev->is_file && job->new_bytes[index] < job->old_bytes[index] &&
	    ftruncate(dev->fd, (off_t)job->new_bytes[index]) < 0)
		return diag_set(diag, -errno, "%s: cannot shrink it: %m", dev->name);
	dev->size_bytes = job->new_bytes[index];
	return 0;
}

/* A new image's name must outlast a power cut, as the files synced into it will. */
static void sync_name(const char *name)
{
	char folder[PATH_MAX];
	int fd = find_folder(name, folder) ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;

	if (fd >= 0) {
		fsync(fd);
		close(fd);
	}
}

static void finish_device(const struct job *job, size_t index)
{
	const struct block_dev *dev = job->devices.devs[index];

	if (job->created[index])
		sync_name(dev->name);
	else if (job->request->force && dev->fd >= 0 && !dev->is_file)
		ioctl(dev->fd, BLKRRPART); /* forget partitions that are gone, if there were any */
}

static int make_on_devices(struct job *job, struct fs_info *info, struct diag *diag)
{
	int err = 0;

	for (size_t i = 0; i < job->count && !err; i++)
		err = choose_size(job, i, diag);
	if (!err)
		err = rehearse(job, diag);
	for (size_t i = 0; i < job->count && !err; i++)
		err = (job->request->force ? fs_check_unowned : check_unused)(job->devices.devs[i],
									      diag);
	if (!err && job->request->get_key)
		err = job->request->get_key(job->request->ctx, &job->key, diag);
	if (!err)
		err = grow_images(job, diag);
	for (size_t i = 0; i < job->count && !err; i++)
		err = clear_device(job, i, diag);
	if (!err)
		err = format(job, job->devices.devs, job->request->no_discard, info, diag);
	for (size_t i = 0; i < job->count && !err; i++)
		finish_device(job, i);
	return err;
}

int mkfs_make(const struct mkfs_request *request, struct fs_info *info, struct diag *diag)
{
	struct job job = { .request = request, .count = request->nmembers };
	int err = 0;

	if (request->nmembers > FS_MAX_MEMBERS)
		return diag_set(diag, -EINVAL, "%zu members given; a volume has at most %d",
				request->nmembers, FS_MAX_MEMBERS);
	memcpy(job.names, request->members, request->nmembers * sizeof(*job.names));
	if (request->meta)
		job.names[job.count++] = request->meta;
	for (size_t i = 0; i < job.count && !err; i++)
		err = create_if_missing(&job, i, diag);
	if (!err)
		err = fs_devices_open(job.names, job.count, BLOCK_OPEN_WRITE, &job.devices, diag);
	if (!err) {
		err = make_on_devices(&job, info, diag);
		fs_devices_close(&job.devices);
	}
	for (size_t i = 0; i < job.count && err; i++)
		if (job.created[i])
			unlink(job.names[i]);
	return err;
}
