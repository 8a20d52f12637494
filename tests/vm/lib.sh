# shellcheck shell=dash disable=SC2034
# What every case can use. A case is a script in cases/, for BusyBox's `sh -eu`, that passes by
# exiting with 0. It runs as root in an empty folder. The SSDs hold what the last case left, on
# either driver. A line `# kernel: ARGS` boots it apart, with those for `iommu=pt iomem=relaxed`.

SSD1=0000:00:04.0  # 512 MiB, in sectors of 512 bytes
SSD2=0000:00:05.0  # 512 MiB, in sectors of 4 KiB
TWIN1=0000:00:08.0 # 64 MiB and two I/O queues each, in one IOMMU group
TWIN2=0000:00:08.1
TWIN2_BAD_BLOCK=12288 # of 4 KiB; reading it is a media error
PCI=/sys/bus/pci/devices
export BAR1=$PCI/0000:00:06.0/resource2 # 256 MiB each of another device's memory, to mmap()
export BAR2=$PCI/0000:00:07.0/resource2
BUILD=/build # what carry.txt names; its bin/ is on the PATH

fail() {
	echo "failed: $*" >&2
	exit 1
}

# await COMMAND...: until it succeeds.
await() {
	local tries=1500
	until "$@" >/dev/null 2>&1; do
		tries=$((tries - 1))
		[ $tries -gt 0 ] || fail "never: $*"
		usleep 20000
	done
}

# refused WORDS COMMAND...: it must fail, and say WORDS.
refused() {
	local words="$1" said
	shift
	said=$("$@" 2>&1) && fail "succeeded: $*"
	case $said in
	*"$words"*) echo "$said" ;;
	*) fail "no '$words' from $*: $said" ;;
	esac
}

# From here on, mkfs, mount and fsck are given a key.
encrypt_volumes() {
	local name option
	mkdir -p /tmp/keyed
	head -c 32 /dev/urandom >/tmp/keyed/key
	for name in mkfs fsck mount; do
		[ $name = mount ] && option='-o key_file' || option=--key-file
		[ $name != mkfs ] || option="--kdf-memory=8K --kdf-passes=1 $option"
		printf '#!/bin/sh\nexec %s %s=/tmp/keyed/key "$@"\n' \
			"$BUILD/bin/$name.gpunvme" "$option" >/tmp/keyed/$name.gpunvme
	done
	chmod a+rx /tmp/keyed/*
	export PATH="/tmp/keyed:$PATH" GPUNVME_TEST_ENCRYPTED=1
}

driver_of() {
	basename "$(readlink "$PCI/$1/driver" || echo none)"
}

# set_driver DRIVER ADDRESS...
set_driver() {
	local driver="$1" address
	shift
	for address; do
		[ "$(driver_of "$address")" != "$driver" ] || continue
		echo "$driver" >"$PCI/$address/driver_override"
		[ ! -e "$PCI/$address/driver" ] || echo "$address" >"$PCI/$address/driver/unbind"
		echo "$address" >/sys/bus/pci/drivers_probe
	done
}

to_vfio() {
	set_driver vfio-pci "$@"
}

to_kernel() {
	local address
	set_driver nvme "$@"
	for address; do
		await block_device "$address"
	done
}

# block_device ADDRESS: prints /dev/nvmeXn1.
block_device() {
	set -- "$PCI/$1"/nvme/nvme*/nvme*n1
	[ -b "/dev/${1##*/}" ] && echo "/dev/${1##*/}"
}

# Makes ./tree: a large file with a ragged end, a sparse one, and some small ones.
make_tree() {
	mkdir -p tree/small
	head -c 3000017 /dev/urandom >tree/large
	head -c 5000 tree/large | dd of=tree/sparse bs=5000 seek=100 2>/dev/null
	for i in 1 2 3 4 5 6 7 8; do
		echo "file $i" >tree/small/$i
	done
	ln -s large tree/link
}

no_daemon_runs() {
	! pidof mount.gpunvme
}

# store DEV[,DEV...]: copies ./tree to a volume.
store() {
	mount.gpunvme "$1" /mnt
	cp -a tree /mnt
	umount /mnt
	await no_daemon_runs # set_driver would take the SSD from under its last commit
}

# verify DEV[,DEV...]: the volume must hold ./tree, and pass fsck.
verify() {
	mount.gpunvme "$1" /mnt
	diff -r tree /mnt/tree
	umount /mnt
	echo "$1" | tr , '\n' | xargs fsck.gpunvme -n --data
}
