# NVIDIA's cufile.h, which `make setup` gets, is for these tests only. The toolkit's may be older.
CUDA_INCLUDE = $(dir $(NVCC))../include
CUFILE_HEADER := $(if $(NVCC),$(firstword $(wildcard \
	.venv/lib/python*/site-packages/nvidia/cu*/include/cufile.h)))
CUFILE_INCLUDES = $(if $(CUFILE_HEADER),-isystem $(dir $(CUFILE_HEADER)) -isystem $(CUDA_INCLUDE))
CUFILE_LDFLAGS = -L$(B)/lib/cufile -lcufile '-Wl,-rpath,$$ORIGIN/../../lib/cufile'
CUFILE_CLIENT := $(B)/tests/cufile/test_client
CUFILE_BENCH := $(B)/tests/cufile/bench_register
TEST_PROGRAMS += $(if $(CUFILE_HEADER),$(CUFILE_CLIENT)) $(CUFILE_BENCH)
TEST_SUITES += test-cufile

$(B)/obj/tests/cufile/%.o: private CPPFLAGS += $(CUFILE_INCLUDES)

$(CUFILE_CLIENT): $(call objects,$(wildcard tests/cufile/client*.c)) $(SIMT_KERNELS) $$(UNIT_LIB) \
		$(SIMT_LIB) $(CUFILE_LIB)
	$(call link,$(CUFILE_LDFLAGS) $(SIMT_LDFLAGS) $(call pkg_libs,check))

$(CUFILE_BENCH): $(B)/obj/tests/cufile/bench_register.o $(CUFILE_LIB)
	$(call link,$(CUFILE_LDFLAGS))

.PHONY: test-cufile
test-cufile: test-programs setup-engines ## test the drop-in cuFile library and `gpunvme run`
	@GPUNVME_BUILD=$(B) CUFILE_INCLUDES='$(CUFILE_INCLUDES)' $(PYTHON) -m pytest -q tests/cufile
