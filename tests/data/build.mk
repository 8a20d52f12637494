# A format version's images are made once and never again: every later program must open them.
IMAGE_GENERATOR := $(B)/tests/data/generate
TEST_PROGRAMS += $(IMAGE_GENERATOR)

$(IMAGE_GENERATOR): $(call objects,tests/data/generate.c tests/unit/sample.c) $(CORE_LIB) $(DRIVER_LIB)
	$(call link,$(CORE_LIBS) $(DRIVER_LIBS))

.PHONY: sample-images
sample-images: $(IMAGE_GENERATOR) $(B)/bin/mkfs.gpunvme ## make the test images of a new format version [DIR=tests/data/v3]
	mkdir $(DIR)
	cd $(DIR) && mkfs=$(abspath $(B))/bin/mkfs.gpunvme generate=$(abspath $(IMAGE_GENERATOR)) && \
		$$mkfs -q --size 16M -L single single.img && \
		$$generate 120 single.img >single.manifest && \
		$$mkfs -q --size 16M -L striped --stripe 8K --meta meta.img member0.img member1.img && \
		$$generate 2 meta.img member0.img member1.img >striped.manifest && \
		echo 'sample passphrase' >key && \
		$$mkfs -q --size 16M -L encrypted --key-file key --kdf-memory 1M encrypted.img && \
		KEY_FILE=key $$generate 2 encrypted.img >encrypted.manifest && rm key && \
		gzip -9n *.img
