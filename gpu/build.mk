# libgpunvme, with its kernels where there is an nvcc to build them.
GPU_LIB := $(B)/lib/libgpunvme.so
GPU_LDFLAGS = -L$(B)/lib -lgpunvme '-Wl,-rpath,$$ORIGIN/../lib:$$ORIGIN/../../lib'
GPU_SOURCES := $(wildcard gpu/*.c $(patsubst %,gpu/%/*.c,session memory cuda host view stream table))
PRODUCTS += $(GPU_LIB)

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc \
	$(CURDIR)/.venv/lib/python*/site-packages/nvidia/cu*/bin/nvcc))
NVCC_KNOWS := $(if $(NVCC),$(shell $(NVCC) --list-gpu-arch | sed s/compute_//))
# This machine's GPUs, such as 90.
FOUND_GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
	sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p')
FOUND_ARCH := $(firstword $(filter $(NVCC_KNOWS),$(FOUND_GPUS)))

# Machine code for each of CUDA_ARCHS. PTX serves the GPUs after them and before them. A first run
# keeps the kernels that are built, or builds one architecture; any other goal builds them all.
ARCHS_STAMP := $(B)/obj/gpu/cuda-archs
ifeq ($(filter-out demo own-program,$(or $(MAKECMDGOALS),all)),)
CUDA_ARCHS ?= $(or $(file <$(ARCHS_STAMP)),$(FOUND_ARCH),80)
else
CUDA_ARCHS ?= $(filter $(NVCC_KNOWS),80 90 100 120)
endif
$(eval $(call stamp,$(ARCHS_STAMP),$(CUDA_ARCHS)))
PTX_ARCHS = $(sort $(firstword $(filter $(NVCC_KNOWS),70 75)) $(lastword $(CUDA_ARCHS)))
NVCC_FLAGS = -std=c++17 -O2 -I. -Iinclude $(if $(WERROR),-Werror all-warnings) \
	$(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	$(foreach arch,$(PTX_ARCHS),-gencode arch=compute_$(arch),code=compute_$(arch))
NVCC_LDFLAGS = -L$(B)/lib -L$(dir $(NVCC))../lib -lgpunvme \
	-Xlinker '-rpath=$$ORIGIN/../lib:$$ORIGIN/../../lib'
DEVICE_HEADERS := $(wildcard include/*.*h include/gpunvme/*.h)

ifneq ($(NVCC),)
GPU_KERNELS := $(B)/obj/gpu/kernels.fatbin

$(GPU_KERNELS): gpu/cuda/kernels.cu gpu/table/kernel.cuh gpu/table/lookup.h gpu/table/cache.h \
		$(wildcard gpu/cuda/transfer.*h) gpu/cuda/block_job.h \
		$(DEVICE_HEADERS) $(ARCHS_STAMP)
	$(call say,NVCC,$<)
	@mkdir -p $(@D)
	$(Q)$(NVCC) $(NVCC_FLAGS) --fatbin -o $@ $<
else
PRODUCTS += no-nvcc
.PHONY: no-nvcc
no-nvcc:
	@echo "note: nvcc was not found, so no GPU kernels are built; host calls and the simulator work"
endif

$(B)/obj/gpu/cuda/kernels_image.o: gpu/cuda/kernels_image.S $(GPU_KERNELS)
	@mkdir -p $(@D)
	$(Q)$(CC) $(if $(GPU_KERNELS),-DKERNELS='"$(GPU_KERNELS)"') -c -o $@ $<

# nodelete: the software controller's thread outlives a dlclose().
# Bsymbolic: under `gpunvme run`, a wheel's copy must not call into the preloaded one.
$(GPU_LIB).0: $(call objects,$(GPU_SOURCES)) $(B)/obj/gpu/cuda/kernels_image.o $(DRIVER_LIB) \
		gpu/exports.map
	$(call link,-shared -Xlinker -soname=$(@F) -Xlinker --version-script=gpu/exports.map \
		-Xlinker -Bsymbolic-functions -z nodelete $(if $(SANITIZE),,-z defs) \
		$(DRIVER_LIBS))

$(GPU_LIB): $(GPU_LIB).0
	$(Q)ln -sf $(<F) $@
