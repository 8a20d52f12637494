"""mkfs.gpunvme: what it makes, and what it refuses."""

import os
import re
import resource

import pytest
from support import assert_refused, loop_device, pattern
from volume import FSCK, GIB, MIB, MKFS, MOUNT, RESIZE, TIB, run


@pytest.mark.parametrize("program", [MKFS, MOUNT, FSCK, RESIZE], ids=lambda program: program.name)
def test_each_program_prints_its_help_and_version(program):
    assert run(program, "--help").stdout.startswith(f"usage: {program.name} ")
    assert re.fullmatch(rf"{program.name} \d+\.\d+\.\d+\n", run(program, "--version").stdout)


@pytest.mark.parametrize(
    "text, size", [("4G", 4 * GIB), ("4g", 4 * GIB), ("4GiB", 4 * GIB), ("1.5T", 3 * TIB // 2)]
)
def test_size_creates_a_sparse_image(scratch, text, size):
    run(MKFS, "--size", text, "vol.img", cwd=scratch)
    info = (scratch / "vol.img").stat()
    assert info.st_size == size
    assert info.st_blocks * 512 < 2 * MIB


@pytest.mark.parametrize("umask", [0, 0o277])
def test_every_new_image_is_private_and_an_old_one_keeps_its_mode(scratch, umask):
    (scratch / "old").touch()
    (scratch / "old").chmod(0o660)
    run(MKFS, "--size=16M", "--meta", "meta", "new", "old", cwd=scratch, umask=umask)
    modes = {path.name: path.stat().st_mode & 0o7777 for path in scratch.iterdir()}
    assert modes == {"meta": 0o600, "new": 0o600, "old": 0o660}


def test_an_existing_file_keeps_its_size_unless_one_is_given(make_volume):
    volume = make_volume()
    image = volume.members[0]
    image.write_bytes(pattern(20 * MIB + 123))
    volume.format(size=None)
    assert image.stat().st_size == 20 * MIB + 123
    for size in (64 * MIB, 32 * MIB):
        volume.format("-f", size=size).mount()
        assert image.stat().st_size == size
        assert size * 0.7 < volume.free_bytes() < size
        assert os.listdir(volume.path) == []
        (volume / "old").touch()
        volume.unmount()


def test_a_list_with_commas_is_not_made_into_one_image(scratch):
    assert_refused([MKFS, "--size=16M", "a.img,b.img"], "with spaces", scratch, cwd=scratch)


def test_the_summary_keeps_a_label_as_text(scratch):
    output = run(MKFS, "--size=16M", "-L", "a\nb\x1b[2J", "vol.img", cwd=scratch).stdout
    assert "label:     a\\x0ab\\x1b[2J\n" in output
    assert run(MKFS, "-fq", "vol.img", cwd=scratch).stdout == ""


BAD_ARGUMENTS = [
    ("", "name at least one device"),
    ("new.img", "--size creates an image"),
    ("empty.img", "give --size"),
    ("--size 32M /dev/gpunvme-no-such-disk", "no such device"),
    ("--size 32M missing/new.img", "cannot create"),
    ("--size 32M new.img missing/new.img", "cannot create"),
    ("--size 32M .", "is a directory"),
    ("--size 32M new.img fifo", "special file"),
    ("--size 32M new.img ./new.img", "same device"),
    ("--size 32M --meta new.img new.img", "same device"),
    ("--size 32M --meta a --meta b new.img", "given twice"),
    ("--size 0 new.img", "too small"),
    ("--size 1M new.img", "16 MiB"),
    ("-f --size 1M volume.img", "16 MiB"),
    ("-f --size 5P volume.img", "1 PiB"),
    ("--size 99999999E new.img", "too large"),
    ("--size -4G new.img", "not a size"),
    ("--size 4X new.img", "not a size"),
    ("-f --size 64M --stripe 3000 volume.img new.img", "stripe"),
    ("--size 32M --stripe 4G new.img other.img", "stripe"),
    (f"-f --size 64M -L {'x' * 64} volume.img", "label"),
    ("--size 32M " + " ".join(f"{i}.img" for i in range(65)), "at most 64"),
    ("volume.img", "holds a gpunvme volume; -f overwrites it"),
    ("--size 64M new.img volume.img", "holds a gpunvme volume"),
    ("--size 64M --meta volume.img new.img", "holds a gpunvme volume"),
    ("--frobnicate volume.img", "--frobnicate: unknown option"),
    ("-fx volume.img", "-x: unknown option"),
    ("--quiet -xf volume.img", "-x: unknown option"),
    ("volume.img --size", "--size needs a value"),
]


@pytest.mark.parametrize("arguments, words", BAD_ARGUMENTS, ids=lambda text: text[:40])
def test_bad_arguments_change_nothing(scratch, arguments, words):
    run(MKFS, "--size=16M", scratch / "volume.img")
    (scratch / "empty.img").touch()
    os.mkfifo(scratch / "fifo")
    assert_refused([MKFS, *arguments.split()], words, scratch, cwd=scratch)
    assert not os.path.exists("/dev/gpunvme-no-such-disk")


def test_a_size_that_the_host_refuses_changes_nothing(scratch):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 * MIB, 32 * MIB))

    run(MKFS, "--size=16M", scratch / "volume.img")
    command = [MKFS, "-f", "--size=64M", "volume.img", "new.img"]
    assert_refused(command, "File too large", scratch, cwd=scratch, preexec_fn=limit_file_size)


def test_a_mounted_volume_is_refused_even_with_force(make_volume):
    volume = make_volume().format(size="16M").mount()
    assert_refused([MKFS, "-f", volume.source], "already mounted", volume.folder)


FOREIGN = {
    "ext4": lambda image: run("mkfs.ext4", "-q", image),
    "swap": lambda image: run("mkswap", image),
    "dos": lambda image: run("sfdisk", image, input="label: dos\n,\n"),
    "gpt": lambda image: run("sfdisk", image, input="label: gpt\n,\n"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_signature_needs_force_which_erases_it(scratch, kind):
    image = scratch / "disk.img"
    image.touch(0o600)
    os.truncate(image, 32 * MIB)
    FOREIGN[kind](image)
    assert_refused([MKFS, image], kind, scratch)
    run(MKFS, "-f", "--no-discard", image)
    assert run("wipefs", image).stdout == ""


def test_size_limits_a_block_device_and_cannot_pass_it(scratch, make_volume, needs_root):
    with loop_device(scratch / "disk.img", 64 * MIB) as device:
        assert_refused([MKFS, "--size=65M", device], "holds only 64 MiB", scratch)
        volume = make_volume(devices=[device], fsck=False).format(size="32M").mount()
        assert volume.free_bytes() < 32 * MIB
        volume.unmount()
