# The Python package's copy of the library, which hatch_build.py asks for.

# A header, then Debian's package, for each library that libgpunvme needs.
CLIENT_NEEDS := liburing.h:liburing-dev isa-l/crc.h:libisal-dev nvme/types.h:libnvme-dev \
	openssl/provider.h:libssl-dev numa.h:libnuma-dev

$(B)/python/libgpunvme.so.0: $(GPU_LIB).0
	@mkdir -p $(@D)
	$(Q)strip --strip-unneeded -o $@ $<

.PHONY: python-lib wheel
python-lib:
	@gpu/python/check-needs '$(CC) $(CPPFLAGS)' $(CLIENT_NEEDS)
	@$(MAKE) $(B)/python/libgpunvme.so.0 $(filter no-nvcc,$(PRODUCTS))

wheel: $(GPU_LIB) ## build the Python package into build/dist/
	@GPUNVME_BUILD=$(B) $(firstword $(wildcard $(PYTHON)) python3) -m pip wheel --quiet --no-deps \
		--wheel-dir $(B)/dist .
	@ls $(B)/dist/*.whl
