"""Directories, links and renames."""

import ctypes
import errno
import os
import stat
import sys

from support import (
    EXCHANGE,
    NOREPLACE,
    WHITEOUT,
    checked,
    fails_with,
    libc,
    now_and_after_remount,
    opened,
    pattern,
    rename,
)
from volume import MIB, find_metadata, run, wait_until


def test_unlinking_during_a_listing_loses_no_other_entry(volume):
    for i in range(10_000):
        os.mknod(volume / str(i))
    odd, even = list(range(1, 10_000, 2)), list(range(0, 10_000, 2))
    seen = []
    with os.scandir(volume.path) as entries:
        for entry in entries:
            seen.append(int(entry.name))
            if odd:
                os.unlink(volume / str(odd.pop()))
    assert sorted(i for i in seen if i % 2 == 0) == even
    for _ in now_and_after_remount(volume):
        assert sorted(map(int, os.listdir(volume.path))) == even


def test_a_directory_replaces_only_an_empty_one(volume):
    for name in ("a/inner", "b", "full/kept"):
        (volume / name).mkdir(parents=True)
    (volume / "file").touch()
    run("mv", "-T", volume / "a", volume / "b")
    with fails_with(errno.ENOTEMPTY):
        os.rename(volume / "b", volume / "full")
    with fails_with(errno.ENOTEMPTY):
        os.rmdir(volume / "full")
    with fails_with(errno.EINVAL):
        os.rename(volume / "b", volume / "b/inner/deeper")
    with fails_with(errno.EISDIR):
        os.rename(volume / "file", volume / "b")
    for _ in now_and_after_remount(volume):
        found = {str(path.relative_to(volume.path)) for path in volume.path.rglob("*")}
        assert found == {"b", "b/inner", "full", "full/kept", "file"}
        assert volume.path.stat().st_nlink == 4


def test_a_removed_directory_that_is_open_does_not_come_back(volume):
    (volume / "d").mkdir()
    with opened(volume / "d", os.O_RDONLY) as fd:
        (volume / "d").rmdir()
        (volume / "d/x").mkdir(parents=True)
        old = os.fstat(fd)
        assert old.st_nlink == 0
        with fails_with(errno.ENOENT):
            os.mkdir("y", dir_fd=fd)
    for _ in now_and_after_remount(volume):
        assert (volume / "d").stat().st_ino != old.st_ino
        assert os.listdir(volume / "d") == ["x"]


def test_a_rename_can_exchange_or_refuse_to_replace(volume):
    (volume / "one").mkdir()
    (volume / "two/dir").mkdir(parents=True)
    (volume / "one/file").write_text("text")
    with fails_with(errno.EEXIST):
        rename(volume / "one/file", volume / "two/dir", NOREPLACE)
    with fails_with(errno.ENOENT):
        rename(volume / "one/file", volume / "absent", EXCHANGE)
    with fails_with(errno.EINVAL):
        rename(volume / "one/file", volume / "absent", WHITEOUT)
    rename(volume / "one/file", volume / "two/dir", EXCHANGE)
    rename(volume / "two/dir", volume / "two/file", NOREPLACE)
    for _ in now_and_after_remount(volume):
        assert (volume / "two/file").read_text() == "text"
        assert (volume / "one/file").is_dir()
        assert [(volume / name).stat().st_nlink for name in ("one", "two")] == [3, 2]


def test_hard_links_share_one_file(volume):
    (volume / "a").write_text("first")
    for name in "bcd":
        os.link(volume / "a", volume / name)
    (volume / "a").unlink()
    (volume / "other").touch()
    os.rename(volume / "other", volume / "d")
    (volume / "b").write_text("second")
    for _ in now_and_after_remount(volume):
        assert (volume / "c").read_text() == "second"
        assert (volume / "c").samefile(volume / "b")
        assert (volume / "c").stat().st_nlink == 2


def test_an_unlinked_file_lives_until_it_is_closed(volume):
    free = volume.free_bytes()
    with opened(volume / "f", os.O_RDWR | os.O_CREAT | os.O_DIRECT) as fd:
        os.write(fd, pattern(8 * MIB))
        os.unlink(volume / "f")
        os.write(fd, b"more")
        os.fsync(fd)
        assert os.listdir(volume.path) == []
        assert os.fstat(fd).st_nlink == 0
        assert os.pread(fd, 9 * MIB, 0) == pattern(8 * MIB) + b"more"
        assert volume.free_bytes() < free - 7 * MIB
    wait_until(lambda: volume.free_bytes() > free - MIB, "its space is free")


def test_a_name_is_any_255_bytes(volume):
    root = bytes(volume.path) + b"/"
    every_byte = bytes(byte for byte in range(1, 256) if byte != ord("/"))
    names = {every_byte + b"x", b"\xff" * 255, b" ", b"...", b"-", b"A", b"a", "é".encode()}
    for name in names:
        os.symlink(name, root + name)
    for operation in (os.mkdir, os.stat, lambda path: os.rename(root + b"a", path)):
        with fails_with(errno.ENAMETOOLONG):
            operation(root + b"x" * 256)
    for _ in now_and_after_remount(volume):
        assert {name: os.readlink(root + name) for name in os.listdir(root)} == {
            name: name for name in names
        }
        assert os.statvfs(root).f_namemax == 255


def test_a_symbolic_link_holds_4095_bytes(volume):
    os.symlink("t" * 4095, volume / "link")
    with fails_with(errno.ENAMETOOLONG):
        os.symlink("t" * 4096, volume / "longer")
    for _ in now_and_after_remount(volume):
        assert os.readlink(volume / "link") == "t" * 4095
        assert (volume / "link").lstat().st_size == 4095


def test_special_files_keep_their_kind_and_number(volume, needs_root):
    number = os.makedev(4095, 1_048_575)
    kinds = {stat.S_IFCHR: number, stat.S_IFBLK: number, stat.S_IFIFO: 0, stat.S_IFSOCK: 0}
    for kind, device in kinds.items():
        os.mknod(volume / str(kind), kind | 0o600, device)
    for _ in now_and_after_remount(volume):
        for kind, device in kinds.items():
            info = (volume / str(kind)).stat()
            assert (info.st_mode, info.st_rdev) == (kind | 0o600, device)
        listed = run("find", volume.path, "-mindepth", 1, "-printf", "%y").stdout
        assert sorted(listed) == ["b", "c", "p", "s"]


def test_a_file_without_a_name_gets_one(volume):
    flags = os.O_RDWR | os.O_TMPFILE
    with opened(volume.path, flags) as kept, opened(volume.path, flags) as dropped:
        os.write(kept, b"kept")
        os.write(dropped, b"dropped")
        assert (os.fstat(kept).st_nlink, os.listdir(volume.path)) == (0, [])
        run("ln", "-L", f"/proc/{os.getpid()}/fd/{kept}", volume / "named")
    for _ in now_and_after_remount(volume):
        assert {path.name: path.read_text() for path in volume.path.iterdir()} == {"named": "kept"}


def test_a_file_handle_outlasts_a_remount_but_not_its_file(volume, needs_root):
    """NFS finds files this way."""
    (volume / "f").write_text("found")
    handle = ctypes.create_string_buffer((128).to_bytes(4, sys.byteorder), 136)
    mount_id = ctypes.byref(ctypes.c_int())
    checked(libc.name_to_handle_at(-1, bytes(volume / "f"), handle, mount_id, 0))

    def read_by_handle():
        with opened(volume.remount().path, os.O_RDONLY) as root:
            checked(fd := libc.open_by_handle_at(root, handle, os.O_RDONLY))
            with open(fd) as file:
                return file.read()

    assert read_by_handle() == "found"
    (volume / "f").unlink()
    with fails_with(errno.ESTALE):
        read_by_handle()


def test_a_listing_goes_on_past_damaged_inodes(make_volume):
    volume = make_volume(fsck=False).format(size="16M").mount()
    for i in range(1000):
        os.symlink(f"target-{i:04}", volume / str(i))
    volume.unmount()
    image = bytearray(volume.members[0].read_bytes())
    for place in find_metadata(volume.members[0], b"target-0500"):
        image[place] ^= 1
    volume.members[0].write_bytes(image)
    found = {}
    for entry in os.scandir(volume.mount().path):  # lookups keep the kernel asking for attributes
        found[entry.name] = os.path.lexists(entry)
    assert len(found) == 1000 and not found["500"] and sum(found.values()) > 800
