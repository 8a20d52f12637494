# The guest runs what carry.txt names. Add to VM_PROGRAMS whatever of that `make` does not build.
VM_KERNEL := $(B)/vm/kernel/vmlinuz
VM_TESTS := $(patsubst %.c,$(B)/%,$(wildcard tests/vm/test_*.c))
VM_PROGRAMS += $(VM_TESTS) $(EXAMPLES:%=$(B)/simt/%)
TEST_PROGRAMS += $(VM_TESTS)
TEST_SUITES += test-vm

$(VM_TESTS): $(B)/%: $(B)/obj/%.o $(SSD_RIG) $(UNIT_LIB) $(DRIVER_LIB)
	$(call link,$(DRIVER_LIBS) $(call pkg_libs,check))

$(VM_KERNEL): tests/vm/fetch-kernel tests/vm/modules.txt
	$(call say,FETCH,$@)
	$(Q)tests/vm/fetch-kernel $(@D)

.PHONY: test-vm
ifeq ($(shell uname -m),x86_64)
test-vm: all $$(VM_PROGRAMS) $(VM_KERNEL) ## run the VFIO tests in a QEMU guest [CASES=name...]
	@$(PYTHON) -m pytest -q tests/vm
	@tests/vm/run $(B) $(CASES)
else
test-vm:
	@echo "test-vm: skipped: the guest runs this machine's programs, and is x86-64"
	@test "$$CI" != true
endif
