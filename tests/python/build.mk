# The library's kernels, for the CUDA test double to find in a Python process.
PYTHON_KERNELS := $(B)/tests/python/libkernels.so
TEST_PROGRAMS += $(PYTHON_KERNELS)
TEST_SUITES += test-python

$(PYTHON_KERNELS): $(SIMT_KERNELS) $(SIMT_LIB)
	$(call link,-shared $(SIMT_LDFLAGS))

.PHONY: setup-torch setup-engines test-python
test: setup-torch setup-engines # so that they download while the rest compiles
setup-torch setup-engines:
	@scripts/$@

test-python: all $(PYTHON_KERNELS) $(SSD_PROGRAMS) setup-torch setup-engines ## test the Python package, on real models too
	@GPUNVME_BUILD=$(B) NVCC=$(NVCC) .venv/torch/bin/python -m pytest -q tests/python
