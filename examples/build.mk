# Each CUDA example is built twice from the same source: by nvcc into examples/, and for the simulator
# into simt/. examples/run picks the one that this machine can run.
EXAMPLES := $(patsubst examples/%.cu,%,$(wildcard examples/*.cu))
EXAMPLE_PROGRAMS := $(EXAMPLES:%=$(B)/simt/%) $(if $(NVCC),$(EXAMPLES:%=$(B)/examples/%)) \
	$(B)/examples/read_file
TEST_PROGRAMS += $(EXAMPLE_PROGRAMS)

# The library's kernels for the simulator, which cannot run their fatbin.
SIMT_KERNELS := $(B)/obj/gpu/cuda/kernels.simt.o

# Examples and tests are compiled once: for this machine's GPU, or else as machine code for sm_90,
# with PTX that serves every GPU from sm_80 on.
GPU_ARCH ?= $(FOUND_ARCH)
ANY_GPU_FLAGS := -arch=compute_80 -code=sm_90,compute_80
NVCC_PROGRAM_FLAGS = -std=c++17 -Iinclude $(or $(GPU_ARCH:%=-arch=sm_%),$(ANY_GPU_FLAGS)) \
	$(if $(WERROR),-Werror all-warnings)
GPU_ARCH_STAMP := $(B)/obj/gpu/program-arch
$(eval $(call stamp,$(GPU_ARCH_STAMP),$(GPU_ARCH)))

$(B)/examples/%: examples/%.cu examples/example.cuh $(DEVICE_HEADERS) $(GPU_ARCH_STAMP) \
		| $(GPU_LIB)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_PROGRAM_FLAGS) -O2 -o $@ $< $(NVCC_LDFLAGS)

$(EXAMPLES:%=$(B)/simt/%): $(B)/simt/%: $(B)/obj/examples/%.simt.o $(SIMT_KERNELS) $(SIMT_LIB) \
		$(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS))

$(B)/examples/read_file: $(B)/obj/examples/read_file.o $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS))

# For examples/run, which has put a user's source in $(OWN)/main.cu, and a link to its folder in
# $(OWN)/beside. Its warnings are not the project's to choose.
ON_GPU := $(and $(NVCC),$(FOUND_GPUS))
ifneq ($(ON_GPU),)
own-program: $(GPU_LIB)
	$(Q)$(NVCC) $(filter-out -Werror all-warnings,$(NVCC_PROGRAM_FLAGS)) -O2 $(CPPFLAGS) \
		-Xcompiler -iquote,$(OWN)/beside -o $(OWN)/program $(OWN)/main.cu $(NVCC_LDFLAGS) $(LDLIBS)
else
own-program: $(SIMT_KERNELS) $(SIMT_LIB) $(GPU_LIB)
	@echo "run: kernels run under the SIMT simulator, for want of $(if $(NVCC),a GPU,nvcc)"
	$(Q)python3 gpu/sim/simtcc.py $(CXX) -std=gnu++17 -pthread -fPIC -Iinclude $(CPPFLAGS) \
		$(CXXFLAGS) -iquote $(OWN)/beside -c -o $(OWN)/main.o $(OWN)/main.cu
	$(Q)$(CC) $(ALL_LDFLAGS) -o $(OWN)/program $(OWN)/main.o $(SIMT_KERNELS) $(GPU_LDFLAGS) \
		$(SIMT_LDFLAGS) $(LDLIBS)
endif

.PHONY: examples demo own-program
examples: $(EXAMPLE_PROGRAMS) ## build the examples, for a GPU and for the simulator

# Taken as it was typed: make must not expand a `$` in a file's name.
demo: export DEMO_FILE := $(value FILE)
unexport FILE
DEMO_PROGRAMS := $(B)/examples/read_file $(B)/$(if $(ON_GPU),examples,simt)/read_rows \
	$(wildcard $(B)/simt/read_rows $(if $(NVCC),$(B)/examples/read_rows)) # none may be stale
demo: all $(DEMO_PROGRAMS) ## format, mount, copy a file in and read it back [FILE=...]
	@GPUNVME_BUILD=$(B) examples/demo "$$DEMO_FILE"
