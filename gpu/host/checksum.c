/* gnv_crc32c(), for programs that keep checksums of their own. */
#include <stdlib.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "gpu/cuda/pointer.h"
#include "gpu/error.h"
#include "gpu/host/visit.h"
#include "gpu/memory/buffers.h"
#include "gpu/settings.h"

#define STEP_BYTES MIB

static void add_host(const uint8_t *ptr, size_t len_bytes, uint32_t *crc)
{
	for (size_t done = 0; done < len_bytes; done += STEP_BYTES)
		*crc = crc32c_extend(*crc, ptr + done, (uint32_t)MIN(len_bytes - done, STEP_BYTES));
}

static int add_device(const struct iovec *iov, cuda_context context, uint64_t since_ns,
		      uint32_t *crc)
{
	uint8_t *bounce = malloc(MIN(iov->iov_len, STEP_BYTES));
	struct visit visit = { 0 };
	struct settings settings;
	int err;

	if (!bounce)
		return fail_errno(-ENOMEM, "cannot compute a checksum");
	err = settings_read(&settings)
		      ?: visit_begin(&visit, context,
				     (struct order){ since_ns, settings.timeout_ms });
	for (size_t done = 0; !err && done < iov->iov_len; done += STEP_BYTES) {
		size_t count = MIN(iov->iov_len - done, STEP_BYTES);

		err = CUDA(cuMemcpyDtoHAsync_v2, bounce, (uintptr_t)iov->iov_base + done, count,
			   visit.stream)
			      ?: CUDA(cuStreamSynchronize, visit.stream);
		if (!err)
			add_host(bounce, count, crc);
	}
	visit_end(&visit);
	free(bounce);
	return err;
}

static int add(const struct iovec *iov, uint64_t since_ns, uint32_t *crc)
{
	const struct target target = target_of(cuda_identify(iov->iov_base, iov->iov_len));
	int err = target_check(&target, iov->iov_len);

	if (err || target.context)
		return err ?: add_device(iov, target.context, since_ns, crc);
	add_host(iov->iov_base, iov->iov_len, crc);
	return 0;
}

int gnv_crc32c(const struct iovec *iov, size_t niov, unsigned flags, uint32_t *crc)
{
	uint64_t since_ns = flags & GNV_UNORDERED ? 0 : now_ns();
	int err = (int)MIN(buffers_check_list(iov, niov), 0);

	if (flags & ~(unsigned)GNV_UNORDERED)
		return fail(-EINVAL, "the only flag of a checksum is GNV_UNORDERED");
	if (!crc)
		return fail(-EFAULT, "the place for the checksum is NULL");
	for (size_t i = 0; i < niov && !err; i++)
		err = iov[i].iov_len ? add(&iov[i], since_ns, crc) : 0;
	return err;
}
