PRODUCTS += $(B)/bin/mount.gpunvme

$(B)/bin/mount.gpunvme: $(call objects,$(wildcard fs/fuse/*.c)) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(call pkg_libs,fuse3) $(CORE_LIBS) $(DRIVER_LIBS))
