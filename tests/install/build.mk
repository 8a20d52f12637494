TEST_SUITES += test-install
TEST_PROGRAMS += $(B)/tests/install/promtool

$(B)/tests/install/promtool: tests/install/fetch-packages
	$(call say,FETCH,$(@D))
	$(Q)$< $(@D)

.PHONY: test-install
test-install: all $(SSD_PROGRAMS) $(B)/tests/install/promtool ## test each way of installing, the man pages, the completion, the units and the metrics
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/install
