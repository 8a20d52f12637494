"""resize.gpunvme, on volumes that are mounted and in use, and on those that are not."""

import errno
import os
import threading

import pytest
from probes import BLOCK, GPUNVME, WRITING, crc32c, held, store
from volume import FSCK, GIB, MIB, MOUNT, RESIZE, run


@pytest.mark.parametrize("members", [1, 3])
def test_a_volume_grows_with_its_members_and_keeps_its_files(members, make_volume):
    volume = make_volume(members=members).format(size="32M").mount()
    data = store(volume / "old", 10 * MIB)
    assert run(RESIZE, volume.source).stdout.startswith("still")
    volume.unmount()

    for member in volume.members:
        assert run(RESIZE, *volume.devices).stdout.startswith("still")
        os.truncate(member, 2 * GIB)
    assert run(RESIZE, volume.source).stdout.startswith("grew")
    volume.mount()
    assert volume.free_bytes() > members * 1.9 * GIB
    new = store(volume / "new", 120 * MIB, 1)
    volume.remount()
    assert (volume / "old").read_bytes() == data and (volume / "new").read_bytes() == new


@pytest.mark.parametrize("args", [[], ["--size", "1G"], ["missing"], ["noise"]])
def test_resize_refuses_bad_input_and_changes_nothing(args, scratch):
    data = store(scratch / "noise", 20 * MIB)
    result = run(RESIZE, *args, cwd=scratch, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert (scratch / "noise").read_bytes() == data


def fill(path):
    with open(path, "wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(MIB))
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize("members, meta", [(1, False), (3, False), (2, True)])
def test_a_full_volume_grows_while_mounted_and_a_kill_keeps_that(members, meta, make_volume):
    volume = make_volume(members=members, meta=meta).format(size="16M").mount("commit=3600")
    # Within a group of blocks; into more groups; and past one page of their summary.
    for size in (24 * MIB, GIB, 300 * GIB):
        if size < 2 * GIB:
            fill(volume / f"filler{size}")
        for member in volume.members:
            os.truncate(member, size)
        assert run(RESIZE, volume.path).stdout.startswith("grew")
        data = store(volume / f"new{size}", 5 * MIB, size % 251)
    assert volume.free_bytes() > members * 298 * GIB
    assert run(GPUNVME, "scrub", volume.path).stdout.startswith("clean")
    run("sync", volume / f"new{size}")
    blocks = os.statvfs(volume.path).f_blocks
    volume.kill()
    volume.check()
    for member in volume.members:  # the copy of each header has moved to the new end
        with open(member, "r+b") as file:
            file.write(bytes(MIB))
    assert run(FSCK, "-y", *volume.devices, check=False).returncode == 1
    assert os.statvfs(volume.mount().path).f_blocks == blocks
    assert (volume / f"new{size}").read_bytes() == data


def test_clients_keep_their_path_and_views_through_growth_and_a_new_label(path, mounted, start):
    data = store(mounted / "file", MIB)
    viewer, late, writer = (start(mounted / "file", **WRITING) for _ in range(3))
    assert viewer("view")[:2] == [0, path] and late("read", 0, MIB)[0] == MIB
    with open(mounted / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, mounted.free_bytes() - 16 * MIB)
    results, done = [], threading.Event()

    def write():
        while not done.is_set():
            results.append(writer("write", MIB, 32 * BLOCK, "shared"))

    thread = threading.Thread(target=write)
    thread.start()
    try:
        for size in (300 * MIB, GIB + MIB, 3 * GIB):
            os.truncate(mounted.image, size)
            assert run(RESIZE, mounted.path).stdout.startswith("grew")
            run(GPUNVME, "label", size, mounted.path)
    finally:
        done.set()
        thread.join()
    assert results and all(result == [32 * BLOCK] for result in results)
    assert late("view")[:2] == [0, path]  # its first kernel's probe meets the new labels
    for client in (viewer, late):
        assert client("kernel", 0, 9 * BLOCK) == [0, crc32c(data[: 9 * BLOCK])]
    for offset in range(4 * MIB, 28 * MIB, 4 * MIB):  # more than there was room for
        assert writer("write", offset, 4 * MIB, "shared") == [4 * MIB]
    written = (mounted / "file").read_bytes()[-BLOCK:]
    assert writer("read", 28 * MIB - BLOCK, BLOCK) == [BLOCK, crc32c(written)] and any(written)
    assert held(mounted.path)["stats"]["volume"]["errors"] == 0


def test_a_mounted_block_device_grows(needs_root, make_volume, scratch):
    run("truncate", "-s", "16M", scratch / "disk")
    device = run("losetup", "--find", "--show", scratch / "disk").stdout.strip()
    try:
        volume = make_volume(devices=[device], fsck=False).format(size=None).mount()
        os.truncate(scratch / "disk", 64 * MIB)
        run("losetup", "--set-capacity", device)
        assert run(RESIZE, device).stdout.startswith("grew")
        data = store(volume / "file", 30 * MIB)
        assert (volume.remount() / "file").read_bytes() == data
        volume.unmount()
        volume.check()
    finally:
        run("losetup", "--detach", device)


def test_a_member_from_before_the_growth_is_refused_by_name(make_volume, scratch):
    volume = make_volume(members=2, meta=True, fsck=False).format(size="16M").mount()
    run("cp", volume.members[1], scratch / "old")
    for member in volume.members:
        os.truncate(member, 32 * MIB)
    run(RESIZE, volume.path)
    volume.unmount()
    (scratch / "old").replace(volume.members[1])
    assert (
        "member1.img: does not match" in run(MOUNT, volume.source, volume.path, check=False).stderr
    )


def test_a_read_only_mount_does_not_grow(make_volume):
    volume = make_volume().format(size="16M").mount("ro")
    os.truncate(volume.members[0], 32 * MIB)
    refusal = run(RESIZE, volume.path, check=False)
    assert refusal.returncode == 1 and "read-only" in refusal.stderr
