# shellcheck shell=dash
# kernel: iomem=strict
# With Debian's defaults sysfs refuses to map the doorbells, so clients get the relay. Ubuntu's
# kernel is built without that check.
to_vfio "$SSD1" "$SSD2"
path=direct
if grep -qx CONFIG_IO_STRICT_DEVMEM=y "/boot/config-$(uname -r)"; then
	export STRICT_IOMEM=1
	path='relay .*iomem=relaxed'
fi
"$BUILD/tests/vm/test_vfio"
mkfs.gpunvme -f "$SSD1"
mount.gpunvme "$SSD1" /mnt
head -c 100001 /dev/urandom | tee original >/mnt/file
gpunvme stat /mnt/file | tr -s ' \n' ' ' | grep "path $path"
gpunvme cat /mnt/file | cmp - original
umount /mnt
fsck.gpunvme -n "$SSD1"

# One fault on purpose, which also shows that the other cases' faults would be seen. The kernel
# limits the rate of these messages, so this comes last in its boot.
dmesg | grep -Ef /tests/trouble.txt && fail "a fault came too early"
EXPECT_IOMMU_FAULT=1 "$BUILD/tests/vm/test_vfio"
dmesg -c | grep -Ef /tests/trouble.txt || fail "the fault was not logged"
