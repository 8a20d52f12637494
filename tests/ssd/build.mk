# An emulated SSD. A program that is linked with it finds that at a PCI address, and not VFIO.
SSD_RIG := $(call objects,tests/ssd/rig.c)
SSD_OBJECTS := $(filter-out $(SSD_RIG),$(call objects,$(wildcard tests/ssd/*.c)))

$(filter $(B)/tests/unit/test_nvme%,$(UNIT_TESTS)): $(SSD_RIG) $(SSD_OBJECTS)
