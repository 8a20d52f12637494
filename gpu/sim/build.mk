# The SIMT simulator and the CUDA test double, as one library; see docs/internals/simulator.md.
# A program that runs kernels has $(B)/obj/NAME.simt.o and $(SIMT_LIB) as prerequisites, and
# $(call link,$(SIMT_LDFLAGS)) as its recipe.
SIMT_LIB := $(B)/simt/libcuda.so.1
SIMT_LDFLAGS = -Wl,--push-state,--no-as-needed $(SIMT_LIB) -Wl,--pop-state -lstdc++ -lm \
	'-Wl,-rpath,$$ORIGIN:$$ORIGIN/../../simt'
SIMT_CXXFLAGS = -std=gnu++17 -pthread -fPIC $(WARNINGS) $(SANITIZERS) $(INCLUDES) $(CPPFLAGS) \
	$(CXXFLAGS)
SIMT_TIDY_FLAGS = -std=gnu++17 -x cuda --cuda-host-only -nocudainc -nocudalib \
	--cuda-path=/nonexistent -Xclang -fcuda-allow-variadic-functions $(INCLUDES) \
	-Igpu/sim/include -DGNV_SIMULATED \
	-DGNV_ARCH_PRIMITIVES=<simt_arch.h> -include cuda_runtime.h
SIMT_SOURCES := $(wildcard gpu/sim/*.cc)

$(B)/obj/%.simt.o: %.cu gpu/sim/simtcc.py
	$(call say,SIMT,$<)
	@mkdir -p $(@D)
	$(Q)python3 gpu/sim/simtcc.py $(CXX) $(SIMT_CXXFLAGS) -MMD -MP -c -o $@ $<

$(B)/obj/gpu/sim/%.o: gpu/sim/%.cc
	$(call say,CXX,$<)
	@mkdir -p $(@D)
	$(Q)$(CXX) $(SIMT_CXXFLAGS) -Igpu/sim/include -fno-omit-frame-pointer \
		-fno-semantic-interposition -ftls-model=initial-exec -MMD -MP -c -o $@ $<

# nodelete: streams' threads may outlive a dlclose().
$(SIMT_LIB): $(SIMT_SOURCES:%.cc=$(B)/obj/%.o) gpu/sim/exports.map
	$(call link,-shared -Xlinker -soname=$(@F) -Xlinker --version-script=$(filter %.map,$^) \
		-z nodelete -z now -lstdc++ -ldl)
