/* cuFileRead() and cuFileWrite(), and their forms for lists of buffers. */
#include <limits.h>

#include "common/util.h"
#include "gpu/cufile/dropin.h"
#include "gpu/write_whole.h"

struct request {
	const char *call;
	enum stats_call kind;
	enum gnv_direction direction;
	const void *name;
	const struct iovec *iov;
	size_t niov;
	off_t off;
	bool is_bad; /* by an argument that is not here */
};

static bool is_sound(const struct request *request)
{
	size_t total = 0;

	if (request->is_bad || request->off < 0 || (!request->iov && request->niov))
		return false;
	for (size_t i = 0; i < request->niov; i++) {
		const struct iovec *piece = &request->iov[i];

		if ((!piece->iov_base && piece->iov_len) || piece->iov_len > SSIZE_MAX - total)
			return false;
		total += piece->iov_len;
	}
	return true;
}

/* A cuFile write is never short. Going on after one that was brings out the error that cut it. */
static ssize_t write_all(gnv_file *file, const struct iovec *iov, size_t niov, off_t off)
{
	ssize_t done = gnv_pwritev(file, iov, niov, off), start = 0;

	for (size_t i = 0; i < niov && done >= 0; start += (ssize_t)iov[i++].iov_len) {
		ssize_t skip = done - start, left = (ssize_t)iov[i].iov_len - skip;
		ssize_t put = left > 0 ? write_whole(file, (char *)iov[i].iov_base + skip,
						     (size_t)left, off + done)
				       : 0;

		done = put < 0 ? put : done + put;
	}
	return done;
}

static ssize_t move(const struct request *request, const struct handle *handle)
{
	gnv_file *file = handle_file(handle);
	ssize_t result;

	for (size_t i = 1; i < request->niov && handle_is_on_ssd(handle); i++)
		buffer_attach(file, request->iov[i].iov_base);
	result = request->direction == GNV_READ
			 ? gnv_preadv(file, request->iov, request->niov, request->off)
			 : write_all(file, request->iov, request->niov, request->off);
	if (result < 0)
		dropin_refuse(request->call, 0, (int)-result, gnv_last_error());
	return MAX(result, -1);
}

static ssize_t refuse(const struct request *request, int code, int err, const char *why)
{
	return -dropin_refuse(request->call, code, err, why).code;
}

static ssize_t serve(const struct request *request)
{
	bool sound = is_sound(request);
	const void *first = sound && request->niov ? request->iov->iov_base : NULL;
	struct handle *handle = sound ? handle_get(request->name, first) : NULL;
	struct stats_transfer counted =
		stats_begin(request->kind, request->direction, handle, first);
	ssize_t result;

	if (!sound)
		result = refuse(request, DROPIN_BAD_VALUE, EINVAL,
				"a NULL buffer, a negative size or offset, or flags");
	else if (!handle)
		result = refuse(request, DROPIN_NO_HANDLE, EBADF, "no such handle");
	else
		result = move(request, handle);
	stats_end(&counted, request->off, result);
	handle_put(handle);
	return result;
}

ssize_t transfer(enum gnv_direction direction, const void *name, void *base, size_t n, off_t off,
		 off_t buf_off)
{
	const struct iovec piece = { (void *)((uintptr_t)base + (uintptr_t)buf_off), n };

	return serve(&(struct request){ direction == GNV_READ ? "cuFileRead" : "cuFileWrite",
					STATS_PLAIN, direction, name, &piece, 1, off,
					(!base && n) || buf_off < 0 });
}

ssize_t cuFileRead(void *name, void *base, size_t n, off_t off, off_t buf_off)
{
	return transfer(GNV_READ, name, base, n, off, buf_off);
}

ssize_t cuFileWrite(void *name, const void *base, size_t n, off_t off, off_t buf_off)
{
	return transfer(GNV_WRITE, name, (void *)base, n, off, buf_off);
}

ssize_t cuFileReadv(void *name, const struct iovec *iov, size_t niov, off_t off, unsigned flags)
{
	return serve(
		&(struct request){ __func__, STATS_VECTOR, GNV_READ, name, iov, niov, off, flags });
}

ssize_t cuFileWritev(void *name, const struct iovec *iov, size_t niov, off_t off, unsigned flags)
{
	return serve(&(struct request){ __func__, STATS_VECTOR, GNV_WRITE, name, iov, niov, off,
					flags });
}
