CORE_LIB := $(B)/obj/libcore.a
CORE_LIBS = $(call pkg_libs,libsodium uuid)

$(CORE_LIB): $(call objects,$(wildcard fs/core/*.c fs/core/*/*.c))
	$(archive)
