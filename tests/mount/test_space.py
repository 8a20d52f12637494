"""Devices, and the space on them."""

import errno
import itertools
import mmap
import os

import pytest
from support import (
    allocated,
    assert_refused,
    fails_with,
    loop_device,
    opened,
    pattern,
    run_model,
    sync,
)
from volume import GIB, KIB, MIB, MOUNT, wait_until


def test_statfs_follows_the_files(volume):
    before = os.statvfs(volume.path)
    assert before.f_frsize == 4096
    assert 230 * MIB < before.f_bavail * 4096 <= before.f_blocks * 4096 <= 256 * MIB
    (volume / "f").write_bytes(pattern(10 * MIB))
    sync(volume / "f")
    after = os.statvfs(volume.path)
    assert 10 * MIB <= (before.f_bfree - after.f_bfree) * 4096 < 11 * MIB
    assert after.f_files - after.f_ffree == before.f_files - before.f_ffree + 1


def test_a_full_volume_refuses_writes_and_gives_all_its_space_back(make_volume):
    volume = make_volume().format(size="32M").mount()
    free = volume.free_bytes()
    data, written = pattern(32 * MIB), 0
    with opened(volume / "large") as fd:
        with fails_with(errno.ENOSPC):
            while True:
                written += os.write(fd, data[written : written + 300_000])
        os.fsync(fd)
    assert written > free - 2 * MIB
    with fails_with(errno.ENOSPC):
        for i in itertools.count():
            os.symlink("t" * 2000, volume / f"link{i}")
    assert (volume.remount() / "large").read_bytes() == data[:written]

    os.truncate(volume / "large", written // 2 + 1)
    for path in volume.path.iterdir():
        path.unlink()
    (volume / "again").write_bytes(data[: written - MIB])
    (volume / "again").unlink()
    assert volume.remount().free_bytes() == free


@pytest.mark.parametrize("option, shrinks", [("discard", True), ("nodiscard", False)])
def test_deleting_punches_holes_in_the_image(make_volume, option, shrinks):
    volume = make_volume().format().mount(option)
    (volume / "f").write_bytes(pattern(32 * MIB))
    free = volume.remount().free_bytes()
    (volume / "f").unlink()
    wait_until(lambda: volume.free_bytes() > free + 31 * MIB, "its space is free")
    volume.unmount()
    assert (allocated(volume.members[0]) < 8 * MIB) == shrinks


def test_a_volume_of_8_tib_works(make_volume):
    volume = make_volume().format(size="8T").mount()
    assert volume.free_bytes() > 8100 * GIB
    (volume / "f").write_bytes(pattern(MIB))
    assert (volume.remount() / "f").read_bytes() == pattern(MIB)


@pytest.mark.parametrize("sector_bytes", [512, 4096])
def test_a_block_device_works_and_its_image_is_the_same_volume(
    scratch, make_volume, needs_root, sector_bytes
):
    image = scratch / "disk.img"
    with loop_device(image, 64 * MIB, sector_bytes) as device:
        volume = make_volume(devices=[device], fsck=False).format(size=None).mount()
        run_model(volume, sector_bytes, count=500, remount_every=250)
        (volume / "f").write_bytes(pattern(3 * MIB + 1))
        volume.unmount()
        volume.check()
    assert (make_volume(devices=[image]).mount() / "f").read_bytes() == pattern(3 * MIB + 1)


@pytest.mark.parametrize("meta", [False, True], ids=["plain", "meta"])
def test_data_is_striped_over_members_named_in_any_order(make_volume, meta):
    volume = make_volume(members=3, meta=meta).format("--stripe=64K", size="32M").mount()
    data = pattern(48 * MIB + 5)
    (volume / "f").write_bytes(data)
    volume.members.reverse()
    assert (volume.remount() / "f").read_bytes() == data
    for member in volume.members:
        assert 16 * MIB - 64 * KIB <= allocated(member) < 18 * MIB
    if meta:
        assert allocated(volume.meta) < 2 * MIB
    (volume / "f").unlink()
    run_model(volume, seed=3, count=1000, remount_every=500)


def test_a_missing_or_foreign_device_is_named(make_volume):
    volume = make_volume(members=2, meta=True).format(size="16M")
    meta, first, second = volume.devices
    stranger = make_volume().format(size="16M").source
    for devices, words in [
        ((meta, first), "member 2 of 2 is missing"),
        ((first, second), "metadata device is missing"),
        ((meta, first, stranger), f"{stranger}: belongs to a different volume"),
    ]:
        assert_refused([MOUNT, ",".join(map(str, devices)), volume.path], words, volume.folder)


def test_a_store_through_a_mapping_reports_a_full_volume(make_volume):
    volume = make_volume().format(size="16M").mount()
    with opened(volume / "f") as fd:
        os.ftruncate(fd, 20 * MIB)
        with mmap.mmap(fd, 0) as mapping, fails_with(errno.ENOSPC):
            mapping[:] = pattern(20 * MIB)
            mapping.flush()
