# shellcheck shell=dash
# A client that is killed in mid-read, 20 times, leaks no queue, mapping or block, and a second
# client reads on unharmed.
to_vfio "$SSD1"
mkfs.gpunvme -f "$SSD1"
mount.gpunvme "$SSD1" /mnt
head -c 500017 /dev/urandom >original
cp original /mnt/file

held() {
	GPUNVME_PATH=proxy gpunvme stat /mnt/file | grep -E '^(connections|leases|queues|mappings) ' | xargs
}

# After a commit, so that what was freed counts.
free_blocks() {
	sync /mnt/file
	stat -f -c %f /mnt
}

holds() {
	[ "$(held)" = "$1" ]
}

has_free() {
	[ "$(free_blocks)" -ge "$1" ]
}

mkfifo survivor.in victim.in victim.out
"$BUILD/tests/lib/client" /mnt/file original <survivor.in >survivor.out &
survivor=$!
exec 3>survivor.in
echo loop host >&3
await grep -q looping survivor.out
grep -q '^direct ' survivor.out
before=$(held)
free_before=$(free_blocks)

for turn in $(seq 20); do
	cp original /mnt/doomed
	by=host path=direct
	[ $((turn % 5)) != 0 ] || by=kernel
	[ $((turn % 4)) != 0 ] || path=relay
	GNV_SIMT_BAR="$BAR1,$BAR2" GPUNVME_PATH=$path "$BUILD/tests/lib/client" /mnt/doomed original \
		<victim.in >victim.out &
	victim=$!
	exec 4>victim.in 5<victim.out
	read -r said _ <&5
	[ "$said" = $path ] || fail "turn $turn: $said, not $path"
	echo loop $by >&4
	read -r said <&5
	[ "$said" = looping ] || fail "turn $turn: $said"
	rm /mnt/doomed
	kill -KILL $victim
	wait $victim 2>/dev/null || true
	exec 4>&- 5<&-
done

await holds "$before"
await has_free "$free_before"
echo >&3
exec 3>&-
wait $survivor
grep -E '^[1-9][0-9]* 0$' survivor.out || fail "the survivor: $(cat survivor.out)"
await holds "connections 0 leases 0 queues 0 mappings 0"
umount /mnt
fsck.gpunvme -n --data "$SSD1"
