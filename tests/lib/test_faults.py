"""What clients and the daemon do when the other, or the medium, lets them down."""

import errno
import os
import signal
import time

import pytest
from probes import (
    BLOCK,
    NO_VERIFY,
    crc32c,
    find_block,
    flip_bit,
    held,
    holds_nothing,
    store,
)
from volume import BUILD, MIB, run, wait_until, wait_until_asleep


def test_a_damaged_block_fails_only_the_reads_that_touch_it(path, mounted, start):
    data = store(mounted / "weights", 16 * BLOCK)
    where = find_block(mounted.image, data[6 * BLOCK :]) + 99
    flip_bit(mounted.image, where)
    client = start(mounted / "weights")
    assert client.path == path

    results = [-errno.EIO] + [8192] * 3 + [-errno.EIO] + [8192] * 4
    assert client("ranges", 8, 2 * BLOCK) == results
    assert client("batch", 8, 2 * BLOCK)[:9] == results and "checksum" in client.line
    assert start(mounted / "weights", GPUNVME_PATH="local")("batch", 8, 2 * BLOCK)[:9] == results
    for memory in ("", "shared", "device"):
        assert client("read", 0, len(data), memory)[0] == -errno.EIO
        assert "checksum" in client.line
        assert client("read", 0, 6 * BLOCK, memory) == [6 * BLOCK, crc32c(data[: 6 * BLOCK])]
    assert client("view")[:2] == [0, path]
    assert client("kernel", 7 * BLOCK, 9 * BLOCK) == [0, crc32c(data[7 * BLOCK :])]
    assert client("kernel", 6 * BLOCK + 1, 10)[0] == -errno.EIO
    assert client("put")[0] == -errno.EIO
    if path == "proxy":
        assert "weights" in mounted.log

    trusting = start(mounted / "weights", **NO_VERIFY)
    result, crc = trusting("read", 0, len(data))
    assert result == len(data) and crc != crc32c(data)
    flip_bit(mounted.image, where)


def test_killed_clients_leak_nothing_and_spare_the_others(path, mounted, start, scratch):
    store(scratch / "original", 2 * MIB + 5)
    store(mounted / "file", 2 * MIB + 5)
    free = mounted.free_bytes()
    survivor = start(mounted / "file", scratch / "original")
    assert survivor("loop", "host") == ["looping"]
    for turn in range(10):
        store(mounted / "doomed", 2 * MIB + 5)
        victim = start(mounted / "doomed", scratch / "original")
        assert victim.path == path
        assert victim("loop", ["host", "kernel"][turn % 2]) == ["looping"]
        (mounted / "doomed").unlink()
        time.sleep(turn / 1000)
        victim.kill()
    right, wrong = survivor("")
    assert right > 0 and wrong == 0
    survivor.exit()
    wait_until(lambda: holds_nothing(mounted / "file"), "the daemon holds nothing")

    def space_is_back():
        with open(mounted / "file") as file:
            os.fsync(file.fileno())
        return mounted.free_bytes() > free - MIB

    wait_until(space_is_back, "the removed files' blocks are free")


def test_a_stopped_client_keeps_its_snapshot_while_the_volume_is_refilled(path, mounted, start):
    data = store(mounted / "file", MIB // 4)
    client = start(mounted / "file")
    assert client("view")[:2] == [0, path]
    client.process.send_signal(signal.SIGSTOP)
    os.truncate(mounted / "file", 0)
    with pytest.raises(OSError, match="No space"), open(mounted / "filler", "wb") as filler:
        while True:
            filler.write(b"\xee" * MIB)
    client.process.send_signal(signal.SIGCONT)
    assert client("kernel", 0, len(data)) == [0, crc32c(data)]
    assert client("read", 0, 100)[0] == 0
    client.exit()


def test_a_killed_daemon_is_an_error_and_no_hang(path, mounted, start):
    data = store(mounted / "file", 10000)
    client = start(mounted / "file", GPUNVME_TIMEOUT_MS=2000)
    assert client("read", 0, 10000) == [10000, crc32c(data)]
    assert client("view")[:2] == [0, path]
    mounted.kill()
    assert client("read", 0, 10000, "")[0] == -errno.ENOTCONN
    assert client("kernel", 0, 10000)[0] == -errno.ETIMEDOUT
    assert client("put")[0] == -errno.ETIMEDOUT
    client.exit()


def test_a_stopped_daemon_is_a_timeout_and_then_recovers(volume, start):
    data = store(volume / "file", 10000)
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=1500)
    wait_until_asleep(volume.pid, 0.3)  # it has seen the writer go
    assert client("read", 0, 10000) == [10000, crc32c(data)]
    with volume.stopped():
        assert client("read", 0, 10000)[0] == -errno.ETIMEDOUT
    assert client("read", 0, 10000) == [10000, crc32c(data)]
    assert held(volume / "file")["queues"] == 1


def test_a_new_view_works_while_one_that_timed_out_is_still_held(volume, start):
    data = store(volume / "file", 10000)
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=1000)
    assert client("view")[0] == 0
    with volume.stopped():
        assert client("kernel", 0, 10000)[0] == -errno.ETIMEDOUT
    assert client("view")[0] == 0
    assert client("kernel", 0, 10000) == [0, crc32c(data)]


def test_a_child_forked_in_the_middle_of_another_threads_read_can_read(scratch):
    store(scratch / "file", BLOCK)
    env = os.environ | {"GPUNVME_BUFFERS": "1"}
    run(BUILD / "tests/lib/fork_storm", scratch / "file", env=env)


def test_nothing_runs_while_a_client_is_idle(path, mounted, start):
    store(mounted / "file", MIB)
    client = start(mounted / "file")
    assert client("read", 0, MIB)[0] == MIB
    assert client("view")[0] == 0 and client("kernel", 0, MIB)[0] == 0 and client("put") == [0]
    wait_until_asleep(client.process.pid, 0.3)
    if path == "proxy":  # an emulated SSD has to poll its registers
        wait_until_asleep(mounted.pid, 0.3)


def test_the_reason_names_what_is_missing(volume, scratch, start):
    store(volume / "file", 1)
    store(scratch / "file", 1)
    assert "vfio-pci" in start(volume / "file").reason
    assert "not on a gpunvme volume" in start(scratch / "file").reason
    assert "io_uring" in start(scratch / "file", wrapper=[BUILD / "tests/lib/no_uring"]).reason
    assert "GPUNVME_PATH" in start(volume / "file", GPUNVME_PATH="local").reason
