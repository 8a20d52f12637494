/* cuFile's parameters and statistics. */
#include <stdio.h>

#include "tests/cufile/client.h"

START_TEST(parameters_and_properties_are_the_same_settings)
{
	size_t value, least, most, kib[] = { 8, 64 }, counts[] = { 3, 4 }, back[2][2];
	CUfileDrvProps_t properties;
	CUfileP2PFlags_t flags;
	bool on;

	CUFILE_OK(cuFileSetParameterSizeT(CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, 77));
	CUFILE_OK(cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, false));
	CUFILE_OK(cuFileDriverSetPollMode(true, 12));
	CUFILE_OK(cuFileDriverGetProperties(&properties));
	ck_assert_uint_eq(properties.max_batch_io_size, 77);
	ck_assert_uint_eq(properties.nvfs.dcontrolflags, 1U << CU_FILE_USE_POLL_MODE);
	CUFILE_OK(cuFileGetParameterBool(CUFILE_PARAM_PROPERTIES_USE_POLL_MODE, &on));
	CUFILE_OK(cuFileGetParameterSizeT(CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB, &value));
	ck_assert(on && value == 12);
	for (unsigned which = 0; which <= CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS; which++) {
		CUFILE_OK(cuFileGetParameterSizeT(which, &value));
		CUFILE_OK(cuFileGetParameterMinMaxValue(which, &least, &most));
		ck_assert(least <= value && value <= most);
	}
	CUFILE_IS(cuFileSetParameterSizeT(12, 1), CU_FILE_INVALID_VALUE);
	CUFILE_IS(cuFileSetParameterBool(-1, true), CU_FILE_INVALID_VALUE);
	CUFILE_IS(cuFileSetParameterSizeT(CUFILE_PARAM_PROFILE_STATS, 4), CU_FILE_INVALID_VALUE);

	CUFILE_OK(cuFileSetParameterPosixPoolSlabArray(kib, counts, 2));
	CUFILE_IS(cuFileGetParameterGpuBounceBufferSlabArray(back[0], back[1], 2),
		  CU_FILE_INVALID_VALUE);
	CUFILE_OK(cuFileGetParameterPosixPoolSlabArray(back[0], back[1], 2));
	ck_assert(back[0][1] == 64 && back[1][1] == 4);
	CUFILE_OK(cuFileSetParameterGpuBounceBufferSlabArray(kib, counts, 1));
	CUFILE_OK(cuFileGetParameterGpuBounceBufferSlabArray(back[1], back[0], 1));
	ck_assert(back[1][0] == 8 && back[0][0] == 3);
	CUFILE_OK(cuFileDriverSetP2PFlags(CU_FILE_NVME_SUPPORTED, CU_FILE_P2P_FLAG_PCI_P2PDMA));
	CUFILE_OK(cuFileDriverGetP2PFlags(CU_FILE_NVME_SUPPORTED, &flags));
	ck_assert(flags == CU_FILE_P2P_FLAG_PCI_P2PDMA);
}
END_TEST

START_TEST(the_program_turns_the_log_on_and_names_its_file)
{
	const char *path = unit_path("log");
	char text[200] = "";

	unsetenv("GPUNVME_CUFILE_LOG");
	CUFILE_OK(cuFileSetParameterString(CUFILE_PARAM_ENV_LOGFILE_PATH, path));
	CUFILE_IS(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, 5),
		  CU_FILE_INVALID_VALUE);
	ck_assert(access(path, F_OK));
	CUFILE_OK(cuFileSetParameterString(CUFILE_PARAM_LOGGING_LEVEL, "INFO"));
	CUFILE_OK(cuFileGetParameterString(CUFILE_PARAM_LOGGING_LEVEL, text, 5));
	ck_assert_str_eq(text, "INFO");
	cuFileRead(NULL, text, 1, 0, 0);
	ck_assert(read(open(path, O_RDONLY), text, sizeof(text) - 1) > 0);
	ck_assert_str_eq(text, "gpunvme: cuFileRead: no such handle\n");
}
END_TEST

static void make_one_of_each_transfer(CUfileHandle_t handle, char *buf)
{
	CUfileIOParams_t entry = {
		CUFILE_BATCH, { { buf, 0, 0, 300 } }, handle, CUFILE_WRITE, NULL
	};
	off_t off = 0;
	size_t n = 20;
	CUfileBatchHandle_t batch;
	ssize_t result;

	ck_assert_int_eq(cuFileRead(handle, buf, 8192, 0, 0), 8192);
	ck_assert_int_lt(cuFileRead(handle, buf, 1, -1, 0), 0);
	ck_assert_int_eq(cuFileWritev(handle, &(CUfileIOVec_t){ buf, 4000 }, 1, 0, 0), 4000);
	CUFILE_OK(cuFileReadAsync(handle, buf, &n, &off, &off, &result, NULL));
	CUDA_OK(cuCtxSynchronize());
	CUFILE_OK(cuFileBatchIOSetUp(&batch, 1));
	CUFILE_OK(cuFileBatchIOSubmit(batch, 1, &entry, 0));
	cuFileBatchIODestroy(batch);
}

START_TEST(statistics_count_each_kind_of_call_while_they_are_on)
{
	CUfileStatsLevel3_t stats;
	CUfileStatsLevel1_t *basic = &stats.detailed.basic;
	CUfilePerGpuStats_t *gpu = stats.per_gpu_stats;
	CUfileHandle_t handle;
	char *buf;

	CUFILE_IS(cuFileGetStatsL1(basic), CU_FILE_INVALID_VALUE);
	CUFILE_OK(cuFileSetStatsLevel(3));
	handle = open_handle(unit_pattern_file("file", 10000, 1), O_RDWR);
	buf = allocate(REGISTERED, MIB);
	make_one_of_each_transfer(handle, buf);
	CUFILE_OK(cuFileStatsStop());
	make_one_of_each_transfer(handle, buf);

	CUFILE_OK(cuFileGetStatsL3(&stats));
	ck_assert(basic->hdl_register_ops.ok == 1 && basic->buf_register_ops.ok == 1);
	ck_assert(basic->read_ops.ok == 2 && basic->read_ops.err == 1 && basic->read_bytes == 8212);
	ck_assert(!basic->write_ops.ok && basic->writev_ops.ok == 1 && basic->writev_bytes == 4000);
	ck_assert(basic->read_bw_bytes_per_sec &&
		  basic->read_lat_avg_us == basic->read_lat_sum_us / 3);
	ck_assert(basic->batch_setup_ops.ok == 1 && basic->batch_destroy_ops.ok == 1);
	ck_assert(basic->batch_submit_ops.ok == 1 && basic->batch_complete_ops.ok == 1);
	ck_assert(basic->batch_write_bytes == 300 && basic->last_batch_write_bytes == 300);
	ck_assert(stats.detailed.read_size_kb_hist[0] == 1 &&
		  stats.detailed.read_size_kb_hist[2] == 1);
	ck_assert(stats.num_gpus == 1 && gpu->uuid[15] && gpu->reg_bytes == MIB);
	ck_assert(gpu->read_bytes == 8212 && gpu->n_unaligned_reads == 1 &&
		  gpu->writes_bytes == 4300);

	CUFILE_OK(cuFileStatsReset());
	CUFILE_OK(cuFileStatsStart());
	CUFILE_OK(cuFileSetParameterSizeT(CUFILE_PARAM_PROFILE_STATS, 1));
	cuFileHandleDeregister(handle);
	CUFILE_IS(cuFileGetStatsL2(&stats.detailed), CU_FILE_INVALID_VALUE);
	CUFILE_OK(cuFileGetStatsL1(basic));
	ck_assert(basic->hdl_deregister_ops.ok == 1 && !basic->read_bytes);
}
END_TEST

void add_parameter_tests(TCase *tests)
{
	tcase_add_test(tests, parameters_and_properties_are_the_same_settings);
	tcase_add_test(tests, the_program_turns_the_log_on_and_names_its_file);
	tcase_add_test(tests, statistics_count_each_kind_of_call_while_they_are_on);
}
