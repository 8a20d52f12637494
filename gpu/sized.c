/* Copies public structs that may grow. */
#include "gpu/sized.h"

#include <errno.h>
#include <stdint.h>

#include "common/util.h"
#include "gpu/error.h"

#define MAX_BYTES 4096U

static int size_of(const void *sized)
{
	uint32_t size = sized ? *(const uint32_t *)sized : 0;

	if (size < sizeof(size) || size > MAX_BYTES)
		return fail(-EINVAL, "set the struct's `size` to its sizeof");
	return (int)size;
}

int sized_copy_in(void *ours, size_t our_bytes, const void *given)
{
	int size = given ? size_of(given) : 0;

	memset(ours, 0, our_bytes);
	if (size <= 0)
		return size;
	for (size_t i = our_bytes; i < (size_t)size; i++)
		if (((const uint8_t *)given)[i])
			return fail(-E2BIG, "a field is set that needs a newer libgpunvme");
	memcpy(ours, given, MIN((size_t)size, our_bytes));
	return 0;
}

int sized_copy_out(void *out, const void *ours, size_t our_bytes)
{
	int size = size_of(out);

	if (size < 0)
		return size;
	memset(out, 0, (size_t)size);
	memcpy(out, ours, MIN((size_t)size, our_bytes));
	*(uint32_t *)out = (uint32_t)size;
	return 0;
}
