# Each *_main.c is a program. The other files form a library, which the unit tests link too.
MKFS_PROGRAMS := $(patsubst mkfs/%_main.c,$(B)/bin/%.gpunvme,$(wildcard mkfs/*_main.c))
MKFS_LIB := $(B)/obj/libmkfs.a
MKFS_LIBS = $(call pkg_libs,blkid uuid)
PRODUCTS += $(MKFS_PROGRAMS)

$(MKFS_LIB): $(call objects,$(filter-out %_main.c,$(wildcard mkfs/*.c mkfs/*/*.c)))
	$(archive)

$(MKFS_PROGRAMS): $(B)/bin/%.gpunvme: $(B)/obj/mkfs/%_main.o $(MKFS_LIB) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(MKFS_LIBS) $(CORE_LIBS) $(DRIVER_LIBS))
