"""mkfs, mount and fsck on emulated SSDs, named by PCI address."""

import errno
import mmap
import os
import random

import pytest
from volume import MIB, program, run, wait_until

DATA = random.Random(1).randbytes(5 * MIB + 17)


def store(path):
    with path.open("wb") as file:
        file.write(DATA)
        file.flush()
        os.fsync(file.fileno())


@pytest.fixture
def ssd(make_ssd):
    return make_ssd()


@pytest.fixture
def volume(ssd, make_volume):
    return make_volume(devices=[ssd.address]).format(size=None).mount()


def test_a_stripe_of_unlike_ssds_keeps_its_files_and_its_images_mount_too(make_ssd, make_volume):
    ssds = [make_ssd(depth_limit=2, mdts=1, nqueues=1), make_ssd(lba_shift=12, dstrd=4, reorder=1)]
    volume = make_volume(devices=[ssd.address for ssd in ssds]).format(size=None).mount()
    store(volume / "file")
    assert (volume.remount() / "file").read_bytes() == DATA
    volume.unmount()
    for ssd in ssds:
        assert ssd.written_bytes > 2 * MIB
        assert ssd.flushes > 0
        assert (ssd.shutdowns, ssd.bus_master) == (ssd.enables, 0)
    volume.members = [ssd.image for ssd in ssds]
    assert (volume.mount() / "file").read_bytes() == DATA


def test_a_fatal_status_with_an_empty_cache_loses_nothing(ssd, volume):
    enables = ssd.enables
    ssd.fatal = 1
    store(volume / "file")
    assert ssd.enables == enables + 1
    assert (volume.remount() / "file").read_bytes() == DATA


def test_fsync_fails_for_writes_that_were_in_a_crashed_ssds_cache(ssd, volume):
    store(volume / "kept")
    volume.remount("commit=3600")
    before = ssd.written_bytes
    with open(os.open(volume / "lost", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
        aligned = mmap.mmap(-1, len(DATA))  # or the daemon would keep it in its buffer
        aligned.write(DATA)
        file.write(aligned)
        assert (volume / "lost").read_bytes() == DATA
        wait_until(lambda: ssd.written_bytes - before >= 4 * MIB, "the SSD has the writes")
        ssd.fatal = 1
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            os.fsync(file.fileno())
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        store(volume / "later")
    run("fusermount3", "-u", volume.path)
    volume.wait(status=32)
    assert (volume.mount() / "kept").read_bytes() == DATA
    assert not (volume / "lost").exists()


def test_checksums_catch_dma_that_went_elsewhere(ssd, volume):
    store(volume / "file")
    volume.remount()
    with (volume / "file").open("rb", buffering=0) as file:
        assert file.read(4096) == DATA[:4096]
        ssd.misdirect_dma = 1
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            os.pread(file.fileno(), 4096, 5 * MIB)
        ssd.misdirect_dma = 0


def test_a_pulled_ssd_gives_errors_and_keeps_what_was_synced(ssd, volume):
    store(volume / "kept")
    ssd.pulled = 1
    with pytest.raises(OSError, match="Input/output|Read-only|No such device"):
        store(volume / "lost")
    run("fusermount3", "-u", volume.path)
    volume.wait(status=32)
    ssd.pulled = 0
    assert (volume.mount() / "kept").read_bytes() == DATA


def test_mkfs_refuses_a_namespace_with_metadata_and_writes_nothing(make_ssd):
    ssd = make_ssd(metadata_bytes=8)
    result = run(program("tests/ssd/mkfs.gpunvme"), "-f", ssd.address, check=False)
    assert result.returncode != 0
    assert f"{ssd.address}: its namespace has 8 bytes of metadata" in result.stderr
    assert ssd.writes == 0


def test_one_controller_in_two_spellings_is_named_twice(ssd):
    short = ssd.address.removeprefix("0000:")
    result = run(program("tests/ssd/mkfs.gpunvme"), "-f", ssd.address, short, check=False)
    assert result.returncode != 0
    assert f"{ssd.address} and {short} are the same device" in result.stderr
    assert ssd.enables == 0


def test_one_namespace_behind_two_addresses_is_named_twice(make_ssd, make_volume):
    ports = [make_ssd(shared_namespace=1), make_ssd(shared_namespace=1)]
    one, two = (port.address for port in ports)
    volume = make_volume(devices=[one], fsck=False)
    for command in (
        [program("tests/ssd/mkfs.gpunvme"), "-f", one, two],
        [program("tests/ssd/mount.gpunvme"), f"{one},{two}", volume.path],
    ):
        result = run(*command, check=False)
        assert result.returncode != 0
        assert f"{one} and {two} lead to the same namespace" in result.stderr
    assert [port.writes for port in ports] == [0, 0]


@pytest.mark.parametrize("other", [{"serial": 2}, {"nsid": 2}])
def test_shared_namespaces_that_differ_make_a_stripe(other, make_ssd, make_volume):
    ssds = [make_ssd(shared_namespace=1), make_ssd(shared_namespace=1, **other)]
    volume = make_volume(devices=[ssd.address for ssd in ssds]).format(size=None).mount()
    store(volume / "file")
    assert (volume.remount() / "file").read_bytes() == DATA


def test_mkfs_refuses_a_namespace_that_is_mounted_through_another_address(make_ssd, make_volume):
    mounted, other = make_ssd(shared_namespace=1), make_ssd(shared_namespace=1)
    volume = make_volume(devices=[mounted.address]).format(size=None).mount()
    mkfs = [program("tests/ssd/mkfs.gpunvme"), "-f", other.address]
    result = run(*mkfs, check=False)
    assert result.returncode != 0 and other.writes == 0
    assert "in use through another controller" in result.stderr and mounted.address in result.stderr
    volume.unmount()
    run(*mkfs)


def test_the_daemon_commits_and_ends_when_the_kernel_wants_the_ssd_back(ssd, volume):
    volume.remount("commit=3600")
    (volume / "file").write_bytes(DATA)
    ssd.wanted_back = 1
    volume.wait()
    assert f"{ssd.address}: the kernel wants it back" in volume.log
    assert (ssd.shutdowns, ssd.decoding) == (ssd.enables, 0)
    assert (volume.mount() / "file").read_bytes() == DATA


def test_mkfs_and_the_daemon_tell_of_critical_warnings(make_ssd, make_volume):
    ssd = make_ssd(critical_warning=4, checkup_ms=20)
    result = run(program("tests/ssd/mkfs.gpunvme"), "-f", ssd.address)
    assert f"mkfs.gpunvme: {ssd.address}: SMART critical warning 0x04" in result.stderr
    volume = make_volume(devices=[ssd.address]).mount()
    ssd.critical_warning = 1
    wait_until(lambda: "warning 0x01: its spare blocks" in volume.log, "the daemon logs it")
