# shellcheck shell=dash
# Kernels' writes, tickets, gathers and cache, shrunk, on both SSDs' queues by either way of ringing.
to_vfio "$SSD1" "$SSD2"
mkfs.gpunvme -f --stripe 64K "$SSD1" "$SSD2"
mount.gpunvme "$SSD1,$SSD2" /mnt
export TMPDIR=/mnt GNV_SIMT_BAR="$BAR1,$BAR2" GNV_TEST_SHRINK=256
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_device"
GNV_TEST_PATH=relay GPUNVME_PATH=relay GNV_SIMT_ATTRIBUTE_118=100 "$BUILD/tests/lib/test_device"
umount /mnt
fsck.gpunvme -n --data "$SSD1" "$SSD2"
