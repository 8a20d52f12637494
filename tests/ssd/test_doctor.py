"""gpunvme doctor, on a made-up machine."""

import json
import os
import shutil

import pytest
from volume import BUILD, run

from ssd.machine import GPU, SSD, SSD_PORT, SWITCH

# What the made-up machine decides. The other checks describe the one that runs the test.
MADE_UP = set(
    "fuse iommu doorbells privileges bar1 iommu-mode vfio group acs topology gpu ssd".split()
)


def examine(machine, *args, status=0, **kwargs):
    result = machine.gpunvme("doctor", "--json", *args, **kwargs)
    assert result.returncode == status, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["ok"] == (status == 0)
    for check in report["checks"]:
        assert bool(check["fix"]) == (check["status"] != "ok"), check
    return report


def finding(report, name):
    (check,) = (check for check in report["checks"] if check["check"] == name)
    return check


def problems(report):
    return [c for c in report["checks"] if c["check"] in MADE_UP and c["status"] != "ok"]


def test_a_ready_machine_has_no_problem(machine):
    report = examine(machine)
    assert problems(report) == []
    assert "64 GiB" in finding(report, "bar1")["detail"]
    assert f"shares a host bridge with GPU {GPU}" in finding(report, "topology")["detail"]
    assert report["checks"][-1]["check"] == "read"
    assert report["path"] == "local"


def move_gpu_to_another_socket(machine):
    machine.add(GPU, "pci0000:80/0000:80:01.0", 0x030200, "nvidia", 3, vendor=0x10DE, node=1)
    machine.set_bar1(64 << 30)


FAULTS = {
    "no fuse": (lambda m: (m.root / "dev/fuse").unlink(), "fuse", "modprobe fuse"),
    "no iommu": (lambda m: shutil.rmtree(m.root / "sys/class"), "iommu", "intel_iommu=on"),
    "strict": (lambda m: m.write("proc/cmdline", "ro"), "doorbells", "iomem=relaxed"),
    "lockdown": (
        lambda m: m.write("sys/kernel/security/lockdown", "none [integrity]"),
        "doorbells",
        "Secure Boot",
    ),
    "small bar": (lambda m: m.set_bar1(256 << 20), "bar1", "Resizable BAR"),
    "translated": (
        lambda m: m.write("sys/kernel/iommu_groups/3/type", "DMA-FQ"),
        "iommu-mode",
        "iommu=pt",
    ),
    "not bound": (lambda m: m.set_driver(SSD, "nvme"), "vfio", f"gpunvme bind {SSD}"),
    "no node": (lambda m: (m.root / "dev/vfio/4").unlink(), "vfio", "--owner"),
    "no group": (lambda m: (m.device(SSD) / "iommu_group").unlink(), "vfio", "VT-d"),
    "shared group": (
        lambda m: m.add("0000:04:00.1", f"{SWITCH}/{SSD_PORT}", 0x020000, "igb", group=4),
        "group",
        "a group of its own",
    ),
    "acs off": (lambda m: m.set_acs(0x01), "acs", "turn ACS on"),
    "acs hidden": (lambda m: m.set_acs(0x1D, readable=64), "acs", "as root"),
    "far gpu": (move_gpu_to_another_socket, "topology", "move the SSD"),
    "no gpu": (lambda m: m.device(GPU).unlink(), "gpu", "fit one"),
    "no ssd": (lambda m: m.device(SSD).unlink(), "ssd", "image file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_alone_and_with_its_fix(machine, fault):
    cause, name, fix = FAULTS[fault]
    cause(machine)
    (problem,) = problems(examine(machine))
    assert problem["check"] == name
    assert fix in problem["fix"]


def test_a_kernel_without_strict_devmem_needs_no_argument(machine):
    machine.write("proc/cmdline", "ro")
    machine.write("proc/sys/kernel/osrelease", "6.8.0")
    machine.write("boot/config-6.8.0", "# CONFIG_IO_STRICT_DEVMEM is not set")
    assert problems(examine(machine)) == []


def test_an_ordinary_user_hears_of_privileges_and_locked_memory(machine):
    machine.write("proc/driver/nvidia/params", 'RegistryDwords: ""')
    prefix = ["prlimit", "--memlock=65536"]
    if os.geteuid() == 0:
        prefix += ["setpriv", "--bounding-set=-sys_admin,-ipc_lock", "--inh-caps=-all"]
    report = examine(machine, prefix=prefix)
    assert "PeerMappingOverride=1" in finding(report, "privileges")["fix"]
    assert "64 KiB" in finding(report, "memlock")["detail"]
    assert "ulimit -l" in finding(report, "memlock")["fix"]


def test_with_a_cuda_driver_it_names_the_version_and_the_path_of_kernels(machine):
    report = examine(machine, LD_LIBRARY_PATH=str(BUILD / "simt"))
    assert "for CUDA 13." in finding(report, "cuda-driver")["detail"]
    assert report["gpu_path"] == "local"


def test_a_machine_with_nothing_still_reads_and_says_what_to_do(machine, scratch):
    shutil.rmtree(machine.root)
    result = machine.gpunvme("doctor", scratch)
    assert result.returncode == 0
    assert "every byte is right" in result.stdout
    assert result.stdout.count("fix: ") == result.stdout.count("\nlimit ") + 1 >= 6
    assert list(scratch.iterdir()) == []


def test_the_sample_is_whole_though_random_bytes_come_a_few_at_a_time(machine, scratch):
    source = "long getrandom(char *buf, long n) { return n < 1000 ? n : 1000; }"
    run("cc", "-shared", "-o", scratch / "short.so", "-xc", "-", input=source)
    report = examine(machine, scratch, LD_PRELOAD=str(scratch / "short.so"))
    assert ": 1 MiB came through" in finding(report, "read")["detail"]


def test_it_reads_on_a_mount_and_leaves_nothing_there(machine, volume):
    assert examine(machine, volume.path)["path"] == "proxy"
    assert list(volume.path.iterdir()) == []


def test_it_fails_when_the_ssd_does(machine, make_ssd, make_volume):
    ssd = make_ssd()
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    (volume / "file").write_bytes(os.urandom(100_000))
    run("sync", volume / "file")  # or the commit could meet the failing SSD
    assert examine(machine, volume / "file")["path"] == "direct"
    ssd.bad_nlbas = 1 << 40
    assert finding(examine(machine, volume / "file", status=1), "read")["status"] == "fail"
    ssd.bad_nlbas = 0


@pytest.mark.parametrize(
    "args, named",
    [(["--json=yes", "-j"], "--json=yes"), (["--json", "-xy"], "-x"), (["-x", "a"], "-x")],
)
def test_a_wrong_option_is_named_as_it_was_typed(machine, args, named):
    result = machine.gpunvme("doctor", *args)
    assert result.returncode == 2 and f" {named}: unknown option" in result.stderr


@pytest.mark.parametrize("kind", ["missing", "empty", "fifo"])
def test_a_path_that_cannot_be_read_fails_and_its_name_stays_text(machine, scratch, kind):
    path = scratch / os.fsdecode(b'a"\n\x1b\xff')
    {"missing": str, "empty": lambda p: p.touch(), "fifo": os.mkfifo}[kind](path)
    assert r'a"\x0a\x1b\xff' in finding(examine(machine, path, status=1), "read")["detail"]
