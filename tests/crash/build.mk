POWER_CUTS := $(B)/tests/crash/power_cuts
TEST_PROGRAMS += $(POWER_CUTS)
TEST_SUITES += test-crash
STATES ?= 10000
SEED ?= 1
JOBS ?= $(shell nproc)

$(POWER_CUTS): $(call objects,$(wildcard tests/crash/*.c) tests/unit/pattern.c tests/unit/keys.c tests/unit/sample.c) $(MKFS_LIB) \
		$(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(CORE_LIBS) $(DRIVER_LIBS))

.PHONY: test-crash test-power-cuts
test-crash: $(POWER_CUTS) $(MKFS_PROGRAMS) $(B)/bin/mount.gpunvme ## test fsck.gpunvme, and 1,000 power-cut states
	@$(POWER_CUTS) --states 1000
	@$(POWER_CUTS) --skip-flush before-record
	@$(POWER_CUTS) --skip-flush after-record
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/crash

test-power-cuts: $(POWER_CUTS) ## test many power-cut states (not part of `make test`) [STATES=10000 SEED=1 JOBS=cores]
	@seq $(SEED) $$(($(SEED) + $(JOBS) - 1)) | xargs -P $(JOBS) -n 1 \
		$(POWER_CUTS) --states $$((($(STATES) + $(JOBS) - 1) / $(JOBS))) --seed
