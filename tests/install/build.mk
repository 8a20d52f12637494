TEST_SUITES += test-install

.PHONY: test-install
test-install: all ## test each way of installing, the man pages and the completion
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/install
