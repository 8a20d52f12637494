# shellcheck shell=dash
# The chief cases of the library's own tests, shrunk, on both SSDs' queues: by the doorbells, and by
# the relay. The rest run on emulated SSDs, outside the slow guest.
to_vfio "$SSD1" "$SSD2"
mkfs.gpunvme -f --stripe 64K "$SSD1" "$SSD2"
mount.gpunvme "$SSD1,$SSD2" /mnt
export TMPDIR=/mnt GNV_SIMT_BAR="$BAR1,$BAR2"

# only PROGRAM PATH COUNT TEST...
only() {
	local program="$1" path="$2" count="$3"
	shift 3
	GNV_TEST_ONLY="$*" GNV_TEST_SHRINK=1024 GNV_TEST_PATH=$path GPUNVME_PATH=$path \
		"$BUILD/tests/lib/test_$program" | tee said
	grep -q "^100%: Checks: $count," said
}

for way in direct relay; do
	only host $way 7 a_huge_ragged a_read_is_short requiring_direct two_processes host_calls_see_the \
		freed_and_reused many_open_files
	only write $way 4 a_huge_ragged a_write_past_the_end_reaches library_and_posix
	only batch $way 4 many_large_reads a_failed_entry exit_stops
	only stream $way 1 a_write_after_a_slow_fill
	only kernel $way 2 a_view_keeps_its_snapshot
done
umount /mnt
fsck.gpunvme -n --data "$SSD1" "$SSD2"
