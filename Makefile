# The rules that every part shares. Each folder's build.mk adds its own targets to the lists
# below, and `make help` prints every target that has a `##` comment.

B ?= build
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
# WERROR=1 turns warnings into errors; SANITIZE=address,undefined (or thread) needs its own B.
WERROR ?=
SANITIZE ?=
# ENCRYPTED=1 makes a test suite encrypt its volumes.
export GPUNVME_TEST_ENCRYPTED ?= $(ENCRYPTED)
PYTHON := .venv/bin/python

ifeq ($(filter -j%,$(MAKEFLAGS))$(filter-out 0,$(MAKELEVEL)),)
MAKEFLAGS += -j$(shell nproc)
endif
MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:

Q := $(if $(V),,@)
say = $(if $(V),,@printf '  %-5s %s\n' $(1) $(2))

# Looked up when a recipe runs, since `make setup all` installs the packages first.
pkg_cflags = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(1) 2>/dev/null))
pkg_libs = $(shell pkg-config --libs $(1))

WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wvla $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	-fno-omit-frame-pointer)
INCLUDES = -I. -Iinclude -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 $(call pkg_cflags,fuse3 blkid uuid)
ALL_CFLAGS = -std=gnu11 -pthread -fPIC $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes \
	$(SANITIZERS) $(INCLUDES) $(CPPFLAGS) $(CFLAGS)
ALL_LDFLAGS = -pthread -Wl,--as-needed $(SANITIZERS) $(LDFLAGS)

# $(call objects,SOURCES)
objects = $(patsubst %.c,$(B)/obj/%.o,$(1))

# Recipes: $(call link,LIBS) makes a program, $(archive) a static library.
define link
$(call say,LD,$@)
@mkdir -p $(@D)
$(Q)$(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(1)
endef
define archive
$(call say,AR,$@)
@mkdir -p $(@D)
$(Q)rm -f $@ && $(AR) rcs $@ $^
endef

# $(eval $(call stamp,FILE,TEXT)): what depends on FILE is built again whenever TEXT changes.
define stamp
$(1): $(if $(subst |$(strip $(2))|,,|$(strip $(file <$(1)))|),FORCE)
	@mkdir -p $$(@D) && echo '$(strip $(2))' >$$@
endef
.PHONY: FORCE

# `make setup GOAL` installs what GOAL needs before it starts on GOAL, even in a parallel build.
ifneq ($(and $(filter setup,$(MAKECMDGOALS)),$(filter-out setup,$(MAKECMDGOALS))),)
$(filter-out setup,$(MAKECMDGOALS)) &: setup
	@$(MAKE) $(filter-out setup,$(MAKECMDGOALS))
else

PRODUCTS :=      # what `make` builds
TEST_PROGRAMS := # what the tests need besides
TEST_SUITES :=   # the targets that `make test` runs

# Each may use the variables of those before it. A source distribution lacks some of the folders.
include $(wildcard $(addsuffix /build.mk,driver fs/core fs/fuse mkfs gpu gpu/cufile tools \
	gpu/sim tests/simt examples tests/unit tests/ssd tests/mount tests/lib tests/crash \
	tests/model tests/data tests/fuzz tests/cufile tests/gpu tests/vm tests/bench gpu/python \
	packaging tests/python tests/install tests/encrypted))

$(B)/obj/%.o: %.c
	$(call say,CC,$<)
	@mkdir -p $(@D)
	$(Q)$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

-include $(shell find $(B)/obj -name '*.d' 2>/dev/null)

.PHONY: all test-programs test lint format clean help
all: $(PRODUCTS) ## build the tools and the library into build/

test-programs: all $(TEST_PROGRAMS)

test: test-programs ## run every test
	@$(MAKE) --keep-going $(addprefix suite/,$(filter $(LONG_SUITES),$(TEST_SUITES)) $(TEST_SUITES))

# Suites run side by side, one for each core, and the longest start first.
LONG_SUITES := test-lib test-vm test-python test-sanitize test-mount
suite/%:
	@scripts/suite $* $(MAKE) $*

lint: ## check formatting and run the linters [FILES=...]
	@C_FLAGS='-std=gnu11 $(INCLUDES) $(CUFILE_INCLUDES)' CXX_FLAGS='$(SIMT_TIDY_FLAGS)' \
		scripts/lint $(FILES)

format: ## reformat the sources [FILES=...]
	@scripts/lint --fix $(FILES)

clean: ## remove build/
	rm -rf $(B)

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' $(filter-out %.d,$(MAKEFILE_LIST)) | \
		sort | awk -F'\t' '{ printf "  %-16s %s\n", $$1, $$2 }'
endif

.PHONY: setup
setup: ## install what the goals beside it need, or with none, everything (Debian, Ubuntu)
	@scripts/setup $(filter-out setup,$(MAKECMDGOALS))
