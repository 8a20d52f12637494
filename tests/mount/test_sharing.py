"""Devices that two hosts can reach, as two loop devices on one image; and damaged device ends."""

import errno
import json
import os
import socket

import pytest
from lib.probes import crc32c
from support import loop_device, opened
from volume import BUILD, FSCK, KIB, MIB, MKFS, MOUNT, run, wait_until


@pytest.fixture
def image(make_volume):
    volume = make_volume().format("-L", "shared", size="32M").mount()
    (volume / "f").write_bytes(b"old")
    volume.unmount()
    return volume


@pytest.fixture
def hosts(needs_root, image, make_volume):
    path = image.members[0]
    with loop_device(path, 32 * MIB) as near, loop_device(path, 32 * MIB) as far:
        pair = [make_volume(devices=[device], fsck=False) for device in (near, far)]
        yield pair
        for volume in pair:
            volume.close()


def info(device):
    return json.loads(run(BUILD / "bin/gpunvme", "info", "--json", device).stdout)[0]


def lengthen_beat(device):
    """A watch of its owner then takes five minutes, which is longer than a command is given."""
    with open(device, "r+b", buffering=0) as file:
        record = bytearray(os.pread(file.fileno(), 512, 8 * KIB))
        record[64:68] = (60_000).to_bytes(4, "little")
        record[8:12] = crc32c(record[12:]).to_bytes(4, "little")
        os.pwrite(file.fileno(), record, 8 * KIB)
        os.fsync(file.fileno())


def expect_refusal(owner, *command):
    result = run(*command, check=False)
    assert result.returncode != 0
    assert f"(process {owner.pid}) on host {socket.gethostname()}" in result.stderr
    return result.stderr


def test_a_second_host_is_refused_until_the_first_unmounts(hosts):
    near, far = hosts
    near.mount()
    expect_refusal(near, MOUNT, far.source, far.path)
    expect_refusal(near, MOUNT, far.source, far.path, "-o", "ro")
    expect_refusal(near, MKFS, "-f", far.source)
    (near / "f").write_bytes(b"new")
    near.unmount()
    assert (far.mount() / "f").read_bytes() == b"new"


def test_a_remount_for_writing_takes_the_volume_as_a_mount_does(hosts):
    near, far = hosts
    near.mount("ro")
    run(MOUNT, near.source, near.path, "-o", "remount,rw")
    (near / "f").write_bytes(b"new")
    expect_refusal(near, MOUNT, far.source, far.path)
    near.unmount()
    near.mount("ro")
    far.mount()
    assert run(MOUNT, near.source, near.path, "-o", "remount,rw", check=False).returncode == 32
    assert (far / "f").read_bytes() == b"new"
    (far / "f").write_bytes(b"still theirs")
    run("sync", far / "f")


def test_a_container_with_its_own_device_node_does_not_wait_for_a_killed_one(hosts, scratch):
    """The end of a container kills its daemon. Its node stays, so the next can't reuse that."""
    near, _ = hosts
    script = """
        hostname "$1"; cp -a "$2" "$1"
        "$3" "$1" "$4"; echo "$1" >>"$4/f"; sync "$4/f"; cat "$4/f"
    """
    container = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]
    run(*container, script, "sh", "first", near.source, MOUNT, near.path, cwd=scratch)
    lengthen_beat(near.members[0])
    result = run(*container, script, "sh", "second", near.source, MOUNT, near.path, cwd=scratch)
    assert result.stdout == "oldfirst\nsecond\n"


def test_a_read_only_mount_fails_once_another_host_writes_and_so_does_its_page_cache(hosts):
    near, far = hosts
    near.mount("ro")
    with opened(near / "f", os.O_RDONLY) as fd:
        assert os.pread(fd, 3, 0) == b"old"
        (far.mount() / "f").write_bytes(b"new")

        def fails(call):
            try:
                call()
            except OSError as error:
                return error.errno == errno.EIO
            return False

        wait_until(lambda: fails(lambda: os.pread(fd, 3, 0)), "the cached page is dropped")
        wait_until(lambda: fails((near / "f").stat), "the cached attributes are dropped")
    assert f"(process {far.pid})" in near.log


def test_a_reader_elsewhere_has_failed_when_the_image_is_mounted_for_writing(hosts, image):
    near, _ = hosts
    with opened(near.mount("ro") / "f", os.O_RDONLY | os.O_DIRECT) as fd:
        assert os.pread(fd, 3, 0) == b"old"
        (image.mount() / "f").write_bytes(b"new")
        with pytest.raises(OSError, match="Input/output"):
            os.pread(fd, 3, 0)


def test_a_stopped_daemon_that_was_replaced_writes_nothing(hosts, image):
    near, far = hosts
    near.mount("commit=1000")
    (near / "unsynced").write_bytes(b"x" * 100_000)
    with near.stopped():
        (far.mount() / "theirs").write_bytes(b"y" * MIB)
        far.unmount()
        before = image.members[0].read_bytes()
    with pytest.raises(OSError, match="Input/output"):
        (near / "more").write_bytes(b"z")
    near.daemon.terminate()
    near.wait(32)
    assert image.members[0].read_bytes() == before


def test_a_mounted_image_is_refused_through_a_loop_device(hosts, image):
    near, _ = hosts
    image.mount()
    assert "--take-over" in expect_refusal(image, MOUNT, near.source, near.path)
    image.kill()
    assert (near.mount() / "f").read_bytes() == b"old"


def test_after_a_take_over_the_old_owner_of_an_image_fails(hosts, image):
    near, _ = hosts
    (image.mount() / "f").write_bytes(b"new")
    run("sync", image / "f")
    run(FSCK, "-y", "--take-over", near.source)
    with pytest.raises(OSError, match="Input/output"):
        (image / "f").write_bytes(b"too late")
    assert (near.mount() / "f").read_bytes() == b"new"


def test_a_copy_of_a_mounted_image_is_checked_through_a_loop_device(needs_root, image, scratch):
    image.mount()
    run("cp", image.members[0], scratch / "copy")
    with loop_device(scratch / "copy", 32 * MIB) as device:
        assert "clean" in run(FSCK, device).stdout


def test_a_copy_of_a_mounted_image_mounts(image, make_volume):
    copy = make_volume()
    image.mount()
    run("cp", image.members[0], copy.members[0])
    assert (copy.mount() / "f").read_bytes() == b"old"


def test_info_says_what_a_device_is_and_who_has_it(make_volume):
    volume = make_volume(members=2, meta=True).format("-L", "models", size="32M").mount()
    second, meta = info(volume.members[1]), info(volume.meta)
    assert (second["label"], second["format"], second["members"]) == ("models", 2, 2)
    assert (second["role"], second["member"], meta["role"]) == ("member", 2, "metadata")
    assert second["uuid"] == meta["uuid"] and len(meta["uuid"]) == 36
    assert (second["owner_pid"], second["owner_host"]) == (volume.pid, socket.gethostname())
    volume.unmount()
    assert not info(volume.members[1])["in_use"]
    volume.mount().kill()
    assert not info(volume.meta)["in_use"]


def test_an_inode_number_is_not_used_again_after_a_kill(image):
    (image.mount("commit=1000") / "lost").touch()
    lost = (image / "lost").stat().st_ino
    image.kill()
    (image.mount() / "next").touch()
    assert (image / "next").stat().st_ino > lost


def wipe_first_mib(path):
    with open(path, "r+b") as file:
        file.write(bytes(MIB))


def test_fsck_restores_a_zeroed_first_mib(image):
    wipe_first_mib(image.members[0])
    assert "fsck.gpunvme -y" in run(MOUNT, image.source, image.path, check=False).stderr
    assert "holds a gpunvme volume" in run(MKFS, image.source, check=False).stderr
    assert run(FSCK, "-y", image.source, check=False).returncode == 1
    assert (image.mount() / "f").read_bytes() == b"old"


def test_fsck_is_told_the_size_of_a_device_that_is_larger_than_its_part(make_volume):
    volume = make_volume(meta=True)
    volume.meta.write_bytes(bytes(40 * MIB))
    (volume.format(size="16M").mount() / "f").write_bytes(b"old")
    volume.unmount()
    with open(volume.members[0], "ab") as file:
        file.write(b"x" * MIB)
    for device in volume.devices:
        wipe_first_mib(device)
    for wrong in ([], ["--size=15M"]):
        assert "--size" in run(FSCK, "-y", *wrong, volume.source, check=False).stderr
    assert run(FSCK, "-y", "--size=16M", volume.source, check=False).returncode == 1
    assert (volume.mount() / "f").read_bytes() == b"old"
    assert volume.members[0].read_bytes()[16 * MIB :] == b"x" * MIB


def test_fsck_does_not_bring_back_a_volume_that_was_formatted_over(image):
    device = image.members[0]
    wipe_first_mib(device)
    run("mkswap", device)
    before = device.read_bytes()
    assert "now holds the signature of swap" in run(FSCK, "-y", device, check=False).stderr
    assert device.read_bytes() == before
    run(MKFS, "-f", "-K", "--size", "48M", device)
    os.truncate(device, 32 * MIB)
    wipe_first_mib(device)
    assert "not a gpunvme volume" in run(FSCK, "-y", device, check=False).stderr
    run(MKFS, device)


@pytest.mark.parametrize("cut_bytes", [4 * KIB, MIB + 100])
def test_an_image_that_was_cut_short_is_read_and_repaired(image, cut_bytes):
    os.truncate(image.members[0], 32 * MIB - cut_bytes)
    assert (image.mount("ro") / "f").read_bytes() == b"old"
    image.unmount()
    assert "shorter" in run(FSCK, image.source, check=False).stdout
    assert run(FSCK, "-y", image.source, check=False).returncode == 1
    assert image.members[0].stat().st_size == 32 * MIB
    assert (image.mount() / "f").read_bytes() == b"old"
