# shellcheck shell=dash
# A media error fails entry 3 of a batch of 8, and the batch, by the doorbells and by the relay.
to_vfio "$TWIN1" "$TWIN2"
mkfs.gpunvme -f "$TWIN2"
mount.gpunvme "$TWIN2" /mnt

# Space that is set aside is written in place, which puts eight blocks around the bad one.
fallocate -l 52M /mnt/file
dd if=/dev/urandom of=/mnt/file bs=4096 count=1 conv=notrunc
start=$(gpunvme stat /mnt/file | awk '$1 == 0 && $3 == 1 { print $2 }')
first=$((TWIN2_BAD_BLOCK - 3 - start - 256)) # the volume's blocks start after a MiB of headers
dd if=/dev/urandom of=/mnt/file bs=4096 count=8 seek=$first conv=notrunc,fsync

for path in direct relay; do
	echo "batch 8 4096 $((first * 4096))" | GPUNVME_PATH=$path "$BUILD/tests/lib/client" /mnt/file | tee said
	grep -q "^$path " said
	grep -q '^-5 4096 4096 4096 -5 4096 4096 4096 4096 .*NVMe status 0x281' said
done
umount /mnt
