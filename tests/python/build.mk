# The library's kernels, for the CUDA test double to find in a Python process.
PYTHON_KERNELS := $(B)/tests/python/libkernels.so
TEST_PROGRAMS += $(PYTHON_KERNELS)
TEST_SUITES += test-python

$(PYTHON_KERNELS): $(SIMT_KERNELS) $(SIMT_LIB)
	$(call link,-shared $(SIMT_LDFLAGS))

.PHONY: setup-torch test-python
test: setup-torch # so that it downloads while the rest compiles
setup-torch:
	@scripts/setup-torch

test-python: all $(PYTHON_KERNELS) $(SSD_PROGRAMS) setup-torch ## test the Python package, on real models too
	@GPUNVME_BUILD=$(B) .venv/torch/bin/python -m pytest -q tests/python
