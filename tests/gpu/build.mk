# `make gpu-check`, and the tests that run its parts under the simulator.
TEST_SUITES += test-examples

# The library's tests, for a real GPU. Those that step the simulator by hand are left out.
GPU_TESTS := $(patsubst tests/lib/%.cu,$(B)/tests/gpu/%, \
	$(shell grep -L rig.cuh tests/lib/test_*.cu))
GPU_TIMING := $(B)/tests/gpu/timing
SIMT_TIMING := $(B)/tests/simt/timing
TEST_PROGRAMS += $(SIMT_TIMING) $(if $(NVCC),$(GPU_TESTS) $(GPU_TIMING))

$(GPU_TESTS): $(B)/tests/gpu/%: tests/lib/%.cu $(wildcard tests/lib/*.cuh) $(DEVICE_HEADERS) \
		$(UNIT_LIB) $(DRIVER_LIB) | $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -I. -o $@ $< $(filter %.o,$^) $(filter %.a,$^) \
		$(NVCC_LDFLAGS) $(filter -l% -L%,$(DRIVER_LIBS) $(call pkg_libs,check))

$(B)/tests/gpu/test_xts: $(call objects,gpu/cuda/xts_key.c)

# The toolkit's folder is for its libcufile.
$(GPU_TIMING): tests/gpu/timing.cu examples/example.cuh $(DEVICE_HEADERS) | $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -O2 -I. -o $@ $< $(NVCC_LDFLAGS) -ldl \
		-Xlinker -rpath=$(abspath $(dir $(NVCC))../lib64):$(abspath $(dir $(NVCC))../lib)

$(SIMT_TIMING): $(B)/obj/tests/gpu/timing.simt.o $(SIMT_KERNELS) $(SIMT_LIB) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS) -ldl)

.PHONY: test-examples gpu-check
test-examples: test-programs ## run the examples and gpu-check's timings under the simulator
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/gpu

GPU_CHECK_NEEDS := $(if $(wildcard /dev/nvidiactl /dev/dxg),$(if $(NVCC),,nvcc),an NVIDIA GPU)
ifeq ($(GPU_CHECK_NEEDS),)
gpu-check: $(GPU_TIMING) $(EXAMPLES:%=$(B)/examples/%) $(GPU_TESTS) ## on a GPU: run every example and library test, and time the calls [MIB=512]
	@python3 -B tests/gpu/check.py $(GPU_TIMING) $(B)/examples $(GPU_TESTS)
else
gpu-check:
	@echo "gpu-check: skipped: it needs $(GPU_CHECK_NEEDS)"
endif
