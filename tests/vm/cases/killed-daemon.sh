# shellcheck shell=dash
# The daemon is killed while a client reads on the SSD's own queues. The client gets errors, no DMA
# faults, and the next daemon stays away until the client has gone.
to_vfio "$SSD1"
mkfs.gpunvme -f "$SSD1"
head -c 500017 /dev/urandom >original
mkfifo in out

for by in host kernel; do
	mount.gpunvme "$SSD1" /mnt --foreground &
	daemon=$!
	await grep -q ' /mnt ' /proc/mounts
	cp original /mnt/file
	sync /mnt/file
	GNV_SIMT_BAR="$BAR1,$BAR2" GPUNVME_TIMEOUT_MS=3000 "$BUILD/tests/lib/client" /mnt/file original \
		<in >out &
	client=$!
	exec 4>in 5<out
	read -r said _ <&5
	[ "$said" = direct ] || fail "$said, not direct"
	echo loop $by >&4
	read -r said <&5

	kill -KILL $daemon
	wait $daemon 2>/dev/null || true
	umount -l /mnt
	refused doorbells mount.gpunvme "$SSD1" /mnt
	exec 4>&-
	read -r right failed <&5
	[ "$right" -gt 0 ] || fail "no read before the kill"
	[ "$failed" -gt 0 ] || fail "no error after the kill"
	wait $client
	exec 5<&-
done

mount.gpunvme "$SSD1" /mnt
gpunvme cat /mnt/file | cmp - original
umount /mnt
fsck.gpunvme -n --data "$SSD1"
