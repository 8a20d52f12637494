"""Write views and tickets, when the client, the daemon or the SSD fails."""

import errno
import time

import pytest
from probes import BLOCK, WRITING, crc32c, holds_nothing, store
from ssd.ssd import ALWAYS, CLIENTS
from volume import wait_until

SIZE = 40 * BLOCK + 17
OFF, N = 100, 60 * BLOCK  # ragged at both ends, and past the end of the file


@pytest.fixture
def rig(make_ssd, make_volume, monkeypatch):
    """Makes (ssd, volume, the path of a file on it, the file's bytes) for a path."""
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")

    def make(path="direct", **fields):
        monkeypatch.setenv("GPUNVME_PATH", path)
        ssd = None if path == "proxy" else make_ssd(faulty_queues=CLIENTS, **fields)
        volume = make_volume(devices=ssd and [ssd.address]).format(size=None if ssd else "256M")
        volume.mount()
        return ssd, volume, volume / "file", store(volume / "file", SIZE)

    return make


@pytest.mark.parametrize("path", ["proxy", "relay", "direct"])
def test_a_kill_leaves_the_old_contents_or_the_new(path, rig, start):
    _, _, file, old = rig(path)
    for end in ("kill", "exit"):
        client = start(file, **WRITING)
        assert client("writable", OFF, N)[:2] == [0, path] and client("store", OFF, N) == [N]
        getattr(client, end)()
        wait_until(lambda: holds_nothing(file), "the daemon holds nothing")
        assert file.read_bytes() == old
    for turn in range(5):
        client = start(file, **WRITING)
        assert client("rewrite", OFF, N) == ["looping"]
        time.sleep(turn * 0.0013)
        client.kill()
        wait_until(lambda: holds_nothing(file), "the daemon holds nothing")
        now = file.read_bytes()
        assert now == old[:OFF] + now[OFF : OFF + 1] * N


@pytest.mark.parametrize("path", ["proxy", "direct"])
def test_a_killed_daemon_leaves_the_old_contents(path, rig, start):
    _, volume, file, old = rig(path)
    client = start(file, **WRITING)
    assert client("writable", OFF, N)[:2] == [0, path] and client("store", OFF, N) == [N]
    store(volume / "other", 1)  # a commit, while the view's blocks are on the medium
    volume.kill()
    assert client("put")[0] == -errno.ENOTCONN
    client.exit()
    volume.mount()
    assert file.read_bytes() == old


@pytest.mark.in_memory
def test_a_failed_lost_or_reset_write_publishes_nothing(rig, start):
    ssd, volume, file, old = rig(timeout_ms=2000, mdts=4)  # so a write is several commands
    client = start(file, GPUNVME_TIMEOUT_MS=700, **WRITING)

    def write(fault, value):
        assert client("writable", OFF, N)[:2] == [0, "direct"]
        setattr(ssd, fault, value)
        result = client("store", OFF, N)[0]
        setattr(ssd, fault, 0)
        return result

    assert write("fail_command", 3) == -errno.EIO
    assert client("put")[0] == -errno.EIO and "write met a media error" in client.line
    assert write("drop_completions", ALWAYS) == -errno.ETIMEDOUT
    assert client("put")[0] == -errno.ETIMEDOUT
    assert write("delay_us", 0) == N
    ssd.fatal = 1
    store(volume / "other", BLOCK)
    assert client("put")[0] == -errno.ETIMEDOUT and "reset" in client.line
    assert file.read_bytes() == old
    assert write("delay_us", 0) == N and client("put") == [0]
    assert file.read_bytes() == old[:OFF] + b"W" * N


@pytest.mark.parametrize("path", ["relay", "direct"])
def test_a_put_waits_for_reads_that_were_never_awaited(path, rig, start):
    ssd, _, file, data = rig(path)
    client = start(file)
    assert client("view", 16)[:2] == [0, path]
    ssd.stall = 1
    assert client("leak", 32) == [0]
    wait_until(lambda: ssd.commands_held == 7, "tickets hold just under half of the queue")
    queues = ssd.client_queues
    client.send("put")
    assert not client.answers_within(0.2)
    ssd.stall = 0
    assert client.receive() == [0] and ssd.client_queues == queues
    assert client("view", 16)[0] == 0 and client("kernel", 0, SIZE) == [0, crc32c(data)]


def test_a_put_ends_the_queue_of_a_ticket_that_is_never_answered(rig, start):
    ssd, _, file, data = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=700)
    assert client("view", 16)[:2] == [0, "direct"]
    ssd.stall = 1
    assert client("leak", 1) == [0]
    assert client("put")[0] == -errno.ETIMEDOUT and "no kernel awaited" in client.line
    assert ssd.commands_held == 0
    ssd.stall = 0
    assert client("view", 16)[0] == 0 and client("kernel", 0, SIZE) == [0, crc32c(data)]
