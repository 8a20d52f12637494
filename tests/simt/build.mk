# The SIMT simulator and the CUDA test double, which are one library; see docs/simulator.md.
# A program that runs kernels has $(B)/obj/NAME.simt.o and $(SIMT_LIB) as prerequisites, and
# $(call link,$(SIMT_LDFLAGS)) as its recipe.
SIMT_LIB := $(B)/simt/libcuda.so.1
SIMT_LDFLAGS = -Wl,--push-state,--no-as-needed $(SIMT_LIB) -Wl,--pop-state -lstdc++ -lm \
	'-Wl,-rpath,$$ORIGIN:$$ORIGIN/../../simt'
SIMT_CXXFLAGS = -std=gnu++17 -pthread -fPIC $(WARNINGS) $(SANITIZERS) $(INCLUDES) $(CPPFLAGS) \
	$(CXXFLAGS)
SIMT_TIDY_FLAGS = -std=gnu++17 -x cuda --cuda-host-only -nocudainc -nocudalib \
	--cuda-path=/nonexistent -Xclang -fcuda-allow-variadic-functions $(INCLUDES) \
	-Itests/simt/include -DGNV_SIMULATED \
	-DGNV_ARCH_PRIMITIVES=<simt_arch.h> -include cuda_runtime.h
SIMT_SOURCES := $(wildcard tests/simt/*.cc)

$(B)/obj/%.simt.o: %.cu tests/simt/simtcc.py
	$(call say,SIMT,$<)
	@mkdir -p $(@D)
	$(Q)python3 tests/simt/simtcc.py $(CXX) $(SIMT_CXXFLAGS) -MMD -MP -c -o $@ $<

$(B)/obj/tests/simt/%.o: tests/simt/%.cc
	$(call say,CXX,$<)
	@mkdir -p $(@D)
	$(Q)$(CXX) $(SIMT_CXXFLAGS) -Itests/simt/include -fno-omit-frame-pointer \
		-fno-semantic-interposition -ftls-model=initial-exec -MMD -MP -c -o $@ $<

# nodelete: streams' threads may outlive a dlclose().
$(SIMT_LIB): $(SIMT_SOURCES:%.cc=$(B)/obj/%.o) tests/simt/exports.map
	$(call link,-shared -Xlinker -soname=$(@F) -Xlinker --version-script=$(filter %.map,$^) \
		-z nodelete -z now -lstdc++ -ldl)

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
