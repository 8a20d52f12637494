/* Reading and writing files from CUDA kernels.
 *
 *	gnv_view view;
 *	gnv_view_get(file, NULL, &view);
 *	kernel<<<grid, block, 0, stream>>>(view, ...);
 *	int err = gnv_view_put(view, stream);
 *
 * Caveats first:
 * - Calls return a count or -errno. gnv_view_put() reports the first error of any thread, with
 *   its cause, so a kernel may ignore the results.
 * - A timeout fails every later call on the view, and until the view is put the controller may
 *   still reach a gnv_mem_*() buffer that a call named.
 * - The _warp and _block calls must be made by every thread of the warp or block, and their buffer
 *   must be in global or shared memory. They synchronize those threads before and after.
 * - The calls are compiled into the caller. With a library of another device ABI they return
 *   -EPROTO, and gnv_view_put() says to rebuild.
 * - Define GNV_WITHOUT_CACHE or GNV_WITHOUT_CIPHER before including this, to leave that code out.
 *   The first makes reads ignore a view's cache. With the second, calls that would have to do an
 *   encrypted file's cipher return -ENOTSUP.
 * - Needs sm_70 or later. NVRTC compiles it too, with no other header. */
#ifndef GPUNVME_DEVICE_CUH
#define GPUNVME_DEVICE_CUH

#ifndef __CUDACC_RTC__
#include "gpunvme.h"
#endif
#include "gpunvme/async.h"
#include "gpunvme/call.h"
#include "gpunvme/runtime.h"

/* Reads */

/* Reads `n` bytes at `off` into `dst`, at any alignment, in global, shared or local memory.
 *
 * Any thread may call it, under any divergence. Lanes that arrive together wait together, and
 * those that want the same block share a command. Short only at the end of the file. After an error
 * the contents of `dst` are undefined. -EIO: a media error or a wrong checksum. -ETIMEDOUT: the
 * controller stopped answering. -EINVAL: `off` is negative. -EBADF: it is a write view. */
GNV_INLINE ssize_t gnv_read(gnv_view view, void *dst, size_t n, off_t off)
{
	return gnv_call(GNV_BY_THREAD, false, view.state, dst, n, off);
}

/* One large read, whose commands, checksums and copies the threads share. They all pass the same
 * arguments, and all get the same result. */
GNV_INLINE ssize_t gnv_read_warp(gnv_view view, void *dst, size_t n, off_t off)
{
	return gnv_call(GNV_BY_WARP, false, view.state, dst, n, off);
}

GNV_INLINE ssize_t gnv_read_block(gnv_view view, void *dst, size_t n, off_t off)
{
	return gnv_call(GNV_BY_BLOCK, false, view.state, dst, n, off);
}

/* Reads a row for each lane: its own `dst`, `n` (which may be 0), `off` and file, and its own
 * result. The lanes check and copy each row together, so their accesses coalesce. */
GNV_INLINE ssize_t gnv_gather_warp(gnv_view view, void *dst, size_t n, off_t off)
{
	return gnv_call(GNV_BY_LANES, false, view.state, dst, n, off);
}

/* Starts a gnv_read(), and never waits. If tickets hold less than half of the queue, it submits one
 * command for the front of the range; whatever is left is read when the ticket is awaited. So a
 * thread may hold any number of tickets. Leave `dst` alone until then, or until the view is put. */
GNV_INLINE gnv_ticket gnv_read_async(gnv_view view, void *dst, size_t n, off_t off)
{
	uint32_t warp = __activemask();
	gnv_ticket ticket = {};
	uint32_t fault;

	if (!gnv_view_enter(view.state->view)) {
		ticket.result = -EPROTO;
		return ticket;
	}
	fault = gnv_read_begin(view.state, dst, n, off, &ticket.request);
	ticket.result =
		fault ? gnv_view_fail(view.state->view, fault) : (int64_t)ticket.request.len_bytes;
	gnv_compiler_barrier();
	gnv_ticket_start(warp, &ticket);
	return ticket;
}

/* Finishes the read, and returns what gnv_read() would have; and the same if it is called again.
 * A ticket may be moved, but only one copy may be awaited. A zeroed ticket gives 0. */
GNV_INLINE ssize_t gnv_await(gnv_ticket *ticket)
{
	ssize_t result;

	gnv_compiler_barrier();
	result = gnv_ticket_finish(__activemask(), ticket);
	gnv_compiler_barrier();
	return result;
}

/* Writes, through a view from gnv_view_get_writable() */

/* Writes `n` bytes at `off` in the file, from memory of any kind and alignment, which it never
 * changes and which must not change meanwhile. Any thread may call it, under any divergence.
 *
 * -EINVAL unless the bytes are in the view's range, and each of their ends is a multiple of 4096 or
 * an end of that range. -EBADF: it is a read view. A block may be written again; of two writes at
 * the same time, one wins each whole block. After any error, the view publishes nothing. */
GNV_INLINE ssize_t gnv_write(gnv_view view, const void *src, size_t n, off_t off)
{
	return gnv_call(GNV_BY_THREAD, true, view.state, (void *)src, n, off);
}

/* One large write, as gnv_read_warp() and gnv_read_block() are one large read. */
GNV_INLINE ssize_t gnv_write_warp(gnv_view view, const void *src, size_t n, off_t off)
{
	return gnv_call(GNV_BY_WARP, true, view.state, (void *)src, n, off);
}

GNV_INLINE ssize_t gnv_write_block(gnv_view view, const void *src, size_t n, off_t off)
{
	return gnv_call(GNV_BY_BLOCK, true, view.state, (void *)src, n, off);
}

/* The files of a view from gnv_view_get_many(), which itself reads the first */

GNV_INLINE size_t gnv_view_nfiles(gnv_view view)
{
	return gnv_view_enter(view.state->view) ? view.state->view->nfiles : 0;
}

/* A view of file `index`, with that file's size. Past the last file the view fails with -ERANGE,
 * and so does each read of what this returns. */
GNV_INLINE gnv_view gnv_view_file(gnv_view view, size_t index)
{
	struct gnv_view_state *all = view.state->view;

	if (!gnv_view_enter(all))
		return view;
	if (index >= all->nfiles)
		gnv_view_fail(all, GNV_FAULT_NO_FILE);
	view.state = &all->files[gnv_min(index, all->nfiles)];
	view.size = view.state->map.size_bytes;
	return view;
}

namespace gnv
{
/* Part of a file as a read-only array, which may be larger than the GPU's memory. Give its view a
 * cache, or each access costs a command. Make it on the host or device, and pass it by value. */
template <class T> class array
{
	static_assert(__is_trivially_copyable(T), "an element is read as its bytes");

public:
	/* At most `count` elements from `first_off` on, at any alignment: those that are whole. */
	__host__ __device__ explicit array(gnv_view view, uint64_t first_off = 0,
					   uint64_t count = UINT64_MAX)
	    : view_(view), first_off_(first_off),
	      size_(first_off < view.size ? (view.size - first_off) / sizeof(T) : 0)
	{
		size_ = count < size_ ? count : size_;
	}

	__host__ __device__ uint64_t size() const
	{
		return size_;
	}

	/* Copies `count` elements. Returns 0, gnv_read()'s error, or -ERANGE past the end. */
	__device__ int read(uint64_t index, uint64_t count, T *dst) const
	{
		if (index > size_ || count > size_ - index)
			return gnv_view_enter(view_.state->view)
				       ? gnv_view_fail(view_.state->view, GNV_FAULT_NO_ROW)
				       : -EPROTO;
		ssize_t result = gnv_read(view_, dst, count * sizeof(T),
					  (off_t)(first_off_ + index * sizeof(T)));

		return result < 0 ? (int)result : 0;
	}

	/* After an error, which gnv_view_put() reports, the element is T(). */
	__device__ T operator[](uint64_t index) const
	{
		T element = T();

		return read(index, 1, &element) ? T() : element;
	}

private:
	gnv_view view_;
	uint64_t first_off_, size_;
};
} // namespace gnv

#endif
