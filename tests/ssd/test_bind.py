"""What bind and unbind refuse, on a made-up machine. The guest's tests move real drivers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ssd.machine import GPU, SSD, SSD_PORT, SWITCH


@pytest.fixture(autouse=True)
def on_the_kernels_driver(machine):
    machine.set_driver(SSD, "nvme")
    machine.write(machine.device(SSD) / "nvme/nvme0/nvme7c0n1/size")  # a path of nvme7n1
    machine.write("dev/nvme7n1")


def hold(machine, node):
    machine.write("proc/42/comm", "postgres")
    (machine.root / "proc/42/fd").mkdir()
    (machine.root / "proc/42/fd/3").symlink_to(node)


def export(machine):
    machine.link("dev/disk/by-id/ssd", "dev/nvme7n1")
    namespace = "sys/kernel/config/nvmet/subsystems/s/namespaces/1"
    machine.write(f"{namespace}/device_path", "/dev/disk/by-id/ssd")


REFUSALS = {
    "no address": (None, [], "name 1 to"),
    "not an address": (None, ["/dev/nvme0n1"], "not a PCI address"),
    "no device": (None, [SSD, "77:00.0"], "0000:77:00.0: no such PCI device"),
    "not nvme": (None, [GPU], "not an NVMe controller"),
    "no user": (None, ["--owner", "no such one", SSD], "no such user"),
    "no iommu": (lambda m: (m.device(SSD) / "iommu_group").unlink(), [SSD], "no IOMMU"),
    "shared group": (
        lambda m: m.add("0000:04:00.1", f"{SWITCH}/{SSD_PORT}", 0x020000, "igb", group=4),
        [SSD],
        "0000:04:00.1 in it is bound to igb",
    ),
    "open": (lambda m: hold(m, "/dev/nvme7n1p2"), [SSD], "42 (postgres) has /dev/nvme7n1p2 open"),
    "passthrough": (lambda m: hold(m, "/dev/ng7n1"), [SSD], "has /dev/ng7n1 open"),
    "controller": (lambda m: hold(m, "/dev/nvme0"), [SSD], "has /dev/nvme0 open"),
    "loop": (
        lambda m: m.write("sys/block/loop3/loop/backing_file", "/dev/nvme7n1p1"),
        [SSD],
        "loop3/loop/backing_file names /dev/nvme7n1p1",
    ),
    "exported": (export, [SSD], "device_path names /dev/disk/by-id/ssd"),
    "sr-iov": (lambda m: m.write(m.device(SSD) / "sriov_numvfs", 2), [SSD], "virtual functions"),
    "no node": (lambda m: (m.root / "dev/nvme7n1").unlink(), [SSD], "cannot tell whether"),
    "other driver": (lambda m: m.set_driver(SSD, "uio_pci_generic"), [SSD], "uio_pci_generic"),
    "no module": (
        lambda m: (m.root / "sys/bus/pci/drivers/vfio-pci").rename(m.root / "gone"),
        [SSD],
        "modprobe vfio-pci",
    ),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_says_why_and_changes_nothing(machine, refusal):
    cause, args, words = REFUSALS[refusal]
    if cause:
        cause(machine)
    before = machine.snapshot()
    result = machine.gpunvme("bind", *args)
    assert result.returncode != 0
    assert words in result.stderr
    assert machine.snapshot() == before


def test_a_controller_that_vfio_does_not_take_is_given_back(machine):
    hold(machine, "/dev/nvme7n10")  # none of these is a reason to refuse
    machine.write("sys/block/loop3/loop/backing_file", "/srv/nvme7n1")
    machine.write(machine.device(SSD) / "sriov_numvfs", 0)
    result = machine.gpunvme("bind", SSD)
    assert result.returncode == 1
    assert "vfio-pci did not take it" in result.stderr
    assert (machine.device(SSD) / "driver_override").read_text() == "\n"
    assert (machine.root / "sys/bus/pci/drivers_probe").read_text() == f"{SSD}\n"


def test_a_controller_that_is_already_there_is_left_alone(machine):
    before = machine.snapshot()
    result = machine.gpunvme("unbind", "04:00.0")
    assert (result.returncode, result.stdout) == (0, f"{SSD}: bound to nvme\n")
    assert machine.snapshot() == before


def test_a_disk_that_is_opened_while_bind_waits_for_another_stays(machine):
    other = "0000:05:00.0"
    machine.add(other, f"{SWITCH}/0000:02:02.0", 0x010802, "nvme", group=5)
    machine.write(machine.device(other) / "nvme/nvme1/nvme1n1/size")
    machine.write("dev/nvme1n1")
    hold(machine, "/dev/nvme1n1")
    process = machine.root / "proc/42"
    (process / "comm").unlink()
    os.mkfifo(process / "comm")  # bind reads it once it has passed the first disk
    with ThreadPoolExecutor() as pool:
        bind = pool.submit(machine.gpunvme, "bind", SSD, other)
        with (process / "comm").open("w"):
            (process / "comm").unlink()
            machine.link("proc/42/fd/3", "/dev/nvme7n1")
    assert "has /dev/nvme7n1 open" in bind.result().stderr
    assert (machine.root / "sys/bus/pci/drivers/nvme/unbind").read_text() == "\n"
