# shellcheck shell=dash
# Data striped over VFIO members, and metadata through io_uring on a block device.
make_tree
to_vfio "$SSD1" "$SSD2"
to_kernel "$TWIN1" "$TWIN2"
meta=$(block_device "$TWIN1")
mkfs.gpunvme -f --meta "$meta" "$SSD1" "$SSD2"
store "$meta,$SSD1,$SSD2"
verify "$SSD2,$meta,$SSD1"
