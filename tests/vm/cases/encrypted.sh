# shellcheck shell=dash
# An encrypted volume on an SSD's own queues: a kernel decrypts what the SSD puts into a BAR.
[ -n "$ENCRYPTED" ] || encrypt_volumes
to_vfio "$SSD1"
export GNV_SIMT_BAR="$BAR1,$BAR2"
make_tree
mkfs.gpunvme -f "$SSD1" | grep encrypted:
store "$SSD1"
refused 'no key was given' "$BUILD/bin/mount.gpunvme" "$SSD1" /mnt
mount.gpunvme "$SSD1" /mnt
head -c 200000 tree/large >/mnt/rows
"$BUILD/simt/read_rows" /mnt/rows 8192 >said
grep 'path direct$' said
grep ' 196608 bytes in place' said
gpunvme cat /mnt/tree/large | cmp - tree/large
umount /mnt
fsck.gpunvme -n --data "$SSD1"
