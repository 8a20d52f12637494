"""What returned is kept: each case kills the daemon, with the commit timer out of the way."""

import mmap
import os
import signal
from pathlib import Path

import pytest
from support import KEEP_SIZE, PUNCH_HOLE, fallocate, opened, pattern, sync
from volume import KIB, MIB, run, wait_until_asleep

OLD, NEW = pattern(256 * KIB), pattern(256 * KIB, salt=1)


@pytest.fixture
def prepared(make_volume):
    """Mounts with the options given. `f` holds OLD and `new` holds NEW, durably."""

    def prepare(*options):
        volume = make_volume().format(size="32M").mount("commit=3600", *options)
        (volume / "f").write_bytes(OLD)
        (volume / "new").write_bytes(NEW)
        os.setxattr(volume / "f", "user.old", b"1")
        sync(volume / "f")
        return volume

    return prepare


def after_kill(volume):
    volume.kill()
    return volume.mount() / "f"


def write_aligned(fd, flags=0):
    with mmap.mmap(-1, len(NEW)) as buffer:
        buffer[:] = NEW
        os.pwritev(fd, [buffer], 0, flags)


def copy_new(fd, volume):
    with opened(volume / "new") as source:
        os.copy_file_range(source, fd, len(NEW))


def send_new(fd, volume):
    with opened(volume / "new") as source:
        os.sendfile(fd, source, 0, len(NEW))


# name: (more flags for open, the change, what the file then holds)
CHANGES = {
    "write": (0, lambda fd, _: os.write(fd, NEW), NEW),
    "direct": (os.O_DIRECT, lambda fd, _: write_aligned(fd), NEW),
    "sendfile": (0, send_new, NEW),
    "copy_file_range": (0, copy_new, NEW),
    "fallocate": (0, lambda fd, _: fallocate(fd, 0, 0, MIB), OLD.ljust(MIB, b"\0")),
    "punch": (0, lambda fd, _: fallocate(fd, PUNCH_HOLE | KEEP_SIZE, 0, MIB), bytes(len(OLD))),
    "ftruncate": (0, lambda fd, _: os.ftruncate(fd, 5), OLD[:5]),
    "O_TRUNC": (os.O_TRUNC, lambda fd, _: None, b""),
}


@pytest.mark.parametrize("how", ["O_DSYNC", "mount"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_synchronous_change_to_data_is_kept(prepared, name, how):
    flags, change, expected = CHANGES[name]
    volume = prepared("sync" if how == "mount" else "async")
    with opened(volume / "f", os.O_RDWR | flags | getattr(os, how, 0)) as fd:
        change(fd, volume)
        assert after_kill(volume).read_bytes() == expected


@pytest.mark.parametrize("direct", [0, os.O_DIRECT], ids=["cached", "direct"])
@pytest.mark.parametrize("flag", ["RWF_SYNC", "RWF_DSYNC"])
def test_a_write_with_its_own_sync_flag_is_kept(prepared, flag, direct):
    volume = prepared()
    with opened(volume / "f", os.O_RDWR | direct) as fd:
        write_aligned(fd, getattr(os, flag))
        assert after_kill(volume).read_bytes() == NEW


@pytest.mark.parametrize("engine", ["io_uring", "libaio"])
@pytest.mark.threads
def test_asynchronous_direct_writes_with_o_sync_are_kept(prepared, engine):
    volume = prepared()
    job = "--name=j --rw=randwrite --bs=16k --size=256k --iodepth=8 --direct=1 --sync=1"
    job += " --buffer_pattern=0x5a --invalidate=0"
    run("fio", *job.split(), f"--ioengine={engine}", f"--filename={volume / 'f'}")
    assert after_kill(volume).read_bytes() == b"\x5a" * len(OLD)


ATTRIBUTES = {
    "truncate": (lambda f: os.truncate(f, 5), lambda f: f.stat().st_size == 5),
    "chmod": (lambda f: f.chmod(0o600), lambda f: f.stat().st_mode & 0o777 == 0o600),
    "utime": (lambda f: os.utime(f, (1, 2)), lambda f: f.stat().st_mtime == 2),
    "setxattr": (
        lambda f: os.setxattr(f, "user.old", b"2"),
        lambda f: os.getxattr(f, "user.old") == b"2",
    ),
    "removexattr": (lambda f: os.removexattr(f, "user.old"), lambda f: not os.listxattr(f)),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_sync_mount_keeps_a_change_to_attributes(prepared, name):
    change, holds = ATTRIBUTES[name]
    volume = prepared("sync")
    change(volume / "f")
    assert holds(after_kill(volume))


@pytest.mark.in_memory
def test_a_quiet_volume_commits_without_waiting_for_the_timer(make_volume):
    volume = make_volume().format(size="16M").mount()
    (volume / "f").write_text("never synced")
    wait_until_asleep(volume.pid)
    assert after_kill(volume).read_text() == "never synced"


def test_a_commit_interval_that_is_given_holds_on_a_quiet_volume(prepared):
    volume = prepared()
    (volume / "f").write_bytes(NEW)
    wait_until_asleep(volume.pid)
    assert after_kill(volume).read_bytes() == OLD


def test_the_daemon_lowers_its_oom_score_as_far_as_it_may(make_volume):
    def raise_score():
        signal.alarm(100)
        Path("/proc/self/oom_score_adj").write_text("1000")

    lowest = "for score in $(seq -900 100 1000); do choom -n $score -- true && break; done"
    lowest = int(run("choom", "-n", "1000", "--", "sh", "-c", lowest + "; echo $score").stdout)
    volume = make_volume().format(size="16M").mount(preexec_fn=raise_score)
    assert int(Path(f"/proc/{volume.pid}/oom_score_adj").read_text()) == lowest < 1000
