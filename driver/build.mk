DRIVER_LIB := $(B)/obj/libdriver.a
DRIVER_LIBS = $(call pkg_libs,liburing libisal libcrypto numa) -ldl

$(DRIVER_LIB): $(call objects,$(wildcard common/*.c common/*/*.c driver/*.c driver/*/*.c))
	$(archive)
