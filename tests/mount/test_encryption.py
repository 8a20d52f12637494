"""Encrypted volumes as a user meets them: keys, prompts, refusals, and what an image shows."""

import contextlib
import json
import os
import pty
import random
import resource
import shutil
import signal
import struct
import subprocess
import termios
import zlib

import ciphertext
import pytest
from key_hunt import assert_protected, places_of
from mount.support import assert_refused, daemons_with, opened, pattern, snapshot, sync
from volume import BUILD, CHEAP, MIB, mount_entry, run, wait_until

# Not those of volume.py, which may be scripts that give a key of their own.
MKFS, MOUNT, FSCK, RESIZE = (
    BUILD / f"bin/{name}.gpunvme" for name in ("mkfs", "mount", "fsck", "resize")
)
GPUNVME = BUILD / "bin/gpunvme"
PASSPHRASE = "correct horse battery staple, sésame".encode()
BINARY = random.Random(1).randbytes(31) + b"\n"
NO_TERMINAL = {"stdin": subprocess.DEVNULL}


@pytest.fixture
def key_file(scratch):
    def write(content, name="key"):
        (scratch / name).write_bytes(content)
        return scratch / name

    return write


@pytest.fixture
def make_locked(make_volume, key_file):
    """Makes a volume whose key is PASSPHRASE, and mounts it."""

    def make(*args, **kwargs):
        volume = make_volume(fsck=False, **kwargs)
        volume.key = key_file(PASSPHRASE)
        volume.format("--key-file", volume.key, *CHEAP, *args, size="16M")
        return volume.mount(f"key_file={volume.key}")

    return make


def opens(source, key):
    result = run(FSCK, "--data", "--key-file", key, source, check=False)
    assert result.returncode == 0 or (result.returncode == 8 and "wrong key" in result.stderr)
    return result.returncode == 0


def at_terminal(command, *answers):
    """Types an answer, or sends a signal, at each prompt. Gives the status and what was shown."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    shown = b""
    for answer in answers:
        shown += os.read(ours, 1)
        while not shown.endswith(b": "):
            shown += os.read(ours, 4096)
        if isinstance(answer, bytes):
            os.write(ours, answer + b"\r")
        else:
            process.send_signal(answer)
    status = process.wait(60)
    assert termios.tcgetattr(theirs)[3] & termios.ECHO
    os.close(theirs)
    with contextlib.suppress(OSError):
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    return status, shown.decode()


@pytest.mark.parametrize(
    "args, shape", [([], {}), (["--cipher=aes-128-xts"], {"members": 2, "meta": True})]
)
def test_an_image_shows_nothing_but_its_label(make_locked, args, shape):
    volume = make_locked(*args, **shape)
    (volume / "MARK-folder").mkdir()
    (volume / "MARK-folder/MARK-small").write_bytes(b"MARK-small contents")
    (volume / "MARK-large").write_bytes(b"MARK" * (MIB + 100))
    (volume / "zeros").write_bytes(bytes(MIB))
    (volume / "link").symlink_to("MARK-target")
    os.setxattr(volume / "zeros", "user.MARK-name", b"MARK-value" * 1000)
    before, ino = snapshot(volume.path), (volume / "MARK-large").stat().st_ino
    assert snapshot(volume.remount().path) == before
    volume.unmount()
    assert opens(volume.source, volume.key)

    images = [device.read_bytes() for device in volume.devices]
    blocks = [image[at : at + 4096] for image in images for at in range(0, len(image), 4096)]
    clear = (b"GPUNVME\0", b"GNVOWNER", b"GNVSTAMP")
    written = [block for block in blocks if any(block) and not block.startswith(clear)]
    assert len(written) > 5 * MIB // 4096
    assert not any(b"MARK-" in image or b"MARKMARK" in image for image in images)
    for block in written:  # the unused parts of a page of checksums stay as they were
        noise = block.replace(bytes(16), b"")
        assert len(zlib.compress(noise, 1)) > len(noise) - 40
    others = [block for block in written if not block.startswith(b"GNVCOMIT")]
    assert len(set(others)) == len(others)

    # The bytes are those that the format's description gives.
    key = ciphertext.derived_key(volume.devices[0], PASSPHRASE, ino)
    assert len(key) == (32 if args else 64)
    assert ciphertext.xts(key, 300, b"MARK" * 1024) in written
    key = ciphertext.derived_key(volume.devices[0], PASSPHRASE, 0)
    record = ciphertext.xts(key, 2**63 + 32, blocks[32], encrypt=False)
    assert record[16:32] == blocks[0][48:64]


def test_a_wrong_or_missing_key_says_so_and_changes_nothing(make_locked, key_file):
    volume = make_locked(members=2)
    (volume / "f").write_bytes(b"kept")
    volume.unmount()
    os.truncate(volume.members[0], 20 * MIB)
    os.truncate(volume.members[1], 20 * MIB)
    for key, words in (
        (key_file(PASSPHRASE[1:], "wrong"), "member0.img: wrong key or passphrase\n"),
        (key_file(PASSPHRASE.decode().encode("utf-16"), "wide"), "save it as UTF-8"),
        (key_file(PASSPHRASE + b" \n", "spaced"), "ends with a space, which counts"),
        (None, "member0.img: is encrypted, and no key was given; use -"),
        (key_file(b"\n", "empty"), "empty: this key file is empty"),
        (volume.folder / "nothing", "nothing: cannot read this key file: No such file"),
        (volume.folder, "Is a directory"),
    ):
        option = ["--key-file", key] if key else []
        for command in (
            [MOUNT, volume.source, volume.path, *(["-o", f"key_file={key}"] if key else [])],
            [FSCK, "-y", *option, volume.source],
            [RESIZE, *option, volume.source],
        ):
            assert_refused(command, words, volume.folder, **NO_TERMINAL)
        change = [GPUNVME, "key", "change", *option, "--new-key-file", volume.key, volume.source]
        result = run(*change, check=False, **NO_TERMINAL)
        assert result.returncode == 1 and words in result.stderr
    assert run(RESIZE, "--key-file", volume.key, volume.source).stdout.startswith("grew")
    assert (volume.mount(f"key_file={volume.key}") / "f").read_bytes() == b"kept"
    assert run(GPUNVME, "scrub", volume.path).stdout.startswith("clean: 2 inodes")


@pytest.mark.parametrize(
    "command, words",
    [
        ([MKFS, "--size=16M", "--encrypt", "new.img"], "no terminal"),
        ([MKFS, "--size=16M", "--key-file=nothing", "new.img"], "cannot read this key file"),
        ([MKFS, "-f", "--size=32M", "--key-file=/dev/null", "plain.img"], "key file is empty"),
        ([MKFS, "-f", "--key-file=", "plain.img"], "name is empty"),
        ([MKFS, "-f", "--cipher=aes-128-xts", "plain.img"], "needs --encrypt or --key-file"),
        ([MKFS, "-f", "--key-file=key", "--cipher=des", "plain.img"], "neither aes-256-xts"),
        ([MKFS, "-f", "--key-file=key", "--kdf-memory=5G", "plain.img"], "from 8 KiB to 4 GiB"),
        ([MKFS, "-f", "--key-file=key", "--kdf-passes=33", "plain.img"], "from 1 to 32"),
        ([MOUNT, "plain.img", "mnt", "-o", "key_file=key"], "plain.img: is not encrypted"),
        ([MOUNT, "plain.img", "mnt", "-o", "key_file"], "name a file"),
        ([FSCK, "--key-file=key", "plain.img"], "plain.img: is not encrypted"),
        ([FSCK, "plain.img", "--key-file"], "needs a value"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].name,
)
def test_bad_input_gets_one_line(scratch, key_file, command, words):
    key_file(BINARY)
    (scratch / "mnt").mkdir()
    run(MKFS, "--size=16M", "plain.img", cwd=scratch)
    assert_refused(command, words, scratch, cwd=scratch, **NO_TERMINAL)


def test_a_change_of_key_names_the_letter_that_it_does_not_know():
    result = run(GPUNVME, "key", "change", "-xy", "a.img", check=False)
    assert result.returncode == 2 and "-x: unknown option" in result.stderr


def test_a_passphrase_is_the_same_typed_or_in_any_editors_file(make_volume, key_file):
    volume = make_volume(fsck=False)
    make = [MKFS, "--size=16M", "--encrypt", *CHEAP, volume.source]
    for answers, words in (
        ([PASSPHRASE, b"another"], "the two passphrases differ"),
        ([b""], "the passphrase is empty"),
        ([b"\x04"], "cancelled"),
        ([signal.SIGINT], "cancelled"),
    ):
        status, shown = at_terminal(make, *answers)
        assert status == 1 and words in shown and not volume.members[0].exists()
    status, shown = at_terminal(make, PASSPHRASE, PASSPHRASE)
    assert status == 0 and "aes-256-xts" in shown and "horse" not in shown
    for ending in (b"", b"\n", b"\r\n"):
        assert opens(volume.source, key_file(PASSPHRASE + ending))
    run(FSCK, "--key-file=-", volume.source, input=PASSPHRASE.decode() + "\n")
    assert at_terminal([FSCK, volume.source], PASSPHRASE)[0] == 0

    mount = [MOUNT, volume.source, volume.path]
    status, shown = at_terminal(mount, b"wrong")
    assert status == 32 and "wrong key or passphrase" in shown
    assert at_terminal(mount, PASSPHRASE) == (0, f"Passphrase for {volume.source}: \r\n")
    run("fusermount3", "-u", volume.path)
    change = [GPUNVME, "key", "change", *CHEAP, volume.source]
    assert at_terminal(change, PASSPHRASE, b"new", b"new")[0] == 0
    assert opens(volume.source, key_file(b"new\n"))


def test_every_byte_of_a_binary_key_counts_but_its_final_line_ends(make_volume, key_file):
    volume = make_volume(fsck=False)
    key = key_file(BINARY, "a,b")
    run(MKFS, "--size=16M", "--key-file", key, *CHEAP, volume.source)
    assert not opens(volume.source, key_file(BINARY[:-2]))
    assert not opens(volume.source, key_file(BINARY + b"\0"))
    assert opens(volume.source, key_file(BINARY[:-1]))
    volume.mount(f'key_file="{key}"', "cache=8M")


@pytest.mark.parametrize("shape", [{}, {"members": 2, "meta": True}])
def test_a_change_of_key_keeps_the_files_and_leaves_no_old_wrap(make_locked, key_file, shape):
    volume, new = make_locked(**shape), key_file(BINARY, "new")
    change = [GPUNVME, "key", "change", "--key-file", volume.key, "--new-key-file", new]
    (volume / "f").write_bytes(pattern(MIB))
    volume.unmount()
    old_wrap = volume.devices[0].read_bytes()[208:256]
    run(*change, *CHEAP, *reversed(volume.devices))
    assert not opens(volume.source, volume.key)
    assert not any(old_wrap in device.read_bytes() for device in volume.devices)
    assert (volume.mount(f"key_file={new}") / "f").read_bytes() == pattern(MIB)


def test_even_a_key_that_looks_binary_is_stretched_by_default(scratch, key_file):
    key = key_file("a weak passphrase".encode("utf-16-le"))
    run(MKFS, "--size=16M", "--key-file", key, scratch / "a.img")
    with open(scratch / "a.img", "rb") as image:
        assert struct.unpack_from("<4I", image.read(4096), 152) == (1, 1, 3, 256 << 10)


def test_the_command_finds_its_helper_once_installed(scratch):
    for folder, file in (("bin", GPUNVME), ("lib", BUILD / "lib/libgpunvme.so.0")):
        (scratch / folder).mkdir()
        shutil.copy(file, scratch / folder)
    (scratch / "link").symlink_to("bin/gpunvme")
    assert "key.gpunvme: No such file" in run(scratch / "link", "key", "-h", check=False).stderr
    shutil.copy(BUILD / "bin/key.gpunvme", scratch / "bin")
    assert run(scratch / "link", "key", "-h").stdout.startswith("usage: gpunvme key change")


def test_the_daemon_keeps_only_the_volumes_key_and_only_in_protected_memory(
    needs_root, make_locked
):
    volume = make_locked()
    volume.unmount()
    run(MOUNT, volume.source, volume.path, "-o", f"key_file={volume.key}")  # it forks
    assert mount_entry(volume.path)
    (volume / "f").write_bytes(pattern(2 * MIB + 5))
    sync(volume / "f")
    with opened(volume / "f", os.O_RDONLY | os.O_DIRECT) as fd:
        assert os.pread(fd, 4096, 0) == pattern(4096)
    run(GPUNVME, "cat", volume / "f")
    [pid] = daemons_with(volume.path)
    image, ino = volume.members[0], (volume / "f").stat().st_ino
    assert_protected(pid, ciphertext.volume_key(image.read_bytes(), PASSPHRASE)[0])
    derived = [ciphertext.derived_key(image, PASSPHRASE, number) for number in (0, ino)]
    assert not places_of(pid, PASSPHRASE, *derived)
    run("fusermount3", "-u", volume.path)
    assert opens(volume.source, volume.key)


@pytest.mark.parametrize("copies, words", [(1, "ulimit -l"), (MIB // 16, "the limit is 1 MiB")])
def test_a_key_is_refused_where_no_memory_can_be_locked(
    needs_root, scratch, key_file, copies, words
):
    result = run(
        *("setpriv", "--bounding-set=-ipc_lock", MKFS, "--size=16M", scratch / "a.img"),
        *("--key-file", key_file(BINARY * copies)),
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)),
    )
    assert words in result.stderr and not (scratch / "a.img").exists()


@pytest.mark.parametrize("options, discards", [([], False), (["discard"], True)])
def test_freed_space_is_discarded_only_if_asked(make_locked, options, discards):
    def held_bytes():
        return volume.members[0].stat().st_blocks * 512

    volume = make_locked()
    (volume / "f").write_bytes(pattern(8 * MIB))
    free = volume.remount(*volume.options, *options).free_bytes()
    before = held_bytes()
    assert json.loads(run(GPUNVME, "stat", "--json", volume.path).stdout)["discard"] == discards
    (volume / "f").unlink()
    wait_until(lambda: volume.free_bytes() > free + 7 * MIB, "its space is free")
    (volume / "small").write_bytes(pattern(4096))
    volume.unmount()
    assert held_bytes() < before - 7 * MIB if discards else held_bytes() >= before - MIB
