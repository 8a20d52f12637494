"""sync, umount and remount: each commits and waits, by root and by an ordinary user."""

import contextlib
import errno
import gzip
import mmap
import os
import select
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    NOBODY,
    assert_refused,
    daemons_with,
    digest,
    fails_with,
    in_private_dev,
    opened,
    pattern,
)
from volume import BUILD, ENCRYPTED, FSCK, MIB, MKFS, MOUNT, ROOT, mount_entry, run, wait_until

GPUNVME = BUILD / "bin/gpunvme"
DATA = pattern(8 * MIB)


@pytest.fixture
def written(own_mounts, make_volume):
    """Mounted by root, with a file that no commit has seen."""
    volume = make_volume().format(size="32M").mount("commit=3600")
    (volume / "f").write_bytes(DATA)
    return volume


def loops():
    """Each is a device and the inode that backs it, since another mount may take the device."""
    losetup = run("losetup", "--list", "--noheadings", "--output=MAJ:MIN,BACK-INO").stdout
    return [line.split() for line in losetup.splitlines()]


def loop_of(path):
    number = os.stat(path).st_dev
    [loop] = (loop for loop in loops() if loop[0] == f"{os.major(number)}:{os.minor(number)}")
    return loop


def test_syncfs_commits_what_was_written_and_what_is_mapped(written):
    """sync(2) sends the same request, but would commit every other test's volume too."""
    with opened(written / "f") as fd, mmap.mmap(fd, 0) as mapping:
        mapping[:5] = b"dirty"
        run("sync", "--file-system", written.path)
        written.kill()
    assert (written.mount() / "f").read_bytes() == b"dirty" + DATA[5:]


UNMOUNTS = {
    "umount": ["umount", "-i"],
    "fusermount3": ["fusermount3", "-u"],
    "gpunvme": [GPUNVME, "umount"],
}


@pytest.mark.parametrize("way", UNMOUNTS)
def test_an_unmount_by_root_returns_once_the_image_is_final(written, make_volume, way):
    loop = loop_of(written.path)
    run(*UNMOUNTS[way], written.path)
    copy = make_volume()
    shutil.copy(written.members[0], copy.members[0])
    written.wait()
    assert digest(copy.members[0]) == digest(written.members[0])
    assert (copy.mount() / "f").read_bytes() == DATA
    wait_until(lambda: loop not in loops(), "its loop device is free")


def test_an_unmount_by_root_waits_for_a_daemon_that_is_held_up(written):
    with written.stopped():
        umount = subprocess.Popen(["umount", "-i", "--no-canonicalize", written.path])
        wait_until(lambda: not mount_entry(written.path), "the mount has left the table")
        with pytest.raises(subprocess.TimeoutExpired):
            umount.wait(0.2)
    assert umount.wait() == 0
    written.wait()


def test_a_killed_daemon_holds_up_no_sync_and_leaves_no_loop_device(written):
    loop = loop_of(written.path)
    with opened(written.path, os.O_RDONLY) as fd:
        written.daemon.kill()
        written.wait(-signal.SIGKILL)
        syncfs = "import ctypes; exit(-ctypes.CDLL(None).syncfs(0))"
        assert run("python3", "-c", syncfs, stdin=fd, check=False).returncode == 1
    assert "had died" in run(GPUNVME, "umount", f"{written.path}/").stderr
    assert not mount_entry(written.path)
    wait_until(lambda: loop not in loops(), "its loop device is free")


def test_a_daemon_that_is_killed_alone_in_its_mount_namespace_ends(make_volume, needs_root):
    """Its exit unmounts, and must not wait for its own answer."""
    volume = make_volume().format(size="16M")
    run("unshare", "--mount", MOUNT, volume.source, volume.path)
    [pid] = daemons_with(volume.path)
    loop = loop_of(f"/proc/{pid}/root{volume.path}")
    pidfd = os.pidfd_open(pid)
    os.kill(pid, signal.SIGKILL)
    ended = select.select([pidfd], [], [], 30)[0]
    os.close(pidfd)
    if not ended:  # or every later sync on this machine would hang
        major, minor = map(int, loop[0].split(":"))
        abort = f"mount -t fusectl none /mnt; echo 1 >/mnt/{major << 20 | minor}/abort"
        run("unshare", "--mount", "sh", "-ec", abort)
    assert ended
    wait_until(lambda: loop not in loops(), "its loop device is free")


def test_unmounting_one_of_two_mounts_commits_and_returns(written, scratch):
    (scratch / "bound").mkdir()
    run("mount", "--bind", written.path, scratch / "bound")
    run(GPUNVME, "umount", scratch / "bound")
    written.kill()
    assert (written.mount() / "f").read_bytes() == DATA


def test_a_busy_mount_and_a_plain_folder_are_refused(volume):
    with opened(volume / "f"):
        result = run(GPUNVME, "umount", volume.path, check=False)
        assert (result.returncode, "busy" in result.stderr) == (1, True)
        assert run(BUILD / "bin/umount.gpunvme", volume.path, check=False).returncode == 32
    assert_refused([GPUNVME, "umount", volume.folder], "no gpunvme volume", volume.folder)
    assert mount_entry(volume.path)


def test_a_root_with_no_loop_devices_mounts_plainly_and_says_so(scratch, make_volume, needs_root):
    volume = make_volume().format(size="16M")
    script = """
        "$1" --foreground -o commit=3600,nosymfollow "$3" "$4" &
        trap 'kill $! 2>&- || :' EXIT
        until findmnt -no FSTYPE,SOURCE "$4"; do kill -0 $!; sleep 0.01; done
        echo kept >"$4/f"; "$2" umount "$4"; cp "$3" copy.img; wait $!
    """
    result = in_private_dev(scratch, script, MOUNT, GPUNVME, volume.source, volume.path)
    assert result.stdout.split() == ["fuse.gpunvme", volume.source]
    assert "will not commit (no loop device" in result.stderr
    assert (make_volume(devices=[scratch / "copy.img"]).mount() / "f").read_text() == "kept\n"


# Runs a script as root, with our helpers in /sbin and `as_user` for an ordinary user's commands.
PRELUDE = f"""
    as_user() {{ setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"; }}
    mknod /dev/loop-control c 10 237
    for n in $(seq 0 31); do mknod /dev/loop$n b 7 $n; done
    export PATH=$PWD/bin:$PATH
    mount -t tmpfs none /sbin
    for type in gpunvme fuse.gpunvme fuseblk.gpunvme; do
        ln -s $PWD/bin/mount.gpunvme /sbin/mount.$type
        ln -s $PWD/bin/gpunvme /sbin/umount.$type
    done
    cd home
    trap 'umount -ifl mnt 2>&- || :' EXIT
    as_user mkdir mnt
    as_user mkfs.gpunvme -q --size 32M vol.img
    shown() {{ findmnt -no VFS-OPTIONS mnt; }}
"""


@pytest.fixture
def installed(scratch, needs_root):
    for folder in ("bin", "lib", "home"):
        (scratch / folder).mkdir()
    os.chown(scratch / "home", NOBODY, NOBODY)
    for program in (MKFS, MOUNT, GPUNVME):
        shutil.copy(program, scratch / "bin")
    shutil.copy(BUILD / "lib/libgpunvme.so.0", scratch / "lib")
    return lambda script: in_private_dev(scratch, PRELUDE + script)


@pytest.mark.parametrize("command", ["as_user umount", "as_user gpunvme umount", "umount"])
def test_unmounting_a_users_mount_waits(installed, scratch, make_volume, command):
    (scratch / "home/data").write_bytes(DATA)
    result = installed(f"""
        as_user mount.gpunvme -o commit=3600 vol.img "$PWD/mnt"
        as_user cp data mnt/f
        {command} mnt
        cp vol.img copy.img
    """)
    assert result.stderr == ""
    wait_until(lambda: not daemons_with(scratch / "home/mnt"), "the daemon exits")
    assert digest(scratch / "home/copy.img") == digest(scratch / "home/vol.img")
    assert (make_volume(devices=[scratch / "home/copy.img"]).mount() / "f").read_bytes() == DATA


@pytest.mark.parametrize("who", ["as_user", ""], ids=["user", "root"])
def test_umount_reports_a_failed_commit(installed, who):
    """The daemon may not write past the first MiB of a file."""
    result = installed(f"""
        {who} prlimit --fsize={MIB} mount.gpunvme -o commit=3600 vol.img mnt
        {who} touch mnt/f
        {who} umount mnt || echo $?
        shown || echo unmounted
    """)
    assert result.stdout.split() == ["32", "unmounted"]
    assert "the last commit failed" in result.stderr


@pytest.mark.parametrize("listed", [False, True], ids=["by hand", "in fstab"])
def test_remounting_read_only_commits_and_can_be_undone(installed, listed):
    options = "allow_suid,allow_dev,nosymfollow,commit=3600,cache=8M"
    result = installed(f"""
        echo "$PWD/vol.img $PWD/mnt gpunvme {options} 0 0" >fstab
        mount --fstab fstab --all; shown
        {"" if listed else ": >fstab"}
        echo kept >mnt/f; ln -s f mnt/link
        cat mnt/link || echo not followed
        mount --fstab fstab -o remount,ro mnt; shown
        cp vol.img copy.img
        touch mnt/g || echo refused
        mount --fstab fstab -o remount,rw,noexec mnt; shown
        touch mnt/g
        umount mnt
        mount -t gpunvme copy.img mnt; shown; cat mnt/f
    """)
    assert result.stdout.splitlines() == [
        "rw,noatime,nosymfollow",
        "not followed",
        "ro,noatime,nosymfollow",
        "refused",
        "rw,noexec,noatime,nosymfollow",
        "rw,nosuid,nodev,noatime",
        "kept",
    ]


def test_remounting_with_sync_reaches_the_daemon(written):
    run(MOUNT, written.source, written.path, "-o", "remount,sync")
    os.truncate(written / "f", 5)
    written.kill()
    assert (written.mount() / "f").read_bytes() == DATA[:5]


def test_a_remount_refuses_what_it_cannot_change(written):
    def refusal(options):
        result = run(MOUNT, written.source, written.path, "-o", f"remount,{options}", check=False)
        assert result.returncode == 32
        return result.stderr

    for option in ("commit=1", "cache=8M", "nodiscard", "nodirect", "allow_other", "dirsync"):
        assert f"{option.split('=')[0]}" in refusal(option)
    with opened(written / "f"):
        assert "open for writing" in refusal("ro")


def remount_rw(volume, check=True):
    return run(MOUNT, volume.source, volume.path, "-o", "remount,rw", check=check)


def test_a_mount_that_began_read_only_turns_writable_once_it_is_alone(written, make_volume):
    written.remount("ro")
    other = make_volume(devices=written.members, fsck=False).mount("ro")
    assert "stays read-only" in remount_rw(written, check=False).stderr
    assert "ro" in mount_entry(written.path)[2]
    with fails_with(errno.EROFS):
        (written / "g").touch()
    other.unmount()
    assert "already mounted" in run(FSCK, "-y", written.source, check=False).stderr
    with opened(written / "f", os.O_RDONLY) as fd:
        remount_rw(written)
        (written / "f").write_bytes(b"new")
        assert os.read(fd, 9) == b"new"
    assert "already mounted" in run(FSCK, "-n", written.source, check=False).stderr
    run("sync", written / "f")
    written.kill()
    assert (written.mount() / "f").read_bytes() == b"new"


@pytest.mark.threads
def test_a_remount_migrates_version_1_while_it_is_read(own_mounts, make_volume):
    volume = make_volume(members=2, meta=True)
    if ENCRYPTED:
        (volume.format(size="16M").mount() / "f").write_bytes(DATA)
        volume.unmount()
    else:
        for device in volume.devices:
            device.write_bytes(
                gzip.decompress((ROOT / f"tests/data/v1/{device.name}.gz").read_bytes())
            )
    files = [path for path in volume.mount("ro").path.iterdir() if path.is_file()]

    def heads():
        for path in files:
            with opened(path, os.O_RDONLY | os.O_DIRECT) as fd:
                yield os.read(fd, 20_000)

    before = list(heads())
    with ThreadPoolExecutor(1) as thread:
        remounted = thread.submit(remount_rw, volume)
        while not remounted.done():
            assert list(heads()) == before
        remounted.result()
    (volume / "done").write_bytes(DATA)
    assert list(heads()) == before
    assert (volume.remount("rw") / "done").read_bytes() == DATA


def aborters_of(volume):
    for pid in daemons_with(b"gpunvme-aborter"):
        with contextlib.suppress(OSError):  # another test's may end meanwhile
            if f"PPid:\t{volume.pid}\n" in Path(f"/proc/{pid}/status").read_text():
                yield os.pidfd_open(pid)


@pytest.mark.parametrize("end", ["unmount", "kill", "lazy"])
def test_no_process_or_loop_device_outlives_a_mount(written, end):
    loop, [aborter] = loop_of(written.path), aborters_of(written)
    if end == "lazy":
        with opened(written / "f") as fd:
            run(GPUNVME, "umount", "-l", written.path)
            os.write(fd, b"late")
        written.wait()
    else:
        getattr(written, end)()
    assert select.select([aborter], [], [], 30)[0]
    os.close(aborter)
    wait_until(lambda: loop not in loops(), "its loop device is free")
    if end == "lazy":
        assert (written.mount() / "f").read_bytes() == b"late" + DATA[4:]


def test_mount_and_umount_work_in_another_namespace(installed):
    result = installed("""
        mkfifo ready
        unshare --mount sh -c 'echo >ready; exec sleep 100' &
        trap 'kill $!' EXIT
        read -r _ <ready
        mount -N $! -t gpunvme -o commit=3600 "$PWD/vol.img" "$PWD/mnt"
        shown || echo not here
        echo kept >/proc/$!/root$PWD/mnt/f
        umount -N $! "$PWD/mnt"
        mount -t gpunvme vol.img mnt; cat mnt/f; umount mnt
    """)
    assert (result.stdout, result.stderr) == ("not here\nkept\n", "")


def test_the_kernel_reads_ahead_in_whole_requests(written):
    device = loop_of(written.path)[0]
    assert Path(f"/sys/class/bdi/{device}-fuseblk/read_ahead_kb").read_text() == "1024\n"
