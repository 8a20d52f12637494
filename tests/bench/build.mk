TEST_PROGRAMS += $(B)/tests/bench/pread

$(B)/tests/bench/pread: $(call objects,tests/bench/pread.c tests/unit/pattern.c) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS))

.PHONY: bench
bench: all $(B)/tests/bench/pread ## measure library reads beside fio, on the disk under $TMPDIR
	@GPUNVME_BUILD=$(B) python3 tests/bench/bench.py

TEST_PROGRAMS += $(B)/tests/bench/mount_work
bench: $(B)/tests/bench/mount_work

$(B)/tests/bench/mount_work: $(call objects,tests/bench/mount_work.c tests/unit/pattern.c)
	$(call link,$(call pkg_libs,liburing))
