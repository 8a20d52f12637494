/* File handles. What the program gets is a serial number, so a stale one is found out. */
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "gpu/cufile/dropin.h"

/* One of the program's descriptors, and what it led to when it was registered. */
struct identity {
	uint64_t fd, access, dev, ino;
};

struct handle {
	uintptr_t name;
	struct identity identity;
	unsigned epoch;
	gnv_file *file;
	bool on_ssd;
	bool prepared; /* for streams */
	atomic_uint nrefs;
};

/* Guards the three below. */
DROPIN_LOCK(lock)
static void *by_name, *by_identity; /* for tsearch(); the second has the newest of each */
static uintptr_t last_name;

static int compare_names(const void *left, const void *right)
{
	const struct handle *a = left, *b = right;

	return (a->name > b->name) - (a->name < b->name);
}

static int compare_identities(const void *left, const void *right)
{
	const struct handle *a = left, *b = right;

	return memcmp(&a->identity, &b->identity, sizeof(a->identity));
}

static struct handle *find_name(const void *name)
{
	struct handle key = { .name = (uintptr_t)name };
	struct handle **found = tfind(&key, &by_name, compare_names);

	return found ? *found : NULL;
}

struct handle *handle_get(const void *name, const void *buf)
{
	struct handle *handle;

	lock_take();
	handle = find_name(name);
	if (handle)
		handle->nrefs++;
	lock_drop();
	if (handle && handle->on_ssd)
		buffer_attach(handle->file, buf);
	return handle;
}

static void pick_unprepared(const void *node, VISIT visit, void *arg)
{
	struct handle *handle = *(struct handle *const *)node, **picked = arg;

	(void)visit;
	if (!*picked && !handle->prepared)
		*picked = handle;
	if (*picked && (*picked)->identity.dev == handle->identity.dev)
		handle->prepared = true;
}

struct handle *handle_get_unprepared(void)
{
	struct handle *handle = NULL;

	lock_take();
	twalk_r(by_name, pick_unprepared, &handle);
	if (handle)
		handle->nrefs++;
	lock_drop();
	return handle;
}

gnv_file *handle_file(const struct handle *handle)
{
	return handle->file;
}

bool handle_is_on_ssd(const struct handle *handle)
{
	return handle->on_ssd;
}

void handle_put(struct handle *handle)
{
	int saved = errno;

	if (!handle || handle->nrefs-- > 1)
		return;
	gnv_close(handle->file);
	free(handle);
	errno = saved;
}

static struct dropin_status refuse(int code, int err, const char *why)
{
	return dropin_refuse("cuFileHandleRegister", code, err, why);
}

static struct dropin_status identify(int fd, struct identity *identity)
{
	int oflags = fcntl(fd, F_GETFL);
	struct stat st;

	if (oflags < 0 || fstat(fd, &st))
		return refuse(DROPIN_BAD_VALUE, EBADF, "not an open file");
	if (!S_ISREG(st.st_mode))
		return refuse(DROPIN_BAD_FILE_TYPE, EINVAL, "not a regular file");
	if (oflags & O_PATH || (oflags & O_APPEND && (oflags & O_ACCMODE) != O_RDONLY))
		return refuse(DROPIN_BAD_OPEN_FLAG, EINVAL, "open with O_APPEND or O_PATH");
	*identity = (struct identity){ (uint64_t)fd, (uint64_t)(oflags & (O_ACCMODE | O_SYNC)),
				       st.st_dev, st.st_ino };
	return DROPIN_OK;
}

static bool is_registered(const struct handle *key)
{
	struct handle **found;
	bool registered;

	lock_take();
	found = tfind(key, &by_identity, compare_identities);
	registered = found && (*found)->epoch == dropin_epoch();
	lock_drop();
	return registered;
}

/* A program turns that mode off so as not to fall back unawares. Refusing the file would leave it
 * no way to run there, since some programs have no setting for it. */
static void warn_of_compat(const gnv_file *file)
{
	static atomic_bool warned;

	if (!parameters_allow_compat() && !strcmp(gnv_path_name(file), "local") &&
	    !atomic_exchange(&warned, true))
		fprintf(stderr,
			"gpunvme: compatibility mode is off, but a file takes the local path: %s\n",
			gnv_path_reason(file));
}

static struct dropin_status open_handle(const struct identity *identity, struct handle **out)
{
	struct handle *handle = calloc(1, sizeof(*handle));
	const char *path;
	int err;

	if (!handle)
		return refuse(DROPIN_INTERNAL, ENOMEM, "out of memory");
	/* NVIDIA's library is ordered with no stream, and loaders count on that to overlap. */
	err = gnv_fdopen((int)identity->fd, GNV_UNORDERED, &handle->file);
	if (err) {
		free(handle);
		return refuse(err == -EMFILE || err == -ENFILE ? DROPIN_NO_DESCRIPTOR
							       : DROPIN_INTERNAL,
			      -err, gnv_last_error());
	}
	path = gnv_path_name(handle->file);
	dropin_log("descriptor %d takes the %s path: %s", (int)identity->fd, path,
		   gnv_path_reason(handle->file));
	warn_of_compat(handle->file);
	handle->identity = *identity;
	handle->on_ssd = !strcmp(path, "direct") || !strcmp(path, "relay");
	handle->nrefs = 1;
	*out = handle;
	return DROPIN_OK;
}

/* Returns its name, or NULL if there is no memory. */
static void *list(struct handle *handle)
{
	struct handle **newest = NULL;
	uintptr_t name;

	lock_take();
	name = handle->name = ++last_name;
	handle->epoch = dropin_epoch();
	if (tsearch(handle, &by_name, compare_names))
		newest = tsearch(handle, &by_identity, compare_identities);
	if (newest)
		*newest = handle;
	else
		tdelete(handle, &by_name, compare_names);
	lock_drop();
	return newest ? (void *)name : NULL;
}

static struct dropin_status add(void **name, const struct dropin_descriptor *descriptor)
{
	struct dropin_status status;
	struct handle key, *handle = NULL;

	if (!name || !descriptor || descriptor->type != DROPIN_TYPE_FD)
		return refuse(DROPIN_BAD_VALUE, EINVAL,
			      "a NULL argument, or not a file descriptor");
	status = identify(descriptor->fd, &key.identity);
	if (status.code)
		return status;
	if (is_registered(&key))
		return refuse(DROPIN_HANDLE_EXISTS, EEXIST, "the descriptor is registered already");
	status = open_handle(&key.identity, &handle);
	if (!handle)
		return status;
	*name = list(handle);
	if (*name)
		return DROPIN_OK;
	handle_put(handle);
	return refuse(DROPIN_INTERNAL, ENOMEM, "out of memory");
}

struct dropin_status cuFileHandleRegister(void **name, struct dropin_descriptor *descriptor)
{
	return STATS_COUNT(handles_made, add(name, descriptor));
}

void cuFileHandleDeregister(void *name)
{
	struct handle *handle, **newest;
	int saved = errno;

	lock_take();
	handle = find_name(name);
	if (handle) {
		tdelete(handle, &by_name, compare_names);
		newest = tfind(handle, &by_identity, compare_identities);
		if (newest && *newest == handle)
			tdelete(handle, &by_identity, compare_identities);
	}
	lock_drop();
	STATS_COUNT(handles_ended, ((struct dropin_status){ handle ? 0 : DROPIN_NO_HANDLE, 0 }));
	handle_put(handle);
	errno = saved;
}
