# The GPU bundle, and the tests that run it under the simulator; see docs/internals/testing.md.
TEST_SUITES += test-examples

# The library's tests, for a real GPU. Those that step the simulator by hand are left out.
GPU_TESTS := $(patsubst tests/lib/%.cu,$(B)/tests/gpu/%, \
	$(shell grep -L rig.cuh tests/lib/test_*.cu))
GPU_TIMING := $(B)/tests/gpu/timing
SIMT_TIMING := $(B)/tests/simt/timing

$(GPU_TESTS): $(B)/tests/gpu/%: tests/lib/%.cu $(wildcard tests/lib/*.cuh) $(DEVICE_HEADERS) \
		$(UNIT_LIB) $(DRIVER_LIB) $(GPU_ARCH_STAMP) | $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -I. -o $@ $< $(filter %.o,$^) $(filter %.a,$^) \
		$(NVCC_LDFLAGS) $(filter -l% -L%,$(DRIVER_LIBS) $(call pkg_libs,check))

$(B)/tests/gpu/test_xts: $(call objects,gpu/cuda/xts_key.c)

$(GPU_TIMING): tests/gpu/timing.cu examples/example.cuh gpu/cufile/api.h $(DEVICE_HEADERS) \
		$(GPU_ARCH_STAMP) | $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -O2 -I. -o $@ $< $(NVCC_LDFLAGS) -ldl

$(SIMT_TIMING): $(B)/obj/tests/gpu/timing.simt.o $(SIMT_KERNELS) $(SIMT_LIB) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS) -ldl)

# The cuFile client has no kernels. The double stands for the driver only while it is linked.
GPU_CUFILE_CLIENT := $(B)/tests/gpu/cufile_client
$(GPU_CUFILE_CLIENT): $(call objects,$(wildcard tests/cufile/client*.c)) $(UNIT_LIB) $(SIMT_LIB) \
		$(CUFILE_LIB)
	$(call link,$(CUFILE_LDFLAGS) $(SIMT_LIB) $(call pkg_libs,check))

# $(call into,FOLDER,FILES) gives the entries PLACE=FILE.
into = $(foreach file,$(2),$(1)/$(notdir $(file))=$(file))
BUNDLE := $(B)/gpu-bundle
# Leaves room for the source tree in 64 MiB.
BUNDLE_MIB ?= 56
BUNDLE_ENTRIES := \
	$(call into,bin,$(addprefix $(B)/bin/,gpunvme mkfs.gpunvme mount.gpunvme fsck.gpunvme)) \
	$(call into,lib,$(GPU_LIB).0) $(call into,lib/cufile,$(CUFILE_LIB).0 $(CUFILE_ALIAS)) \
	$(call into,gpu,$(GPU_TESTS) $(GPU_TIMING) $(EXAMPLES:%=$(B)/examples/%)) \
	$(call into,simt,$(GPU_TESTS:$(B)/tests/gpu/%=$(B)/tests/lib/%) $(SIMT_TIMING)) \
	$(call into,simt,$(EXAMPLES:%=$(B)/simt/%)) $(call into,simt/driver,$(SIMT_LIB)) \
	$(if $(CUFILE_HEADER),$(call into,gpu,$(GPU_CUFILE_CLIENT)) simt/cufile_client=$(CUFILE_CLIENT))
BUNDLE_FILES := $(foreach entry,$(BUNDLE_ENTRIES),$(lastword $(subst =, ,$(entry))))
TEST_PROGRAMS += $(if $(NVCC),$(BUNDLE_FILES))

.PHONY: test-examples gpu-bundle gpu-check
test-examples: test-programs ## run the examples, the manual's samples and the GPU bundle under the simulator
	@GPUNVME_BUILD=$(B) NVCC=$(NVCC) $(PYTHON) -m pytest -q tests/gpu

# ldd shows every library but libcrypto, which is opened when it is needed.
ifneq ($(NVCC),)
gpu-bundle: $(BUNDLE_FILES) ## build a folder that checks and times gpunvme on a bare GPU machine
	@python3 -B tests/gpu/pack.py $(BUNDLE) $(BUNDLE_MIB) $(BUNDLE_ENTRIES) \
		$(call into,lib,$(shell $(CC) -print-file-name=libcrypto.so.3))

gpu-check: export CHECK_FILE := $(value FILE)
gpu-check: gpu-bundle ## build that bundle, and run it here [FILE=... MIB=512]
	@$(BUNDLE)/run --json $(B)/gpu-check.json $(MIB:%=--mib=%) $${CHECK_FILE:+-- "$$CHECK_FILE"}
else
gpu-bundle:
	@echo "gpu-bundle: it needs nvcc; run \`make setup gpu-bundle\`" >&2; exit 1
gpu-check:
	@echo "gpu-check: skipped: it needs nvcc"
endif
