# The drop-in cuFile library; see docs/guides/cufile.md. The three files are installed together, in
# gpunvme/cufile/ under libgpunvme's folder.
CUFILE_LIB := $(B)/lib/cufile/libcufile.so
CUFILE_ALIAS := $(B)/lib/cufile/libcufile-alias.so
PRODUCTS += $(CUFILE_LIB) $(CUFILE_ALIAS)

$(CUFILE_LIB).0: $(call objects,$(wildcard gpu/cufile/*.c)) gpu/cufile/exports.map $(GPU_LIB)
	$(call link,-shared -Xlinker -soname=$(@F) -Xlinker --version-script=gpu/cufile/exports.map \
		-z nodelete $(if $(SANITIZE),,-z defs) -L$(B)/lib -lgpunvme -ldl \
		-Xlinker --enable-new-dtags -Xlinker '-rpath=$$ORIGIN/..:$$ORIGIN/../..')

$(CUFILE_LIB): $(CUFILE_LIB).0
	$(Q)ln -sf $(<F) $@

# Empty, but named libcufile.so inside. Preloaded, it answers a dlopen() of that name before any
# RPATH can, and dlsym() goes on to the library that it needs.
$(CUFILE_ALIAS): $(CUFILE_LIB).0
	$(call link,-shared -Xlinker -soname=libcufile.so -Xlinker --no-as-needed $< \
		-Xlinker --enable-new-dtags -Xlinker '-rpath=$$ORIGIN')
