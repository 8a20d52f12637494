"""A made-up machine's /sys, /proc and /dev, for $GPUNVME_SYSROOT."""

import os
import struct

from volume import BUILD, run

GPU, SSD = "0000:03:00.0", "0000:04:00.0"
SSD_PORT = "0000:02:01.0"
SWITCH = "pci0000:00/0000:00:01.0/0000:01:00.0"


def port_config(acs_control):
    """A port's configuration space: some other extended capability, and then ACS."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x140 << 20 | 0x0001)
    struct.pack_into("<IHH", config, 0x140, 0x000D, 0x1F, acs_control)
    return bytes(config)


class Machine:
    """At first it is ready for the direct path: a GPU and a bound SSD on one PCIe switch."""

    def __init__(self, root):
        self.root = root
        self.write("dev/fuse")
        self.write("dev/vfio/4")
        self.write("proc/cmdline", "ro intel_iommu=on iommu=pt iomem=relaxed")
        self.write("proc/driver/nvidia/params", 'RegistryDwords: "PeerMappingOverride=1;"')
        self.write("sys/class/iommu/dmar0")
        self.write("sys/bus/pci/drivers_probe")
        for driver in ("nvme", "vfio-pci"):
            self.write(f"sys/bus/pci/drivers/{driver}/unbind")
        self.add(GPU, f"{SWITCH}/0000:02:00.0", 0x030200, "nvidia", group=3, vendor=0x10DE)
        self.set_bar1(64 << 30)
        self.add(SSD, f"{SWITCH}/{SSD_PORT}", 0x010802, "vfio-pci", group=4)
        self.set_acs(0x1D)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def device(self, address):
        return self.root / "sys/bus/pci/devices" / address

    def add(self, address, parent, pci_class, driver, group, vendor=0x8086, node=0):
        home = f"sys/devices/{parent}/{address}"
        self.write(f"{home}/class", f"{pci_class:#08x}")
        self.write(f"{home}/vendor", f"{vendor:#06x}")
        self.write(f"{home}/numa_node", node)
        self.write(f"{home}/driver_override", "(null)")
        self.write(f"{home}/resource0")
        self.write(f"sys/kernel/iommu_groups/{group}/type", "identity")
        self.link(f"sys/kernel/iommu_groups/{group}/devices/{address}", home)
        self.link(f"{home}/iommu_group", f"sys/kernel/iommu_groups/{group}")
        self.link(self.device(address), home)
        self.set_driver(address, driver)

    def set_driver(self, address, driver):
        self.link(self.device(address) / "driver", f"sys/bus/pci/drivers/{driver}")

    def set_bar1(self, size):
        lines = [
            f"{start:#018x} {start + n - 1:#018x} 0x0"
            for start, n in ((4096, 4096), (1 << 40, size))
        ]
        self.write(self.device(GPU) / "resource", "\n".join(lines))

    def set_acs(self, control, readable=4096):
        path = self.root / "sys/devices" / SWITCH / SSD_PORT / "config"
        path.write_bytes(port_config(control)[:readable])

    def snapshot(self):
        return {
            path: path.read_bytes()
            for path in self.root.rglob("*")
            if path.is_file() and not path.is_symlink()
        }

    def gpunvme(self, *args, prefix=(), **env):
        env = os.environ | {"GPUNVME_SYSROOT": str(self.root), **env}
        return run(*prefix, BUILD / "bin/gpunvme", *args, check=False, env=env)
