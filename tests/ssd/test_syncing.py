"""sync and umount on a volume that is named by PCI addresses."""

import os
import re
import signal
import subprocess
import time

import pytest
from volume import MIB, MOUNT, mount_entry, run, threads

from ssd.ssd import OWN

DATA = bytes(range(256)) * (MIB // 256)
PIECE = 65536


@pytest.mark.parametrize("count", [1, 21])
def test_syncfs_and_umount_reach_the_medium(own_mounts, make_ssd, make_volume, count):
    """Twenty-one addresses are longer than a file's name can be."""
    addresses = [make_ssd(size=16 * MIB).address for _ in range(count)]
    volume = make_volume(devices=addresses).format(size=None).mount("commit=3600")
    assert mount_entry(volume.path)[:2] == (",".join(addresses[:19]), "fuseblk.gpunvme")
    (volume / "synced").write_bytes(DATA)
    run("sync", "--file-system", volume.path)
    volume.kill()
    (volume.mount("commit=3600") / "unmounted").write_bytes(DATA)
    run("umount", "-i", volume.path)
    volume.daemon.kill()
    volume.daemon.wait()
    volume.daemon = None
    assert {path.name: path.read_bytes() for path in volume.mount().path.iterdir()} == {
        "synced": DATA,
        "unmounted": DATA,
    }


def test_a_read_only_mount_turns_writable(own_mounts, make_ssd, make_volume):
    volume = make_volume(devices=[make_ssd(size=16 * MIB).address]).format(size=None).mount("ro")
    run(MOUNT, volume.source, volume.path, "-o", "remount,rw")
    (volume / "f").write_bytes(DATA)
    assert (volume.remount() / "f").read_bytes() == DATA


def waiting_threads(pid):
    """Those that no signal can wake, each with how often it has run."""
    return {
        (tid, *re.findall(r"ctxt_switches:\s+(\d+)", status))
        for tid, status in threads(pid).items()
        if "(disk sleep)" in status
    }


def comes_to_wait(pid):
    for _ in range(20):
        before = waiting_threads(pid)
        time.sleep(0.1)
        if before & waiting_threads(pid):
            return True
    return False


def punch(path, offset):
    return subprocess.Popen(["fallocate", "--punch-hole", f"-o{offset}", f"-l{PIECE}", path])


def test_a_daemon_that_is_killed_while_it_drops_pages_ends(make_ssd, make_volume, needs_root):
    """Or its mount would hold up every later sync on the machine."""
    ssd = make_ssd(faulty_queues=OWN)
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    (volume / "f").write_bytes(DATA)
    volume.remount("commit=3600")
    with open(volume / "f", "r+b") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        assert punch(volume / "f", 0).wait() == 0
        os.pread(file.fileno(), 1, MIB - 1)  # after these two, only data is left to read
        # A worker that has the read itself finishes it before the punch, so it may take some tries.
        for offset in range(PIECE, MIB - PIECE, PIECE):
            ssd.stall = 1
            os.posix_fadvise(file.fileno(), offset, PIECE, os.POSIX_FADV_WILLNEED)
            with punch(volume / "f", offset):
                if not comes_to_wait(volume.pid):
                    ssd.stall = 0
                    continue
                try:
                    volume.daemon.kill()
                    volume.daemon.wait(20)
                finally:
                    run("umount", "-i", "--force", "--lazy", volume.path)
                    ssd.stall = 0
            break
    assert volume.daemon.returncode is not None, "the daemon never waited for the pages"
    volume.wait(-signal.SIGKILL)
