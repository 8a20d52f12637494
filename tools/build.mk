PRODUCTS += $(B)/bin/gpunvme

$(B)/bin/gpunvme: $(call objects,$(wildcard tools/*.c)) $(DRIVER_LIB) $(GPU_LIB)
	$(call link,$(GPU_LDFLAGS) $(DRIVER_LIBS) $(call pkg_libs,jansson))
