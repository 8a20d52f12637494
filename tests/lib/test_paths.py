"""Runs the Check programs for host calls and for kernels on every path."""

import pytest
from probes import holds_nothing, run_checks, store
from volume import BUILD, wait_until

PEER = {"GNV_SIMT_BAR": "memfd"}
ORDERED = PEER | {"GNV_SIMT_ATTRIBUTE_118": 100}

PROGRAMS = ["host", "write", "batch", "stream", "kernel", "device"]
UNSHRINKABLE = ["gather", "cuda"]  # so they are left out of the variants that run small

pytestmark = pytest.mark.timeout(600)


def check_on_volume(program, volume, path, **kwargs):
    run_checks(program, volume.path, path, **kwargs)
    store(volume / "probe", 1)
    wait_until(lambda: holds_nothing(volume / "probe"), "the daemon holds nothing for clients")


@pytest.mark.parametrize("program", PROGRAMS + UNSHRINKABLE)
def test_local(program, scratch):
    run_checks(program, scratch, "local", shrink=1)


@pytest.mark.parametrize("program", PROGRAMS)
def test_local_on_a_file_system_in_memory(program):
    run_checks(program, "/dev/shm", "local", shrink=64)


def test_local_without_io_uring(scratch):
    run_checks("host", scratch, "local", shrink=64, wrapper=[BUILD / "tests/lib/no_uring"])


@pytest.mark.parametrize("program", PROGRAMS + UNSHRINKABLE)
def test_proxy(program, make_volume):
    check_on_volume(program, make_volume().format(size="4G").mount(), "proxy", shrink=1)


@pytest.mark.parametrize("program", PROGRAMS)
def test_proxy_on_striped_members(program, make_volume):
    volume = make_volume(members=3, meta=True).format("--stripe", "64K").mount()
    check_on_volume(program, volume, "proxy", shrink=64)


@pytest.mark.parametrize(
    "program, path, env",
    [
        ("host", "direct", PEER),
        ("host", "relay", {"GPUNVME_PATH": "relay"}),
        ("write", "direct", PEER),
        ("write", "relay", {"GPUNVME_PATH": "relay"}),
        ("batch", "direct", PEER),
        ("batch", "relay", {"GPUNVME_PATH": "relay"}),
        ("gather", "direct", PEER),
        ("gather", "relay", PEER | {"GPUNVME_PATH": "relay"}),
        ("device", "direct", {}),
        ("device", "direct", PEER),
        ("device", "relay", ORDERED | {"GPUNVME_PATH": "relay"}),
        ("cuda", "direct", PEER),
        ("stream", "direct", PEER),
        ("stream", "relay", {"GPUNVME_PATH": "relay"}),
        ("kernel", "direct", {}),
        ("kernel", "direct", PEER),
        ("kernel", "direct", ORDERED),
        ("kernel", "relay", ORDERED | {"GPUNVME_PATH": "relay"}),
        ("kernel", "direct", PEER | {"GNV_SIMT_REFUSE_IOMEMORY": 1, "GNV_TEST_VIEW_PATH": "relay"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_on_an_ssd(program, path, env, make_ssd, make_volume):
    ssd = make_ssd(size=1 << 30, reorder=1, late_prp=1, nqueues=32)
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    check_on_volume(program, volume, path, **env)
    assert ssd.client_reads + ssd.client_writes > 1000 and ssd.client_queues == 0


@pytest.mark.parametrize("program", PROGRAMS)
def test_direct_on_unlike_striped_ssds_with_metadata_on_io_uring(program, make_ssd, make_volume):
    ssds = [
        make_ssd(depth_limit=2, dstrd=4, mdts=0, lba_shift=12),
        make_ssd(depth_limit=128, dstrd=1, mdts=1, reorder=2),
        make_ssd(depth_limit=1000, dstrd=3, mdts=7, late_prp=1, cqr=0),
    ]
    volume = make_volume(devices=[ssd.address for ssd in ssds], meta=True)
    volume.format("--stripe", "64K").mount()
    check_on_volume(program, volume, "direct", shrink=64, **PEER)
    assert all(ssd.client_reads > 100 for ssd in ssds)
