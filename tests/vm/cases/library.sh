# shellcheck shell=dash
# The library's own tests, shrunk, on both SSDs' queues: host calls by the doorbells, and kernels
# by the relay; and then the chief ones again, each by the other way.
to_vfio "$SSD1" "$SSD2"
mkfs.gpunvme -f --stripe 64K "$SSD1" "$SSD2"
mount.gpunvme "$SSD1,$SSD2" /mnt
export TMPDIR=/mnt GNV_SIMT_BAR="$BAR1,$BAR2" GNV_TEST_SHRINK=256
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_host"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_write"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_batch"
GNV_TEST_PATH=direct "$BUILD/tests/lib/test_stream"
GNV_TEST_PATH=relay GPUNVME_PATH=relay "$BUILD/tests/lib/test_kernel"

# only PROGRAM PATH COUNT TEST...
only() {
	local program="$1" path="$2" count="$3"
	shift 3
	GNV_TEST_ONLY="$*" GNV_TEST_SHRINK=1024 GNV_TEST_PATH=$path GPUNVME_PATH=$path \
		"$BUILD/tests/lib/test_$program" | tee said
	grep -q "^100%: Checks: $count," said
}

only host relay 7 a_huge_ragged a_read_is_short requiring_direct two_processes host_calls_see_the \
	freed_and_reused many_open_files
only write relay 4 a_huge_ragged a_write_past_the_end_reaches library_and_posix
only batch relay 4 many_large_reads a_failed_entry exit_stops
only stream relay 1 a_write_after_a_slow_fill
only kernel direct 2 a_view_keeps_its_snapshot
umount /mnt
fsck.gpunvme -n --data "$SSD1" "$SSD2"
