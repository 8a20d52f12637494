# shellcheck shell=dash
# A stripe that the kernel's driver made, with unlike sectors, mounts on any mix of back ends.
make_tree
to_kernel "$SSD1" "$SSD2"
mkfs.gpunvme -f "$(block_device "$SSD1")" "$(block_device "$SSD2")"
store "$(block_device "$SSD1"),$(block_device "$SSD2")"
to_vfio "$SSD2"
verify "$SSD2,$(block_device "$SSD1")"
to_vfio "$SSD1"
verify "$SSD1,$SSD2"
refused missing mount.gpunvme "$SSD2" /mnt
refused "the same device" mount.gpunvme "$SSD2,$SSD2" /mnt
