TEST_SUITES += test-examples

.PHONY: test-examples
test-examples: test-programs ## check each example under the simulator
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/gpu
