# shellcheck shell=dash
# The library's own tests, shrunk, on both SSDs' queues: host calls by the doorbells, and kernels
# by the relay.
to_vfio "$SSD1" "$SSD2"
mkfs.gpunvme -f --stripe 64K "$SSD1" "$SSD2"
mount.gpunvme "$SSD1,$SSD2" /mnt
export TMPDIR=/mnt GNV_SIMT_BAR="$BAR1,$BAR2" GNV_TEST_SHRINK=256
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_host"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_write"
GNV_TEST_PATH=relay GPUNVME_PATH=relay "$BUILD/tests/lib/test_write"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_batch"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_stream"
GNV_TEST_PATH=relay GPUNVME_PATH=relay "$BUILD/tests/lib/test_kernel"
umount /mnt
fsck.gpunvme -n --data "$SSD1" "$SSD2"
