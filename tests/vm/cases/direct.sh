# shellcheck shell=dash
# The example kernel, under the simulator, drives the SSDs' own queues, and they put a real file's
# bytes into a BAR: by its own doorbells, and through the relay.
to_vfio "$SSD1" "$SSD2"
export GNV_SIMT_BAR="$BAR1,$BAR2"
file=/mnt/program

count() {
	GPUNVME_PATH=proxy gpunvme stat $file | awk -v name="$1" '$1 == name { print $2 }'
}

# read_rows PATH [VARIABLE=VALUE...]: rows of two blocks, so every whole block can go in place.
read_rows() {
	local path="$1" size before said sent
	shift
	size=$(stat -c %s $file)
	cat $file >/dev/null # the example compares with stdio, which must not need the daemon
	before=$(count daemon_commands)
	said=$(env "$@" "$BUILD/simt/read_rows" $file 8192)
	echo "$said"
	echo "$said" | grep -q "path $path\$" || fail "not $path"
	echo "$said" | grep -q " $((size / 4096 * 4096)) bytes in place, $((size % 4096)) staged" ||
		fail "the aligned part was not in place"
	[ "$(count proxy_blocks)" = 0 ] || fail "the software controller read for it"
	# It reads each member's label, for each of the three probes.
	sent=$(($(count daemon_commands) - before))
	[ $sent -le $((3 * $(echo "$members" | wc -w))) ] || fail "the daemon sent $sent commands"
}

for members in "$SSD1" "$SSD2" "$SSD1 $SSD2"; do
	# shellcheck disable=SC2086 # a list
	mkfs.gpunvme -f $members
	mount.gpunvme "$(echo "$members" | tr ' ' ,)" /mnt
	cp "$BUILD/bin/mount.gpunvme" $file
	sync $file
	read_rows direct
	read_rows direct GNV_SIMT_ATTRIBUTE_118=100
	read_rows relay GPUNVME_PATH=relay
	read_rows relay GNV_SIMT_REFUSE_IOMEMORY=1 GNV_SIMT_ATTRIBUTE_118=100
	tail -c +14 "$BUILD/bin/mount.gpunvme" >expected
	gpunvme cat --offset 13 $file | cmp - expected
	umount /mnt
	# shellcheck disable=SC2086
	fsck.gpunvme -n --data $members
done
