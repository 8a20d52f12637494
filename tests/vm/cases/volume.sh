# shellcheck shell=dash
# A volume on each controller through VFIO, which then mounts through the kernel's driver.
make_tree
to_vfio "$SSD1" "$SSD2"
for ssd in "$SSD1" "${SSD2#0000:}"; do
	mkfs.gpunvme -f "$ssd"
	store "$ssd"
	verify "$ssd"
done
to_kernel "$SSD1" "$SSD2"
for ssd in "$SSD1" "$SSD2"; do
	verify "$(block_device "$ssd")"
done
