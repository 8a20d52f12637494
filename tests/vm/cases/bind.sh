# shellcheck shell=dash
# bind and unbind move a controller that is idle, and no other.
to_kernel "$SSD1"
disk=$(block_device "$SSD1")
mkswap "$disk"
swapon "$disk"
refused "$disk is mounted, swapped to" gpunvme bind "$SSD1"
swapoff "$disk"
mkfs.gpunvme -f "$disk"
mount.gpunvme "$disk" /mnt -o ro
refused "has $disk open" gpunvme bind "$SSD1"
umount /mnt
refused "run as root" su user -c "gpunvme bind $SSD1"
[ "$(driver_of "$SSD1")" = nvme ]

gpunvme bind "$SSD1"
[ "$(driver_of "$SSD1")" = vfio-pci ]
mount.gpunvme "$SSD1" /mnt
refused "already mounted" gpunvme unbind "$SSD1"
umount /mnt

# An ordinary user needs the group's node, and some locked memory.
await fsck.gpunvme -n "$SSD1"
refused "bind --owner USER" su user -c "fsck.gpunvme -n $SSD1"
gpunvme bind --owner user "$SSD1"
refused "locked-memory limit of 1 MiB" su user -c "ulimit -l 1024; fsck.gpunvme -n $SSD1"
su user -c "fsck.gpunvme -n $SSD1"

gpunvme unbind "$SSD1"
await block_device "$SSD1"
fsck.gpunvme -n "$(block_device "$SSD1")"
