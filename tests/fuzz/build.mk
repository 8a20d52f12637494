# Each fuzz_*.c is a libFuzzer target. Every other file here is support code that any of them may
# use, as are the driver, the file system, the checker and the daemon's client side.
FUZZ_NAMES := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_LIB := $(B)/obj/libfuzz.a
FUZZ_RUNS ?= 1000
FUZZ_SECONDS ?= 300
TEST_SUITES += test-fuzz

# The targets need a build of their own, by clang.
FUZZ_MAKE = $(MAKE) B=$(B)/fuzz CC=clang-14 SANITIZE=address,undefined \
	CFLAGS='-O1 -gline-tables-only -fsanitize=fuzzer-no-link -D__SANITIZE_ADDRESS__' \
	CPPFLAGS=-fsanitize-coverage-ignorelist=tests/fuzz/untraced.txt
FUZZ_FLAGS = -timeout=30 -artifact_prefix=$(B)/$*- -print_final_stats=1

$(FUZZ_LIB): $(call objects,$(filter-out tests/fuzz/fuzz_%,$(wildcard tests/fuzz/*.c)) \
		$(wildcard fs/clients/*.c) tests/crash/rig.c tests/unit/pattern.c tests/unit/sample.c)
	$(archive)

$(FUZZ_NAMES:%=$(B)/fuzz_%): $(B)/fuzz_%: $(B)/obj/tests/fuzz/fuzz_%.o $(FUZZ_LIB) $(MKFS_LIB) \
		$(CORE_LIB) $(DRIVER_LIB)
	$(call link,-fsanitize=fuzzer $(CORE_LIBS) $(DRIVER_LIBS))

.PHONY: test-fuzz fuzz $(FUZZ_NAMES:%=fuzz-%.short) $(FUZZ_NAMES:%=fuzz-%.long)
test-fuzz: ## run each fuzz target briefly, from a fixed seed
	+@$(FUZZ_MAKE) $(FUZZ_NAMES:%=fuzz-%.short)

fuzz: ## fuzz, keeping the corpus in build/fuzz [TARGET=image FUZZ_SECONDS=300]
	+@$(FUZZ_MAKE) $(patsubst %,fuzz-%.long,$(or $(TARGET),$(FUZZ_NAMES)))

fuzz-image.short: FUZZ_RUNS = 250
$(FUZZ_NAMES:%=fuzz-%.short): fuzz-%.short: $(B)/fuzz_%
	@$< $(FUZZ_FLAGS) -seed=1 -runs=$(FUZZ_RUNS) -len_control=0 -max_len=256 2>$(B)/$*.log || \
		{ tail -n 100 $(B)/$*.log; exit 1; }
	@sed -n 's/^#\([0-9]*\)\tDONE *cov: \([0-9]*\).*/fuzz_$*: \1 inputs, \2 edges covered/p' $(B)/$*.log

$(FUZZ_NAMES:%=fuzz-%.long): fuzz-%.long: $(B)/fuzz_%
	@mkdir -p $(B)/corpus-$*
	@$< $(FUZZ_FLAGS) -max_total_time=$(FUZZ_SECONDS) -len_control=0 -max_len=256 $(B)/corpus-$*
