"""What the mount tests share."""

import contextlib
import ctypes
import errno
import hashlib
import os
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from volume import BUILD, run

MODEL = BUILD / "tests/mount/model"
NOBODY = 65534

KEEP_SIZE, PUNCH_HOLE, COLLAPSE_RANGE, ZERO_RANGE = 0x1, 0x2, 0x8, 0x10
NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def fallocate(fd, mode, offset, length):
    checked(libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def rename(old, new, flags):
    at_cwd = -100
    checked(libc.renameat2(at_cwd, bytes(old), at_cwd, bytes(new), flags))


def pattern(length, salt=0):
    """Bytes that depend on their offset, and on `salt`."""
    words = np.arange(length // 8 + 1, dtype=np.uint64) + np.uint64((salt + 1) << 40)
    return (words * np.uint64(0x9E3779B97F4A7C15)).tobytes()[:length]


@contextlib.contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        try:
            os.close(fd)
        except OSError as error:
            if error.errno != errno.ENOTCONN:  # the test has ended the daemon
                raise


def sync(path):
    with opened(path, os.O_RDONLY) as fd:
        os.fsync(fd)


@contextlib.contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]


@contextlib.contextmanager
def as_user(uid, gid=None):
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(uid if gid is None else gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


def daemons_with(argument):
    """The processes that were started with this argument."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if bytes(argument) in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def allocated(path):
    return path.stat().st_blocks * 512


def now_and_after_remount(volume):
    """Runs a loop's body twice, since the kernel's caches hide mistakes."""
    yield
    volume.remount()
    yield


def digest(path):
    with open(path, "rb") as file:
        sha = hashlib.sha1()
        while data := file.read(1 << 20):
            sha.update(data)
    return sha.hexdigest()


def describe(path):
    info = path.lstat()
    facts = {"mode": oct(info.st_mode), "owner": (info.st_uid, info.st_gid)}
    facts["mtime"] = info.st_mtime_ns
    if stat.S_ISREG(info.st_mode):
        facts |= {"size": info.st_size, "links": info.st_nlink, "data": digest(path)}
    if stat.S_ISLNK(info.st_mode):
        facts["target"] = os.readlink(path)
    else:
        facts["xattrs"] = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return facts


def snapshot(root):
    """All that a faithful copy of the tree keeps, by relative path."""
    return {str(path.relative_to(root)): describe(path) for path in Path(root).rglob("*")}


def assert_refused(command, words, folder, **kwargs):
    """The command fails with one line that has `words`, and nothing in `folder` changes."""

    def images():
        return {entry.name: digest(entry) for entry in os.scandir(folder) if entry.is_file()}

    before = images()
    result = run(*command, check=False, **kwargs)
    assert result.returncode > 0
    assert result.stdout == ""
    assert result.stderr.startswith(f"{Path(command[0]).name}: ")
    assert result.stderr.count("\n") == 1, result.stderr
    assert words in result.stderr
    assert images() == before


@contextlib.contextmanager
def loop_device(image, size, sector_bytes=512):
    with open(image, "ab") as file:
        file.truncate(size)
    device = run("losetup", "--find", "--show", "--sector-size", sector_bytes, image).stdout.strip()
    try:
        yield Path(device)
    finally:
        run("losetup", "--detach", device)


def in_private_dev(scratch, script, *arguments):
    """Runs a script with a /dev of its own, where anyone may use FUSE and /dev/log is ours."""
    prelude = f"""
        mkdir {scratch}/dev; mount -t tmpfs -o mode=755 none {scratch}/dev; cd {scratch}/dev
        mknod -m 666 fuse c 10 229; mknod -m 666 null c 1 3; mknod -m 666 urandom c 1 9
        ln -s {scratch}/log log; cd {scratch}; mount --move dev /dev
    """
    return run("unshare", "--mount", "sh", "-ec", prelude + script, "sh", *arguments)


def run_model(volume, seed, count, remount_every):
    command = [MODEL, volume.path, str(seed), str(count), str(remount_every)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as model:
        try:
            while (line := model.stdout.readline()) == "remount\n":
                volume.remount()
                print(file=model.stdin, flush=True)
        except BaseException:
            model.kill()
            raise
    assert (model.returncode, line) == (0, f"{count} operations agree\n")
