/* Kernels that are built without the cache and the cipher. */
#define GNV_WITHOUT_CACHE
#define GNV_WITHOUT_CIPHER

#include "tests/lib/rig.cuh"

START_TEST(reads_ignore_a_views_cache)
{
	Rig rig({ 16, 1, 2, false, 0 }, _i);
	Jobs jobs;

	rig.add_cache(4);
	jobs.add_ragged(_i == BY_WARP || _i == BY_BLOCK ? 8 : 128, rig.contents.size(), _i);
	jobs.check(rig.run(jobs, How(_i)), rig.contents);
	ck_assert_uint_eq(rig.count(GNV_CACHE_HITS) + rig.count(GNV_CACHE_MISSES), 0);
}
END_TEST

/* Ciphertext is never taken for data, nor is plain text ever written. */
START_TEST(an_encrypted_file_is_refused)
{
	const bool writes = _i >= NHOWS;
	Rig rig({ 16, 1, 1, false, 0 }, 1);
	Jobs jobs;

	rig.file->key = rig.make<gnv_xts_key>(1);
	if (writes)
		rig.make_writable();
	jobs.add(rig.extents[0].file_block * BLOCK, BLOCK);
	run_calls(jobs, rig.view(), device_bytes(jobs.out_bytes), How(_i % NHOWS), writes);
	ck_assert_int_eq(jobs.list[0].result, -ENOTSUP);
	leak_tickets<<<1, 32>>>(rig.view(), device_bytes(32 * BLOCK));
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert(rig.state->error == ENOTSUP && !rig.nrequests);
}
END_TEST

const char unit_name[] = "lean kernels";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, reads_ignore_a_views_cache, 0, NHOWS);
	tcase_add_loop_test(tests, an_encrypted_file_is_refused, 0, NHOWS + NWRITE_HOWS);
}
