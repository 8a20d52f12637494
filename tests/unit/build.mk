# Each test_*.c is a program. Every other file here is support code that any of them may use.
UNIT_TESTS := $(patsubst %.c,$(B)/%,$(wildcard tests/unit/test_*.c))
UNIT_LIB := $(B)/obj/libunit.a
TEST_PROGRAMS += $(UNIT_TESTS)
TEST_SUITES += test-unit test-sanitize

$(UNIT_LIB): $(call objects,$(filter-out tests/unit/test_%,$(wildcard tests/unit/*.c)))
	$(archive)

$(UNIT_TESTS): $(B)/%: $(B)/obj/%.o $(UNIT_LIB) $(MKFS_LIB) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(MKFS_LIBS) $(CORE_LIBS) $(DRIVER_LIBS) $(call pkg_libs,check))

$(B)/tests/unit/test_line: $(call objects,gpu/session/line.c)
$(B)/tests/unit/test_keys: $(call objects,tests/crash/rig.c)
$(filter $(B)/tests/unit/test_clients%,$(UNIT_TESTS)): $(CLIENTS_OBJECTS)

.PHONY: test-unit test-sanitize $(UNIT_TESTS:%=%.run)
test-unit: $(UNIT_TESTS:%=%.run) ## run the unit tests

$(UNIT_TESTS:%=%.run): %.run: %
	@$<

test-sanitize: ## run the unit tests under AddressSanitizer and UBSan
	@$(MAKE) B=$(B)/asan SANITIZE=address,undefined CFLAGS='-O1 -g' test-unit
