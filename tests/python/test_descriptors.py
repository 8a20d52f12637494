"""What the library's own descriptors and threads must leave alone in the program around them."""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import sys

import gpunvme
import pytest
from volume import BUILD, MIB, ROOT, run

LIBC = ctypes.CDLL(None, use_errno=True)


@pytest.fixture
def leased(volume):
    """A descriptor with a lease, which the library must share; and that lease's breaks."""
    breaks = []
    before = signal.signal(signal.SIGIO, lambda *_: (breaks.append(1), unlease()))
    fd = os.open(volume / "f", os.O_RDWR | os.O_CREAT)

    def unlease():
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    yield fd, breaks
    os.close(fd)
    signal.signal(signal.SIGIO, before)


def test_a_lease_on_the_callers_descriptor_is_not_broken(leased):
    fd, breaks = leased
    with gpunvme.open(fd, "r+") as file:
        file.write(b"x" * MIB)
        assert file.read(3, offset=MIB - 2) == b"xx"
    assert not breaks and fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_WRLCK


def test_fallocate_of_one_byte_works_on_a_descriptor_that_the_library_shares(leased):
    def allocate(offset):
        failed = LIBC.fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(1))
        return ctypes.get_errno() if failed else 0, os.fstat(fd).st_size

    fd, _ = leased
    with gpunvme.open(fd, "r+") as file:
        assert allocate(99) == (0, 100)
        file.write(b"x" * MIB)
        assert (file.path_name, allocate(MIB - 1)) == ("proxy", (0, MIB))
    assert allocate(2 * MIB - 1) == (0, 2 * MIB)
    assert os.pread(fd, 3 * MIB, 0) == b"x" * MIB + bytes(MIB)


def test_an_unlinked_file_in_a_read_only_folder_is_written(folder):
    (folder / "d").mkdir()
    with open(folder / "d/f", "w+b", buffering=0) as plain:
        (folder / "d/f").unlink()
        (folder / "d").chmod(0o500)
        with gpunvme.open(plain.fileno(), "r+") as file:
            file.write(b"x" * MIB, offset=1)
        assert plain.read() == b"\0" + b"x" * MIB


def test_flock_and_ofd_locks_go_with_the_callers_descriptor(folder):
    whole = bytes(ctypes.c_short(fcntl.F_WRLCK)) + bytes(30)

    def lock(file):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole)

    with open(folder / "f", "w+b") as first:
        lock(first)
        file = gpunvme.open(first.fileno(), "r+")
    with file, open(folder / "f", "r+b") as second:
        file.write(b"x" * MIB)
        lock(second)


def test_a_closed_file_does_not_keep_its_mount_busy(make_volume, needs_root):
    volume = make_volume().format().mount()
    with open(volume / "f", "w+b") as plain, gpunvme.open(plain.fileno(), "r+") as file:
        file.write(b"x" * MIB)
        assert file.read(1, offset=0) == b"x"
    assert LIBC.umount2(bytes(volume.path), 0) == 0, os.strerror(ctypes.get_errno())
    volume.wait()


def test_running_out_of_descriptors_is_an_error_that_passes(folder):
    limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
    with open(folder / "f", "w+b") as plain:
        files.append(gpunvme.open(plain.fileno(), "r+"))
        files[0].write(bytes(MIB))
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        try:
            with pytest.raises(OSError) as caught:
                while True:
                    files.append(gpunvme.open(plain.fileno(), "r+"))
            assert caught.value.errno == errno.EMFILE
            files[-1].write(b"y" * MIB)
        finally:
            for file in files:
                file.close()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with gpunvme.open(plain.fileno()) as file:
            assert file.read() == b"y" * MIB


PIPES = """
import os, sys, gpunvme
low = os.pipe()
plain = open(sys.argv[1], "w+b")
high = low[0], os.dup2(low[1], 100)
with gpunvme.open(plain.fileno(), "r+") as file:
    file.write(bytes(1 << 20))
    os.close(low[1])
    os.close(high[1])
    os.set_blocking(low[0], False)
    print(os.read(low[0], 1))
"""


def test_a_pipe_that_was_open_when_the_library_started_still_ends(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "gpu/python"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "lib"))
    assert run(sys.executable, "-c", PIPES, folder / "f").stdout == "b''\n"
