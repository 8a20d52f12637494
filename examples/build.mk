# Each CUDA example is built twice from the same source: by nvcc into examples/, and for the simulator
# into simt/. examples/run picks the one that this machine can run.
EXAMPLES := $(patsubst examples/%.cu,%,$(wildcard examples/*.cu))
EXAMPLE_PROGRAMS := $(EXAMPLES:%=$(B)/simt/%) $(if $(NVCC),$(EXAMPLES:%=$(B)/examples/%)) \
	$(B)/examples/read_file
TEST_PROGRAMS += $(EXAMPLE_PROGRAMS)

# The library's kernels for the simulator, which cannot run their fatbin.
SIMT_KERNELS := $(B)/obj/gpu/cuda/kernels.simt.o

# Examples and tests are compiled once: for this machine's GPU, or else for sm_80, whose PTX serves
# every later one.
GPU_ARCH ?= $(firstword $(filter $(NVCC_KNOWS),$(shell \
	nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d .)) 80)
NVCC_PROGRAM_FLAGS = -std=c++17 -Iinclude -arch=sm_$(GPU_ARCH) $(if $(WERROR),-Werror all-warnings)

$(B)/examples/%: examples/%.cu examples/example.cuh $(DEVICE_HEADERS) | $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -O2 -o $@ $< $(NVCC_LDFLAGS)

$(EXAMPLES:%=$(B)/simt/%): $(B)/simt/%: $(B)/obj/examples/%.simt.o $(SIMT_KERNELS) $(SIMT_LIB) \
		$(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS))

$(B)/examples/read_file: $(B)/obj/examples/read_file.o $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS))

.PHONY: examples demo
examples: $(EXAMPLE_PROGRAMS) ## build the examples, for a GPU and for the simulator

# Taken as it was typed: make must not expand a `$` in a file's name.
demo: export DEMO_FILE := $(value FILE)
unexport FILE
demo: all examples ## format, mount, copy a file in and read it back [FILE=...]
	@GPUNVME_BUILD=$(B) examples/demo "$$DEMO_FILE"
