# shellcheck shell=dash
# Someone unbinds a mounted SSD through sysfs. The daemon hears VFIO's request, commits, and ends.
to_vfio "$SSD1"
mkfs.gpunvme -f "$SSD1"
make_tree
mount.gpunvme "$SSD1" /mnt -o commit=3600
cp -a tree /mnt
timeout 60 sh -c "echo $SSD1 >$PCI/$SSD1/driver/unbind"
await no_daemon_runs
to_vfio "$SSD1"
verify "$SSD1"
