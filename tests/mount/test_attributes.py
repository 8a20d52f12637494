"""Permissions, times, extended attributes and locks."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import time

import pytest
from support import NOBODY, as_user, fails_with, now_and_after_remount, opened, pattern
from volume import run

OTHER = 4321


@pytest.fixture
def shared(make_volume, needs_root):
    """A volume that everyone may write to."""
    volume = make_volume().format().mount("allow_other")
    volume.path.chmod(0o777)
    return volume


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_other_users_need_allow_other(volume, needs_root):
    with as_user(NOBODY), fails_with(errno.EACCES):
        os.listdir(volume.path)


def test_permissions_and_the_sticky_bit_are_enforced(shared):
    (shared / "tmp").mkdir()
    (shared / "tmp").chmod(0o1777)
    with as_user(OTHER):
        (shared / "tmp/private").touch(0o600)
    for _ in now_and_after_remount(shared):
        info = (shared / "tmp/private").stat()
        assert (info.st_uid, info.st_gid) == (OTHER, OTHER)
        with as_user(NOBODY):
            with fails_with(errno.EACCES):
                (shared / "tmp/private").read_bytes()
            for change in (os.unlink, lambda path: path.chmod(0o666)):
                with fails_with(errno.EPERM):
                    change(shared / "tmp/private")


def test_a_setgid_directory_passes_on_its_group(shared):
    (shared / "team").mkdir()
    os.chown(shared / "team", 0, OTHER)
    (shared / "team").chmod(0o2777)
    with as_user(NOBODY):
        (shared / "team/file").touch()
        (shared / "team/dir").mkdir()
    for _ in now_and_after_remount(shared):
        assert {path.stat().st_gid for path in (shared / "team").iterdir()} == {OTHER}
        assert mode_of(shared / "team/dir") & stat.S_ISGID
        assert not mode_of(shared / "team/file") & stat.S_ISGID


def test_changing_a_file_clears_setuid(shared):
    def write(path, flags):
        with opened(path, os.O_WRONLY | flags) as fd:
            os.write(fd, b"x")

    changes = {
        "write": lambda path: write(path, 0),
        "direct": lambda path: write(path, os.O_DIRECT),
        "truncate": lambda path: os.truncate(path, 1),
        "open": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)),
    }
    for name in [*changes, "chown", "by-root"]:
        (shared / name).write_text("program")
        (shared / name).chmod(0o6777)
    with as_user(NOBODY):
        for name, change in changes.items():
            change(shared / name)
    os.chown(shared / "chown", OTHER, -1)
    write(shared / "by-root", 0)
    for _ in now_and_after_remount(shared):
        modes = {path.name: mode_of(path) for path in shared.path.iterdir()}
        assert modes == dict.fromkeys([*changes, "chown"], 0o777) | {"by-root": 0o6777}


def test_times_keep_nanoseconds_before_1970_and_after_2038(volume):
    times = (-86_400_000_000_001, 2**33 * 10**9 + 999_999_999)
    (volume / "f").write_text("still being gathered")
    os.utime(volume / "f", ns=times)
    for _ in now_and_after_remount(volume):
        (volume / "f").read_text()
        info = (volume / "f").stat()
        assert (info.st_atime_ns, info.st_mtime_ns) == times


def test_asking_for_a_birth_time_is_answered_without_one(volume):
    assert run("stat", "--format=%w", volume.path).stdout == "-\n"


def test_changes_move_the_right_times(volume):
    path = volume / "f"

    def moved(target, change):
        before = target.stat()
        time.sleep(0.01)
        change()
        after = target.stat()
        return after.st_mtime_ns > before.st_mtime_ns, after.st_ctime_ns > before.st_ctime_ns

    assert moved(volume.path, path.touch) == (True, True)
    with opened(path) as fd:
        assert moved(path, lambda: os.write(fd, b"x")) == (True, True)
        assert moved(path, lambda: os.ftruncate(fd, 0)) == (True, True)
    assert moved(path, lambda: path.write_text("")) == (True, True)
    assert moved(path, lambda: os.utime(path)) == (True, True)
    assert moved(path, lambda: path.chmod(0o600)) == (False, True)
    assert moved(path, lambda: os.link(path, volume / "g")) == (False, True)
    assert moved(path, lambda: os.setxattr(path, "user.a", b"")) == (False, True)
    assert moved(path, path.read_text) == (False, False)
    assert moved(volume.path, path.unlink) == (True, True)


def test_extended_attributes_are_kept_up_to_their_limits(volume):
    path = volume / "f"
    path.touch()
    values = {"user.empty": b"", "user.large": pattern(65536), "user." + "n" * 250: b"long name"}
    for name, value in {**values, "user.gone": b"1"}.items():
        os.setxattr(path, name, b"old", os.XATTR_CREATE)
        os.setxattr(path, name, value, os.XATTR_REPLACE)
    os.removexattr(path, "user.gone")
    for code, name, value, flags in [
        (errno.EEXIST, "user.empty", b"", os.XATTR_CREATE),
        (errno.ENODATA, "user.gone", b"", os.XATTR_REPLACE),
        (errno.E2BIG, "user.larger", bytes(65537), 0),
        (errno.ERANGE, "user." + "n" * 251, b"", 0),
        (errno.EINVAL, "user.", b"", 0),
        (errno.EOPNOTSUPP, "unknown.name", b"", 0),
    ]:
        with fails_with(code):
            os.setxattr(path, name, value, flags)
    for _ in now_and_after_remount(volume):
        assert {name: os.getxattr(path, name) for name in os.listxattr(path)} == values
        with fails_with(errno.ENODATA):
            os.getxattr(path, "user.gone")


def test_the_names_of_extended_attributes_always_fit_a_listing(volume):
    names = [f"user.{i:0250}" for i in range(256)]
    for name in names:
        os.setxattr(volume.path, name, b"")
    with fails_with(errno.ENOSPC):
        os.setxattr(volume.path, "user.one-more", b"")
    assert sorted(os.listxattr(volume.path)) == names


def test_a_system_attribute_that_nothing_would_enforce_is_refused(volume):
    with fails_with(errno.EOPNOTSUPP):
        os.setxattr(volume.path, "system.nfs4_acl", bytes(4))


def test_only_root_sees_trusted_attributes(shared):
    for name in ("trusted.a", "user.b", "trusted.c"):
        os.setxattr(shared.path, name, b"1")
    assert len(os.listxattr(shared.path)) == 3
    with as_user(NOBODY):
        assert os.listxattr(shared.path) == ["user.b"]


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_keeps_another_process_out(volume, call):
    def other_process_gets_it():
        code = f"import fcntl, sys; fcntl.{call}(open(sys.argv[1], 'w'), {exclusive})"
        result = subprocess.run([sys.executable, "-c", code, volume / "f"], capture_output=True)
        assert result.returncode == 0 or b"BlockingIOError" in result.stderr
        return result.returncode == 0

    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    with opened(volume / "f") as fd:
        getattr(fcntl, call)(fd, exclusive)
        assert not other_process_gets_it()
    assert other_process_gets_it()


def test_the_attach_ioctl_is_answered_at_one_size_only(volume):
    def answers(fd):
        for size in range(256):
            try:
                yield fcntl.ioctl(fd, 0x80000000 | size << 16 | ord("G") << 8 | 0xB7, bytes(size))
            except OSError as error:
                assert error.errno == errno.ENOTTY

    with opened(volume / "f") as fd, opened(volume.path, os.O_RDONLY) as root:
        for each in fd, root:
            assert [reply[:8] for reply in answers(each)] == [b"gpunvme1"]
