"""mount.gpunvme as a command: its arguments, its refusals, and going into the background."""

import errno
import os
import shutil
import signal
import socket

import pytest
from support import (
    NOBODY,
    assert_refused,
    daemons_with,
    digest,
    fails_with,
    in_private_dev,
    pattern,
)
from volume import MIB, MKFS, MOUNT, as_stored, mount_entry, run, wait_until


@pytest.fixture
def small(make_volume):
    return make_volume().format(size="16M")


BAD_ARGUMENTS = [
    ("", "give a device and a mount point"),
    ("member0.img", "give a device and a mount point"),
    ("member0.img other.img mnt", "separate devices with commas"),
    ("missing.img mnt", "missing.img: No such file"),
    ("missing.img mnt --foreground", "missing.img: No such file"),
    ("zeros.img mnt", "not a gpunvme volume"),
    ("empty.img mnt", "not a gpunvme volume"),
    ("mnt mnt", "is a directory"),
    ("member0.img, mnt", "name is empty"),
    ("member0.img,member0.img mnt", "same device"),
    ("member0.img,zeros.img mnt", "zeros.img: not a gpunvme volume"),
    (",".join(["x"] * 66) + " mnt", "too many devices"),
    ("member0.img missing", "mount point does not exist"),
    ("member0.img zeros.img", "not a directory"),
    ("member0.img mnt -o frobnicate", "frobnicate: unknown mount option"),
    ("member0.img mnt -o ro=1", "ro=1: unknown mount option"),
    ("member0.img mnt -o commit=soon", "number of seconds"),
    ("member0.img mnt -o commit=-1", "number of seconds"),
    ("member0.img mnt -o commit=nan", "number of seconds"),
    ("member0.img mnt -o commit", "number of seconds"),
    ("member0.img mnt -o commit=99999999999999", "number of seconds"),
    ("member0.img mnt -o cache=lots", "not a size"),
    ("member0.img mnt -o cache=1K", "at least 4 MiB"),
    ("member0.img mnt -o direct_group=no-such-group", "no such group"),
    ("member0.img mnt -o direct_group=4294967296", "no such group"),
    ("member0.img mnt -o remount,ro", "mnt: no gpunvme volume is mounted there"),
    ("member0.img mnt -N missing", "cannot enter that mount namespace"),
    ("member0.img mnt --frobnicate", "--frobnicate: unknown option"),
    ("--foreground -xf member0.img mnt", "-x: unknown option"),
    ("member0.img mnt -o", "-o needs a value"),
]


@pytest.mark.parametrize("arguments, words", BAD_ARGUMENTS, ids=lambda text: text[:40])
def test_bad_arguments_change_nothing(small, arguments, words):
    (small.folder / "zeros.img").write_bytes(bytes(MIB))
    (small.folder / "empty.img").touch()
    assert_refused([MOUNT, *arguments.split()], words, small.folder, cwd=small.folder)
    assert not mount_entry(small.path)


def test_an_image_that_was_cut_short_is_refused(make_volume):
    volume = make_volume(fsck=False).format(size="32M")
    os.truncate(volume.members[0], 20 * MIB)
    assert_refused([MOUNT, volume.source, volume.path], "member0.img", volume.folder)


def test_a_mounted_volume_and_a_mount_point_in_use_are_refused(small, make_volume):
    other = make_volume().format(size="16M")
    small.mount()
    assert_refused([MOUNT, small.source, other.path], "already mounted", small.folder)
    assert_refused([MOUNT, other.source, small.path], "already mounted there", other.folder)


def test_a_dead_mount_is_named_with_its_fix(small):
    small.mount().daemon.kill()
    small.wait(-signal.SIGKILL)
    assert_refused([MOUNT, small.source, small.path], "fusermount3 -u", small.folder)


def test_it_returns_once_mounted_and_takes_relative_paths(small):
    run(MOUNT, "member0.img", "./mnt", cwd=small.folder)
    kind = "fuse.gpunvme" if os.geteuid() else "fuseblk.gpunvme"
    assert mount_entry(small.path)[:2] == (small.source, kind)
    (small / "file").write_bytes(pattern(MIB))
    run("fusermount3", "-u", small.path)
    run(MOUNT, small.source, small.path)  # at once: it waits for the last commit
    assert (small / "file").read_bytes() == pattern(MIB)
    wait_until(lambda: len(daemons_with(small.path)) == 1, "the first daemon exits")
    [pid] = daemons_with(small.path)
    assert os.getsid(pid) == pid
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    run("umount", small.path)
    wait_until(lambda: not daemons_with(small.path), "the daemon exits")


def test_a_devices_name_may_have_commas_spaces_and_backslashes(make_volume, scratch):
    (scratch / "a,b c\\d.img").touch()
    volume = make_volume(devices=[scratch / "a,b c\\d.img"]).format(size="16M").mount()
    assert mount_entry(volume.path)[0] == volume.source


def test_it_takes_what_mount_passes_to_a_helper(small):
    options = "rw,defaults,noauto,nofail,user=me,_netdev,x-systemd.automount,relatime,unheard-of"
    options += ",noexec,commit=0.5,cache=32M,direct_group=root,nodiscard"
    run(MOUNT, small.source, small.path, "-n", "-o", options, "-s", "-t", "fuse.gpunvme")
    assert {"rw", "noexec", "nosuid", "nodev"} <= set(mount_entry(small.path)[2])
    run("fusermount3", "-u", small.path)


def test_mount_runs_it_for_a_line_in_fstab(scratch, make_volume, needs_root):
    volume = make_volume(members=2).format(size="16M")
    line = f"{volume.source} {volume.path} gpunvme defaults,allow_other,cache=8M,nofail 0 0\n"
    (scratch / "fstab").write_text(line)
    script = """
        mount -t tmpfs none /sbin; ln -s "$1" /sbin; mount --fstab "$2" --all
        trap 'umount "$3"' EXIT
        mount --fstab "$2" --all; echo kept >"$3/file"
    """
    run("unshare", "--mount", "sh", "-ec", script, "sh", MOUNT, scratch / "fstab", volume.path)
    assert (volume.mount() / "file").read_text() == "kept\n"


def test_a_fake_mount_checks_and_does_nothing(small):
    before = digest(small.source)
    run(MOUNT, "-f", small.source, small.path)
    assert not mount_entry(small.path)
    assert digest(small.source) == before


def test_closed_standard_descriptors_do_not_become_devices(small):
    run("sh", "-c", '"$@" <&- >&- 2>&-', "sh", MOUNT, "-v", small.source, small.path)
    [pid] = daemons_with(small.path)
    assert {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}
    (small / "file").write_text("kept")
    run("fusermount3", "-u", small.path)
    assert (small.mount() / "file").read_text() == "kept"


def test_read_only_mounts_share_a_volume_and_never_write(small, make_volume):
    (small.mount() / "file").write_text("kept")
    small.unmount()
    before = digest(small.source)
    twin = make_volume(devices=small.members)
    for volume in (small.mount("ro"), twin.mount("ro")):
        assert (volume / "file").read_text() == "kept"
        with fails_with(errno.EROFS):
            (volume / "new").touch()
    small.unmount()
    twin.unmount()
    assert digest(small.source) == before


def test_an_ordinary_user_formats_mounts_and_unmounts(scratch, needs_root):
    home = scratch / "home"
    home.mkdir()
    os.chown(home, NOBODY, NOBODY)
    for program in (MKFS, MOUNT):
        shutil.copy(program, scratch)
    session = """
        cd home; mkdir mnt
        trap 'fusermount3 -uqz mnt || :' EXIT
        ../mkfs.gpunvme -q --size 16M vol.img
        before=$(cksum vol.img)
        ../mount.gpunvme vol.img /usr 2>&1 || test "$before" = "$(cksum vol.img)"
        ../mount.gpunvme vol.img mnt; echo mine >mnt/file; fusermount3 -u mnt
        ../mount.gpunvme vol.img mnt; cat mnt/file; stat -c %u mnt mnt/file
    """
    script = f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sh -ec "$1"'
    refusal, *rest = in_private_dev(scratch, script, session).stdout.splitlines()
    assert refusal.startswith("mount.gpunvme: /usr: cannot mount: ")
    assert "no write access" in refusal
    assert rest == ["mine", str(NOBODY), str(NOBODY)]


def test_in_the_background_damage_is_logged_to_syslog(scratch, make_volume, needs_root):
    volume = make_volume(fsck=False).format(size="16M").mount()
    (volume / "weights").write_bytes(pattern(4096))
    stored = as_stored(volume.members[0], (volume / "weights").stat().st_ino, pattern(4096), 0)
    volume.unmount()
    image = volume.members[0].read_bytes()
    volume.members[0].write_bytes(image.replace(stored, pattern(4096, salt=1)))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(scratch / "log"))
        syslog.settimeout(10)
        script = '"$1" "$2" "$3"; cat "$3/weights" || :; umount "$3"'
        result = in_private_dev(scratch, script, MOUNT, volume.source, volume.path)
        assert "Input/output error" in result.stderr
        while b"/weights" not in (line := syslog.recv(4096)):
            pass
        assert b"mount.gpunvme[" in line
