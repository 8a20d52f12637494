TEST_PROGRAMS += $(B)/tests/bench/null_queue

$(B)/tests/bench/null_queue: $(B)/obj/tests/bench/null_queue.o
	$(call link,)

.PHONY: bench
bench: all $(B)/tests/bench/null_queue setup-torch setup-engines ## measure beside the peers, on the disk under $TMPDIR [ARGS=--help]
	@tests/bench/setup
	@GPUNVME_BUILD=$(B) $(PYTHON) tests/bench/bench.py --plot $(B)/performance.svg $(ARGS)

TEST_PROGRAMS += $(B)/tests/bench/mount_work
bench: $(B)/tests/bench/mount_work

$(B)/tests/bench/mount_work: $(call objects,tests/bench/mount_work.c tests/unit/pattern.c)
	$(call link,$(call pkg_libs,liburing))

TEST_PROGRAMS += $(B)/tests/bench/null_device
bench: $(B)/tests/bench/null_device

$(B)/tests/bench/null_device: $(call objects,tests/bench/null_device.c tests/unit/pattern.c) $(DRIVER_LIB)
	$(call link,$(DRIVER_LIBS))

TEST_PROGRAMS += $(B)/tests/bench/files_work
bench: $(B)/tests/bench/files_work

$(B)/tests/bench/files_work: $(call objects,tests/bench/files_work.c tests/unit/pattern.c) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS))
