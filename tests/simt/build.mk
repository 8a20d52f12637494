SIMT_TESTS := $(patsubst %.cu,$(B)/%,$(wildcard tests/simt/test_*.cu))
SIMT_LOADED := $(B)/tests/simt/libloaded_kernel.so
TEST_PROGRAMS += $(SIMT_LIB) $(SIMT_TESTS) $(SIMT_LOADED)
TEST_SUITES += test-simt

$(SIMT_TESTS): $(B)/%: $(B)/obj/%.simt.o $$(UNIT_LIB) $(SIMT_LIB)
	$(call link,$(SIMT_LDFLAGS) $(call pkg_libs,check))

$(SIMT_LOADED): $(B)/obj/tests/simt/loaded_kernel.simt.o $(SIMT_LIB)
	$(call link,-shared $(SIMT_LDFLAGS))

.PHONY: test-simt
test-simt: $(SIMT_TESTS) $(SIMT_LOADED) ## test the SIMT simulator and the CUDA test double
	@tests/simt/check-headers.sh $(dir $(NVCC))../include $(CXX)
	@set -e; export LD_LIBRARY_PATH=$(dir $(SIMT_LOADED)); \
		for test in $(SIMT_TESTS); do $$test; GNV_SIMT_PORTABLE=1 $$test; done
