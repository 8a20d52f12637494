# shellcheck shell=dash
# doctor sees the real sysfs, and reads on the direct path.
to_vfio "$SSD1"
to_kernel "$SSD2" "$TWIN1" "$TWIN2"
mkfs.gpunvme -f "$SSD1"
mount.gpunvme "$SSD1" /mnt
gpunvme doctor /mnt >report || fail "$(cat report)"
cat report
grep -q "^ok  *iommu  *on" report
grep -q "^ok  *doorbells" report
grep -q "^ok  *vfio  *SSD $SSD1" report
grep -q "fix: .*gpunvme bind $SSD2" report
grep -q "^limit  *group  *SSD $TWIN1" report
grep -q "^ok  *path .* direct path" report
grep -q "^ok  *read .*every byte is right" report
umount /mnt
