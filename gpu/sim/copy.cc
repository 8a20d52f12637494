/* The test double's copies and fills. Each is as asynchronous as the driver API allows. */
#include "gpu/sim/driver.h"

namespace simt
{
enum class Side {
	host,
	device,
	either
};

/* One end of a copy. */
struct End {
	uintptr_t address;
	Side side;
	bool pageable = false, on_host = false;

	End(const void *host) : address((uintptr_t)host), side(Side::host)
	{
	}
	End(CUdeviceptr at, Side s = Side::device) : address(at), side(s)
	{
	}

	bool resolve(size_t size)
	{
		const Memory *memory = find_memory(address);

		pageable = !memory;
		on_host = !memory || memory->kind != Kind::device;
		if (!memory)
			return address && side != Side::device && !find_reservation(address).size;
		if (side == Side::host && !on_host)
			return false;
		/* DMA reaches the pages that were registered, whatever is at their address now. */
		address = memory->on_device(address);
		return is_mapped(*memory, address, size);
	}
};

static CUresult copy(End dst, End src, size_t size, CUstream stream, bool async)
{
	std::shared_ptr<char[]> staged;

	if (!size)
		return CUDA_SUCCESS;
	if (!dst.resolve(size) || !src.resolve(size))
		return CUDA_ERROR_INVALID_VALUE;
	bool wait = dst.pageable || (!async && (dst.on_host || src.on_host));

	if (src.pageable && !wait) {
		staged.reset(new char[size]);
		src.address = (uintptr_t)memcpy(staged.get(), (void *)src.address, size);
	}
	auto run = [dst, src, size, staged] {
		memmove((void *)dst.address, (void *)src.address, size);
		return CUDA_SUCCESS;
	};

	driver().counters.copies++;
	return enqueue(stream, { run, true, true }, wait);
}

static CUresult fill(End dst, int value, size_t size, CUstream stream, bool async)
{
	if (!size)
		return CUDA_SUCCESS;
	if (!dst.resolve(size))
		return CUDA_ERROR_INVALID_VALUE;
	auto run = [=] {
		memset((void *)dst.address, value, size);
		return CUDA_SUCCESS;
	};

	return enqueue(stream, { run, true, true }, !async && dst.on_host);
}
} // namespace simt

using namespace simt;

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t size)
{
	SIMT_ENTER(context);
	return copy({ dst, Side::either }, { src, Side::either }, size, nullptr, false);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream)
{
	SIMT_ENTER(context);
	return copy({ dst, Side::either }, { src, Side::either }, size, stream, true);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr dst, const void *src, size_t size)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, nullptr, false);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t size, CUstream stream)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, stream, true);
}

CUresult cuMemcpyDtoH_v2(void *dst, CUdeviceptr src, size_t size)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, nullptr, false);
}

CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t size, CUstream stream)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, stream, true);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr dst, CUdeviceptr src, size_t size)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, nullptr, false);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream)
{
	SIMT_ENTER(context);
	return copy(dst, src, size, stream, true);
}

/* Every source is read in the stream's order, whatever its attributes allow. */
CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
			       CUmemcpyAttributes *, size_t *, size_t, CUstream stream)
{
	SIMT_ENTER(context);
	CUresult error = stream && dsts && srcs && sizes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;

	for (size_t i = 0; i < count && !error; i++)
		error = copy({ dsts[i], Side::either }, { srcs[i], Side::either }, sizes[i], stream,
			     true);
	return error;
}

CUresult cuMemsetD8_v2(CUdeviceptr dst, unsigned char value, size_t size)
{
	SIMT_ENTER(context);
	return fill(dst, value, size, nullptr, false);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream)
{
	SIMT_ENTER(context);
	return fill(dst, value, size, stream, true);
}
