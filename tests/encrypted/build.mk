# A share of the other suites, again, on encrypted volumes. ENCRYPTED=1 does that to a whole suite.
TEST_SUITES += test-encrypted
ENCRYPTED_UNIT_TESTS := $(addprefix $(B)/tests/unit/test_,fs_model damage)
ENCRYPTED_CASES := \
	'tests/mount/test_data.py::test_damage_spoils_only_its_own_block' \
	'tests/mount/test_daemon.py::test_parallel_users_each_agree_with_their_model' \
	'tests/lib/test_faults.py::test_a_damaged_block_fails_only_the_reads_that_touch_it' \
	'tests/lib/test_paths.py::test_proxy_on_striped_members[write]' \
	'tests/lib/test_paths.py::test_on_an_ssd[write-direct-GNV_SIMT_BAR]' \
	'tests/lib/test_paths.py::test_on_an_ssd[device-direct-GNV_SIMT_BAR]' \
	'tests/lib/test_paths.py::test_on_an_ssd[stream-relay-GPUNVME_PATH]'

.PHONY: test-encrypted
test-encrypted: export GPUNVME_TEST_ENCRYPTED := 1
test-encrypted: all $(ENCRYPTED_UNIT_TESTS) $(POWER_CUTS) $(MOUNT_MODEL) $(LIB_PROGRAMS) $(SSD_PROGRAMS) ## run a share of the tests on encrypted volumes
	@set -e; for test in $(ENCRYPTED_UNIT_TESTS); do $$test; done
	@$(POWER_CUTS) --states 300
	@GPUNVME_BUILD=$(B) $(PYTHON) -m pytest -q $(ENCRYPTED_CASES)
