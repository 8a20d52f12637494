CLIENTS_OBJECTS := $(call objects,$(wildcard fs/clients/*.c))
DAEMON_OBJECTS := $(call objects,$(wildcard fs/fuse/*.c)) $(CLIENTS_OBJECTS)
PRODUCTS += $(B)/bin/mount.gpunvme

$(B)/bin/mount.gpunvme: $(DAEMON_OBJECTS) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(call pkg_libs,fuse3) $(CORE_LIBS) $(DRIVER_LIBS))
