MOUNT_MODEL := $(B)/tests/mount/model
MOUNT_PYTEST = GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q
MOUNT_PROGRAMS := $(MKFS_PROGRAMS) $(B)/bin/mount.gpunvme $(MOUNT_MODEL)
TEST_PROGRAMS += $(MOUNT_MODEL) $(B)/tests/mount/extents
TEST_SUITES += test-mount test-mount-tsan

$(MOUNT_MODEL): $(call objects,tests/mount/model.c tests/unit/pattern.c)
	$(call link)

.PHONY: test-mount
test-mount: $(MOUNT_PROGRAMS) $(if $(SANITIZE),,$(B)/bin/gpunvme $(B)/bin/umount.gpunvme) ## test mkfs and the daemon through real mounts
	@$(MOUNT_PYTEST) tests/mount $(MOUNT_TESTS)

.PHONY: test-mount-tsan
test-mount-tsan: export GPUNVME_TEST_COMMAND := $(B)/bin/gpunvme
test-mount-tsan: $(B)/bin/gpunvme ## run the daemon's concurrent tests under ThreadSanitizer
	@$(MAKE) B=$(B)/tsan SANITIZE=thread CFLAGS='-O1 -g' MOUNT_TESTS='-m threads' test-mount

.PHONY: test-soak
test-soak: $(MOUNT_PROGRAMS) ## run long workloads on a mount (not part of `make test`)
	@$(MOUNT_PYTEST) -s -v --timeout=3600 tests/mount/soak.py $(MOUNT_TESTS)

$(B)/tests/mount/extents: $(B)/obj/tests/mount/extents.o $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(CORE_LIBS) $(DRIVER_LIBS))

.PHONY: bench-scale
bench-scale: all $(B)/tests/mount/extents $(B)/tests/bench/files_work ## measure how costs and memory grow with size [ARGS=PART...]
	@GPUNVME_BUILD=$(B) PYTHONPATH=tests $(PYTHON) tests/bench/scale.py $(ARGS)
