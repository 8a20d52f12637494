TOOL_OBJECTS := $(call objects,$(wildcard tools/*.c))
TOOL_LIBS = $(CORE_LIBS) $(DRIVER_LIBS) $(call pkg_libs,jansson blkid)
PRODUCTS += $(B)/bin/gpunvme $(B)/bin/umount.gpunvme

$(B)/bin/gpunvme: $(TOOL_OBJECTS) $(CORE_LIB) $(DRIVER_LIB) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(TOOL_LIBS))

$(B)/bin/umount.gpunvme: | $(B)/bin/gpunvme
	$(Q)ln -sf gpunvme $@
