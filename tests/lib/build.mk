# Check programs that run under the simulator. test_queue and test_lean stand alone;
# test_paths.py runs the others on every path.
LIB_TESTS := $(patsubst %.cu,$(B)/%,$(wildcard tests/lib/test_*.cu))
LIB_PROGRAMS := $(LIB_TESTS) $(B)/tests/lib/client
LIB_HELPERS := $(patsubst %.c,$(B)/%,$(wildcard tests/lib/*.c))
TEST_PROGRAMS += $(LIB_PROGRAMS) $(LIB_HELPERS)
VM_PROGRAMS += $(LIB_PROGRAMS) $(EXAMPLE_PROGRAMS)
TEST_SUITES += test-xts test-queue test-lib

$(LIB_PROGRAMS): $(B)/%: $(B)/obj/%.simt.o $(SIMT_KERNELS) $(UNIT_LIB) $(DRIVER_LIB) $(SIMT_LIB) \
		$(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS) $(DRIVER_LIBS) $(call pkg_libs,check) \
		-Xlinker --wrap=_tcase_add_test)

$(B)/tests/lib/test_xts: $(call objects,gpu/cuda/xts_key.c)

$(LIB_HELPERS): $(B)/%: $(B)/obj/%.o $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS))

LIB_PRELOADS := $(patsubst %.c,$(B)/%.so,$(wildcard tests/lib/preload/*.c))
TEST_PROGRAMS += $(LIB_PRELOADS)

$(LIB_PRELOADS): $(B)/%.so: $(B)/obj/%.o
	$(call link,-shared)

# test_queue again, on a copy of the headers with faults that test_mutants.py switches on.
MUTANTS := $(B)/tests/lib/mutants
TEST_PROGRAMS += $(MUTANTS)

$(B)/obj/tests/lib/mutants.simt.o: tests/lib/test_queue.cu tests/lib/mutants.py \
		$(wildcard tests/lib/*.cuh) $(DEVICE_HEADERS) gpu/sim/simtcc.py
	$(call say,SIMT,$@)
	$(Q)python3 tests/lib/mutants.py include $(@D)/mutant-include
	$(Q)python3 gpu/sim/simtcc.py $(CXX) -I$(@D)/mutant-include $(SIMT_CXXFLAGS) -Og -g0 -c -o $@ $<

$(MUTANTS): $(B)/obj/tests/lib/mutants.simt.o $(UNIT_LIB) $(DRIVER_LIB) $(SIMT_LIB) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(SIMT_LDFLAGS) $(DRIVER_LIBS) $(call pkg_libs,check))

.PHONY: test-xts test-queue test-lib test-coherence
test-xts: $(B)/tests/lib/test_xts ## compare the device's cipher, under the simulator, with OpenSSL
	@$<

test-queue: $(B)/tests/lib/test_queue $(B)/tests/lib/test_lean ## run the queue protocol under the simulator, on 200 seeds
	@$< && $(B)/tests/lib/test_lean

test-lib: test-programs ## test the library, the command and the demo on every path
	@GPUNVME_BUILD=$(B) NVCC=$(NVCC) $(PYTHON) -m pytest -q tests/lib

test-coherence: all $(B)/tests/lib/coherence ## run the model of the library beside POSIX (OPERATIONS=, SEED=)
	@GPUNVME_BUILD=$(B) COHERENCE_OPERATIONS=$(or $(OPERATIONS),1000000) \
		COHERENCE_SEED=$(or $(SEED),1) $(PYTHON) -m pytest -q -s tests/lib/test_beside_posix.py \
		-k 'model and pages'
