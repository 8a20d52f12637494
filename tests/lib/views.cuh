/* Taking views in tests, on the path that the environment expects. */
#ifndef TESTS_LIB_VIEWS_CUH
#define TESTS_LIB_VIEWS_CUH

#include "tests/lib/common.cuh"

/* Where the CPU is emulated each test costs half a second, so only the main ones run. */
inline bool in_guest()
{
	return !scaled(64);
}

inline gnv_view_options view_options(uint32_t nqueues, uint32_t depth, uint64_t cache_bytes = 0)
{
	return { sizeof(gnv_view_options), nqueues, depth, 0, cache_bytes };
}

inline gnv_view on_expected_path(gnv_view view)
{
	const std::string expected = expected_view_path();

	ck_assert_msg(gnv_view_path_name(view) == expected, "the view's path is %s, not %s: %s",
		      gnv_view_path_name(view), expected.c_str(), gnv_view_path_reason(view));
	return view;
}

inline gnv_view take_view(gnv_file *file, uint32_t nqueues = 0, uint32_t depth = 0,
			  uint64_t cache_bytes = 0)
{
	const gnv_view_options options = view_options(nqueues, depth, cache_bytes);
	gnv_view view;

	GNV_OK(gnv_view_get(file, &options, &view));
	return on_expected_path(view);
}

inline gnv_view take_write_view(gnv_file *file, off_t off, size_t n, uint32_t depth = 64)
{
	const gnv_view_options options = view_options(1, depth);
	gnv_view view;

	GNV_OK(gnv_view_get_writable(file, off, n, &options, &view));
	return on_expected_path(view);
}

inline gnv_stats stats_of(gnv_view view)
{
	gnv_stats stats = {};

	stats.size = sizeof(stats);
	GNV_OK(gnv_view_get_stats(view, &stats));
	return stats;
}

inline uint8_t *device_bytes(size_t len_bytes)
{
	uint8_t *ptr;

	CUDA_OK(cudaMalloc(&ptr, len_bytes));
	return ptr;
}

/* The memory that this path's kernels reach with no copy. `*buf` is to be freed. */
inline uint8_t *in_place_bytes(gnv_file *file, size_t len_bytes, void **buf)
{
	void *ptr;

	GNV_OK(gnv_mem_alloc(file, len_bytes, has_peer_dma() ? GNV_MEMORY_DEVICE : GNV_MEMORY_HOST,
			     buf));
	GNV_OK(gnv_mem_device_pointer(*buf, &ptr));
	return (uint8_t *)ptr;
}

template <class T> T *on_device(const std::vector<T> &values)
{
	T *ptr = (T *)device_bytes(values.size() * sizeof(T) + 1);

	CUDA_OK(cudaMemcpy(ptr, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
	return ptr;
}

/* Of the simulator; a GPU has its own ideas. */
inline void set_schedule([[maybe_unused]] unsigned divergence,
			 [[maybe_unused]] unsigned resident_blocks = 32)
{
#ifdef GNV_SIMULATED
	simt_options options = simt_get_options();

	options.divergence = divergence;
	options.resident_blocks = resident_blocks;
	simt_set_options(&options);
#endif
}

#endif
