# shellcheck shell=dash
# A volume on an NVMe/TCP namespace: the guest's own target, on its loopback. Each connection is a
# block device of its own, as it would be on each of two hosts.
make_tree
to_kernel "$SSD2"
name=nqn.2014-08.org.nvmexpress:uuid:6e7a1f52-0c53-4d0b-9d38-3b1f6f1c0a01
mkdir first second
config=/sys/kernel/config
mount -t configfs configfs $config
subsystem=$config/nvmet/subsystems/$name
port=$config/nvmet/ports/1
mkdir "$subsystem" "$subsystem/namespaces/1" "$port"
echo 1 >"$subsystem/attr_allow_any_host"
block_device "$SSD2" >"$subsystem/namespaces/1/device_path"
echo 1 >"$subsystem/namespaces/1/enable"
echo tcp >"$port/addr_trtype"
echo ipv4 >"$port/addr_adrfam"
echo 127.0.0.1 >"$port/addr_traddr"
echo 4420 >"$port/addr_trsvcid"
ln -s "$subsystem" "$port/subsystems/$name"

# On loopback the target copies straight from the sender's pages. When TCP has joined two adjacent
# huge pages into one fragment, Linux 6.1's usercopy check takes that for an overrun, and crashes.
huge_pages=/sys/kernel/mm/transparent_hugepage/enabled
huge_pages_were=$(sed 's/.*\[\(.*\)\].*/\1/' $huge_pages)
echo never >$huge_pages

tear_down() {
	echo "$huge_pages_were" >$huge_pages
	for controller in /sys/class/nvme-fabrics/ctl/nvme*; do
		echo 1 >"$controller/delete_controller"
	done
	rm "$port/subsystems/$name"
	rmdir "$port" "$subsystem/namespaces/1" "$subsystem"
}
trap tear_down EXIT
refused "device_path names" gpunvme bind "$SSD2"

has_disks() {
	set -- /sys/class/nvme-fabrics/ctl/nvme*/nvme*n1
	[ $# = 2 ] && disk1=/dev/${1##*/} && disk2=/dev/${2##*/} && [ -b "$disk1" ] && [ -b "$disk2" ]
}

for _ in 1 2; do
	echo "transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn=$name,duplicate_connect" >/dev/nvme-fabrics
done
await has_disks

mkfs.gpunvme -f "$disk1"
store "$disk1"
fsck.gpunvme -n --data "$disk1"
writes() {
	awk '{ print $5 }' "/sys/block/$(basename "$(block_device "$SSD2")")/stat"
}
before=$(writes)
mount.gpunvme "$disk1" first -o ro
mount.gpunvme "$disk2" second -o ro
mount.gpunvme "$disk2" /mnt -o ro
# shellcheck disable=SC2010 # the links' targets are what matters
ls -l /proc/[0-9]*/fd 2>/dev/null | grep -q io_uring || fail "no daemon uses io_uring"
for place in first second /mnt; do
	diff -r tree "$place/tree"
	gpunvme cat "$place/tree/large" | cmp - tree/large
done
umount first second /mnt
fsck.gpunvme -n "$disk2"
[ "$(writes)" = "$before" ] || fail "a read-only mount wrote"
