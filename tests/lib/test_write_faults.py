"""Host writes when the volume is full, or the SSD or the writer fails."""

import errno
import os

import pytest
from probes import BLOCK, WRITING, holds_nothing, run_as_nobody, store
from ssd.ssd import CLIENTS
from volume import BUILD, MIB, run, wait_until

on_an_ssd = pytest.mark.parametrize("path", ["direct", "relay"], indirect=True)


def test_a_write_is_on_the_medium_after_fsync(path, mounted, start):
    old = store(mounted / "file", MIB)
    client = start(mounted / "file", **WRITING)
    assert client.path == path
    assert client("write", 100, 2 * MIB, "device") == [2 * MIB]
    assert client("fsync") == [0]
    client.exit()
    mounted.kill()
    assert (mounted.mount() / "file").read_bytes() == old[:100] + b"W" * 2 * MIB


@pytest.mark.parametrize("path", ["proxy", "direct"], indirect=True)
def test_a_full_volume_takes_what_was_set_aside_and_then_what_fits(path, mounted, start):
    with open(mounted / "file", "wb") as file, open(mounted / "filler", "wb") as filler:
        os.posix_fallocate(file.fileno(), 0, 4 * MIB)
        os.posix_fallocate(filler.fileno(), 0, mounted.free_bytes() - MIB)
    client = start(mounted / "file", **WRITING)
    assert client("write", 0, 4 * MIB, "device") == [4 * MIB]
    (written,) = client("write", 4 * MIB, 4 * MIB)
    assert 0 < written <= MIB
    assert client("write", 9 * MIB, 4 * MIB)[0] == -errno.ENOSPC
    assert (mounted / "file").read_bytes() == b"W" * (4 * MIB + written)


@on_an_ssd
def test_a_media_error_publishes_nothing(path, mounted, start):
    old = store(mounted / "file", 4 * MIB)
    client = start(mounted / "file", **WRITING)
    mounted.ssd.faulty_queues, mounted.ssd.fail_command = CLIENTS, 3
    assert client("write", 5, 4 * MIB)[0] == -errno.EIO and "NVMe status" in client.line
    assert (mounted / "file").read_bytes() == old
    assert client("write", 0, 4 * MIB) == [4 * MIB]


@on_an_ssd
@pytest.mark.parametrize("ending", ["timeout", "kill"])
def test_a_write_that_hangs_is_stopped_before_its_blocks_are_freed(ending, path, mounted, start):
    old, ssd = store(mounted / "file", MIB), mounted.ssd
    client = start(mounted / "file", GPUNVME_TIMEOUT_MS=1500, **WRITING)
    ssd.faulty_queues, ssd.stall = CLIENTS, 1
    client.send("write", 0, MIB)
    wait_until(lambda: ssd.commands_held, "the SSD holds the write")
    if ending == "timeout":
        assert client.receive()[0] == -errno.ETIMEDOUT
        assert ssd.commands_held == 0
    client.kill()
    wait_until(lambda: holds_nothing(mounted.path), "the daemon holds nothing")
    assert ssd.commands_held == 0
    assert (mounted / "file").read_bytes() == old


@pytest.fixture
def crashing(make_ssd, make_volume, start):
    """(an SSD whose driver soon notices a crash, its volume, a client that writes "file")."""
    ssd = make_ssd(timeout_ms=2000, faulty_queues=CLIENTS)
    volume = make_volume(devices=[ssd.address]).format(size=None).mount("commit=3600")
    store(volume / "file", MIB)
    return ssd, volume, start(volume / "file", **WRITING)


def crash(ssd, volume):
    """The daemon finds the fatal status when it next needs the SSD."""
    ssd.fatal = 1
    run("dd", f"if={volume / 'file'}", "iflag=direct", "of=/dev/null", f"bs={BLOCK}", "count=1")


def test_a_write_rides_out_a_reset(crashing):
    ssd, volume, client = crashing
    ssd.stall = 1
    client.send("write", 0, MIB)
    wait_until(lambda: ssd.commands_held, "the SSD holds the write")
    crash(ssd, volume)
    ssd.stall = 0
    assert client.receive() == [MIB] and client("fsync") == [0]
    assert (volume / "file").read_bytes() == b"W" * MIB


def test_fsync_fails_if_the_ssd_crashed_with_a_clients_write_in_its_cache(crashing):
    ssd, volume, client = crashing
    old = (volume / "file").read_bytes()
    assert client("write", 0, MIB) == [MIB]
    crash(ssd, volume)
    assert client("fsync") == [-errno.EIO]
    client.exit()
    volume.kill()
    assert (volume.mount() / "file").read_bytes() == old


def test_an_ordinary_users_write_drops_privileges(make_volume, scratch, needs_root):
    volume = make_volume().format().mount("allow_other", "suid")
    store(volume / "file", MIB)
    (volume / "file").chmod(0o6777)
    os.setxattr(volume / "file", "security.capability", bytes([0, 0, 0, 2]) + bytes([1] * 16))
    answers = run_as_nobody(
        scratch, BUILD / "tests/lib/client", volume / "file", input=f"write 0 {MIB}\n", env=WRITING
    ).stdout.splitlines()
    assert answers[0].startswith("proxy") and answers[1].split() == [str(MIB)]
    assert (volume / "file").stat().st_mode & 0o7777 == 0o777
    assert os.listxattr(volume / "file") == []
