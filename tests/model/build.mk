TEST_SUITES += test-model

.PHONY: test-model
test-model: ## check a model of the queue with SPIN, and that broken ones fail
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/model
