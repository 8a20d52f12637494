/* Reading a volume into a model, and comparing models. */
#include "tests/crash/model.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/core/names/acl.h"

struct blob blob_of(const char *bytes, size_t len_bytes)
{
	return (struct blob){ bytes, len_bytes, len_bytes ? crc32c(bytes, len_bytes) : 0 };
}

struct model_node *model_node(const struct model *model, uint64_t ino)
{
	for (size_t i = 0; i < MODEL_NODES; i++)
		if (model->nodes[i].ino == ino)
			return (struct model_node *)&model->nodes[i];
	return NULL;
}

struct model_entry *model_entry(const struct model *model, uint64_t dir, unsigned name)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (model->entries[i].dir == dir && (!dir || model->entries[i].name == name))
			return (struct model_entry *)&model->entries[i];
	return NULL;
}

struct name_text model_name(unsigned name)
{
	struct name_text out;

	snprintf(out.text, sizeof(out.text), "%0*u", name % 2 ? FS_NAME_MAX : 1, name);
	return out;
}

static int read_acl(struct fs *fs, uint64_t ino, const char *name, uint32_t *user)
{
	uint32_t words[11]; /* a version, and five entries of two words */
	ssize_t len = fs_getxattr(fs, ino, name, words, sizeof(words));

	*user = len == sizeof(words) ? words[4] : 0;
	return len == -ENODATA ? 0 : (int)MIN(len, 0);
}

/* One buffer stays in the CPU's cache, and needs no bounce. */
static int read_node(struct model_node *node, struct fs *fs, struct rig *rig, model_known_fn *known,
		     const void *ctx)
{
	_Alignas(BLOCK_BYTES) static char buf[MODEL_FILE_BYTES + BLOCK_BYTES];
	ssize_t len = 0;
	struct stat st;
	char *bytes;
	int err = fs_getattr(fs, node->ino, &st);

	if (err || st.st_size > MODEL_FILE_BYTES)
		return err ?: -EFBIG;
	node->mode = st.st_mode;
	if (S_ISREG(st.st_mode))
		len = fs_read(fs, node->ino, buf, st.st_size + 1, 0);
	else if (S_ISLNK(st.st_mode))
		len = fs_readlink(fs, node->ino, buf);
	if (len < 0)
		return (int)len;
	node->data = blob_of(buf, len);
	node->data.bytes =
		known(ctx, node->ino, node->data) ?: memcpy(rig_alloc(rig, len), buf, len);
	err = read_acl(fs, node->ino, ACL_ACCESS_NAME, &node->access_user)
		      ?: read_acl(fs, node->ino, ACL_DEFAULT_NAME, &node->default_user);
	if (err)
		return err;
	len = fs_getxattr(fs, node->ino, MODEL_XATTR, NULL, 0);
	if (len <= 0)
		return len == -ENODATA ? 0 : (int)len;
	bytes = rig_alloc(rig, len);
	len = fs_getxattr(fs, node->ino, MODEL_XATTR, bytes, len);
	node->xattr = blob_of(bytes, MAX(len, 0));
	return (int)MIN(len, 0);
}

struct reader {
	struct model *model;
	uint64_t dir;
	int error;
};

static bool take_entry(void *ctx, const struct fs_dirent *found)
{
	struct reader *reader = ctx;
	struct model *model = reader->model;
	struct model_entry *entry = model_entry(model, 0, 0);
	struct model_node *node = model_node(model, found->st.st_ino) ?: model_node(model, 0);
	unsigned name = strtoul(found->name, NULL, 10);

	if (*found->name == '.')
		return true;
	if (!entry || !node || strcmp(found->name, model_name(name).text) != 0) {
		reader->error = -EUCLEAN;
		return false;
	}
	node->ino = found->st.st_ino;
	*entry = (struct model_entry){ reader->dir, node->ino, name };
	return true;
}

/* Nodes are added as they are met, so one pass reaches them all. */
int model_read(struct model *model, struct fs *fs, struct rig *rig, model_known_fn *known,
	       const void *ctx)
{
	struct reader reader = { .model = model };
	int err = 0;

	*model = (struct model){ .nodes[0].ino = FS_ROOT_INO };
	for (size_t i = 0; i < MODEL_NODES && model->nodes[i].ino && !err; i++) {
		reader.dir = model->nodes[i].ino;
		err = read_node(&model->nodes[i], fs, rig, known, ctx);
		if (!err && S_ISDIR(model->nodes[i].mode))
			err = fs_readdir(fs, reader.dir, 0, 0, take_entry, &reader) ?: reader.error;
	}
	return err;
}

bool blob_equal(struct blob a, struct blob b)
{
	return a.len_bytes == b.len_bytes && a.crc == b.crc;
}

static bool node_equal(const struct model *a, const struct model *b, uint64_t ino,
		       uint64_t except_ino)
{
	const struct model_node *x = model_node(a, ino), *y = model_node(b, ino);

	return x->mode == y->mode && blob_equal(x->xattr, y->xattr) &&
	       x->access_user == y->access_user && x->default_user == y->default_user &&
	       (ino == except_ino || blob_equal(x->data, y->data));
}

bool model_equal(const struct model *a, const struct model *b, uint64_t except_ino)
{
	int surplus = 0;

	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &a->entries[i], *other;

		surplus += (entry->dir != 0) - (b->entries[i].dir != 0);
		if (!entry->dir)
			continue;
		other = model_entry(b, entry->dir, entry->name);
		if (!other || other->ino != entry->ino || !node_equal(a, b, entry->ino, except_ino))
			return false;
	}
	return !surplus && node_equal(a, b, FS_ROOT_INO, 0);
}

static char byte_at(struct blob blob, size_t at)
{
	return at < blob.len_bytes ? blob.bytes[at] : 0;
}

static bool same_span(struct blob a, struct blob b, size_t at, size_t end)
{
	return end <= b.len_bytes && memcmp(a.bytes + at, b.bytes + at, end - at) == 0;
}

/* Nearly every block is wholly of one or the other. */
bool blob_between(struct blob now, struct blob from, struct blob to)
{
	if (now.len_bytes < from.len_bytes || now.len_bytes > to.len_bytes)
		return false;
	for (size_t at = 0, end; at < now.len_bytes; at = end) {
		end = MIN(at + BLOCK_BYTES, now.len_bytes);
		if (same_span(now, to, at, end) || same_span(now, from, at, end))
			continue;
		for (; at < end; at++)
			if (now.bytes[at] != byte_at(from, at) && now.bytes[at] != to.bytes[at])
				return false;
	}
	return true;
}
