"""fsck.gpunvme as a user meets it: arguments, exit codes, messages and devices."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from mount.support import assert_refused, loop_device, pattern
from volume import FSCK, MIB, MKFS, as_stored, find_metadata, run

DATA = pattern(3 * MIB)


def fsck(*args, status, **kwargs):
    result = run(FSCK, *args, check=False, **kwargs)
    assert (result.returncode, result.stderr) == (status, ""), result.stdout
    return result.stdout


def flip(image, offsets):
    assert offsets
    with image.open("r+b") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.fixture
def filled(make_volume):
    volume = make_volume(fsck=False).format(size="32M").mount()
    (volume / "models").mkdir()
    (volume / "models/two\nlines.bin").write_bytes(DATA)
    volume.ino = (volume / "models/two\nlines.bin").stat().st_ino
    volume.unmount()
    return volume


@pytest.mark.parametrize(
    "args, status, words",
    [
        ("", 16, "name the volume's devices"),
        ("-x a.img", 16, "-x: unknown option"),
        ("--data -xy a.img", 16, "-x: unknown option"),
        ("--force a.img", 16, "--force: unknown option"),
        ("-n -y a.img", 16, "contradict"),
        ("--recompute-checksums a.img", 16, "add -y"),
        (",".join(["a.img"] * 66), 16, "too many devices"),
        ("-y nothing.img", 8, "nothing.img: No such file"),
        ("-y .", 8, "is a directory"),
        ("-y junk.img", 8, "junk.img: not a gpunvme volume"),
        ("-y a.img", 8, "member 2 of 2 is missing"),
        ("-y a.img,", 8, "name is empty"),
        ("-y a.img ./a.img", 8, "are the same device"),
        ("-y a.img short.img", 4, "short.img: is shorter than its header"),
        ("--take-over a.img", 16, "add -y"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_one_line_and_changes_nothing(scratch, args, status, words):
    run(MKFS, "--size=16M", "a.img", "short.img", cwd=scratch)
    os.truncate(scratch / "short.img", MIB // 2)
    (scratch / "junk.img").write_bytes(DATA)
    assert_refused([FSCK, *args.split()], words, scratch, cwd=scratch)
    assert run(FSCK, *args.split(), check=False, cwd=scratch).returncode == status


def test_a_mounted_volume_is_refused(volume):
    result = run(FSCK, "-y", volume.source, check=False)
    assert result.returncode == 8
    assert "already mounted" in result.stderr


def test_devices_may_be_parted_by_spaces_or_commas(scratch):
    (scratch / "b,c").touch()
    run(MKFS, "--size=16M", "--meta=m", "a", "b,c", "d", cwd=scratch)
    assert fsck("-a", "d,m", "b,c", "a", status=0, cwd=scratch).startswith("d: clean; 1 inode,")


def test_a_block_device_is_checked(needs_root, filled):
    with loop_device(filled.members[0], 32 * MIB, sector_bytes=4096) as device:
        assert "3 MiB of data read" in fsck("-y", "--data", device, status=0)


def test_damaged_data_is_named_and_stays_damaged(filled):
    image = filled.members[0]
    flip(image, [image.read_bytes().index(as_stored(image, filled.ino, DATA, MIB))])
    fsck(filled.source, status=0)
    for mode in ("-n", "-y"):
        assert fsck(mode, "--data", filled.source, status=4).startswith(
            "/models/two\\x0alines.bin: checksum mismatch in 1 block, the first at offset 1048576\n"
        )
    fsck("-y", "--recompute-checksums", filled.source, status=1)
    fsck("--data", filled.source, status=0)


def test_damaged_metadata_is_4_then_1_then_0(filled):
    flip(filled.members[0], find_metadata(filled.members[0], b"lines.bin"))
    assert "Run fsck.gpunvme -y" in fsck(filled.source, status=4)
    assert "0 left after repair" in fsck("-y", filled.source, status=1)
    fsck("--data", filled.source, status=0)
    assert (filled.mount() / "models/two\nlines.bin").read_bytes() == DATA


def test_progress_shows_on_a_terminal_and_is_wiped(filled):
    ours, theirs = pty.openpty()
    subprocess.run([FSCK, filled.source], stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # a terminal gives its bytes in pieces, and then EIO
        while True:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert re.search(rb"checking inodes: \d+%", shown)
    assert shown.endswith(b"\r\x1b[K")
