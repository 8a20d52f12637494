# An emulated SSD. A program that is linked with it finds that at a PCI address, and not VFIO.
SSD_RIG := $(call objects,tests/ssd/rig.c)
SSD_OBJECTS := $(filter-out $(SSD_RIG),$(call objects,$(wildcard tests/ssd/*.c)))

$(filter $(B)/tests/unit/test_nvme%,$(UNIT_TESTS)): $(SSD_RIG) $(SSD_OBJECTS)

# Copies of the tools, for tests only. ssd.py sets their SSDs up.
SSD_TOOLS := $(MKFS_PROGRAMS:$(B)/bin/%=$(B)/tests/ssd/%)
SSD_PROGRAMS := $(SSD_TOOLS) $(B)/tests/ssd/mount.gpunvme
TEST_PROGRAMS += $(SSD_PROGRAMS)
TEST_SUITES += test-ssd

$(SSD_TOOLS): $(B)/tests/ssd/%.gpunvme: $(B)/obj/mkfs/%_main.o $(SSD_OBJECTS) $(MKFS_LIB) \
		$(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(MKFS_LIBS) $(CORE_LIBS) $(DRIVER_LIBS))

$(B)/tests/ssd/mount.gpunvme: $(DAEMON_OBJECTS) $(SSD_OBJECTS) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(call pkg_libs,fuse3) $(CORE_LIBS) $(DRIVER_LIBS))

.PHONY: test-ssd
test-ssd: all $(SSD_PROGRAMS) $(SIMT_LIB) ## test the tools on emulated SSDs, and doctor and bind
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q tests/ssd

# The server model. It binds its symbols early, since the loader would overrun a lane's small stack.
SERVER_MODEL := $(B)/tests/bench/server
TEST_PROGRAMS += $(SERVER_MODEL)
bench test-ssd: server-model

$(SERVER_MODEL): $(B)/obj/tests/bench/server.simt.o $(SIMT_KERNELS) $(SIMT_LIB) $(GPU_LIB)
	$(call link,-z now $(GPU_LDFLAGS) $(SIMT_LDFLAGS))

.PHONY: server-model
server-model: $(SERVER_MODEL) $(SSD_PROGRAMS)
