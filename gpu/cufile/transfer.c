/* cuFileRead() and cuFileWrite(). */
#include <limits.h>

#include "gpu/cufile/dropin.h"
#include "gpu/write_whole.h"

ssize_t transfer(enum gnv_direction direction, const void *name, void *base, size_t n, off_t off,
		 off_t buf_off)
{
	const char *call = direction == GNV_READ ? "cuFileRead" : "cuFileWrite";
	char *buf = (char *)((uintptr_t)base + (uintptr_t)buf_off);
	struct handle *handle;
	ssize_t result;

	if ((!base && n) || n > SSIZE_MAX || off < 0 || buf_off < 0)
		return -dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL,
				      "a NULL buffer, or a negative size or offset")
				.code;
	handle = handle_get(name, buf);
	if (!handle)
		return -dropin_refuse(call, DROPIN_NO_HANDLE, EBADF, "no such handle").code;
	result = direction == GNV_READ ? gnv_pread(handle_file(handle), buf, n, off)
				       : write_whole(handle_file(handle), buf, n, off);
	if (result < 0)
		dropin_refuse(call, 0, (int)-result, gnv_last_error());
	handle_put(handle);
	return result < 0 ? -1 : result;
}

ssize_t cuFileRead(void *name, void *base, size_t n, off_t off, off_t buf_off)
{
	return transfer(GNV_READ, name, base, n, off, buf_off);
}

ssize_t cuFileWrite(void *name, const void *base, size_t n, off_t off, off_t buf_off)
{
	return transfer(GNV_WRITE, name, (void *)base, n, off, buf_off);
}
