"""Scatter lists on a stream, and views with large tables, when a file, the SSD or a process fails.
The client's lists have SEGMENTS segments of each file: see `scatter` in client.cu."""

import errno
import time

import pytest
from probes import BLOCK, WRITING, crc32c, find_block, flip_bit, holds_nothing, store
from ssd.ssd import ALWAYS, CLIENTS
from volume import GIB, wait_until

NFILES, SEGMENTS, GAP = 3, 8, 77
SMALL, LARGE = 5000, 50000  # bytes in a segment, which decide how the call is enqueued


def make_files(volume, n):
    store(volume / "file", 1)
    return [store(volume / f"file{i}", SEGMENTS * n + GAP, seed=i + 1) for i in range(NFILES)]


def contents(volume):
    return [(volume / f"file{i}").read_bytes() for i in range(NFILES)]


def written(old, byte):
    half = (len(old) - GAP) // 2
    return byte * half + old[half : half + GAP] + byte * half


def test_a_wrong_checksum_fails_its_file_alone(mounted, start):
    data = make_files(mounted, LARGE)
    damaged = find_block(mounted.image, data[1][BLOCK:]) + 9
    flip_bit(mounted.image, damaged)
    client = start(mounted / "file")
    for n in SMALL, LARGE:
        half = SEGMENTS * n // 2
        last = data[2][:half] + data[2][half + GAP :][:half]
        assert client("scatter", NFILES, n) == [2 * half, -errno.EIO, 2 * half, crc32c(last)]
    flip_bit(mounted.image, damaged)


@pytest.mark.parametrize("path", ["direct"], indirect=True)
@pytest.mark.parametrize("n", [SMALL, LARGE])
@pytest.mark.in_memory
def test_a_failed_or_lost_write_publishes_nothing_of_its_file(mounted, start, n):
    old, ssd = make_files(mounted, n), mounted.ssd
    client = start(mounted / "file", GPUNVME_TIMEOUT_MS=700, **WRITING)
    assert client("scatter", NFILES, n)[0] == SEGMENTS * n
    ssd.faulty_queues, ssd.drop_completions = CLIENTS, ALWAYS
    assert client("scatter", NFILES, n, "write")[:NFILES] == [-errno.ETIMEDOUT] * NFILES
    ssd.drop_completions = 0
    assert contents(mounted) == old
    assert client("scatter", NFILES, n)[0] == SEGMENTS * n
    ssd.fail_command = 5
    results = client("scatter", NFILES, n, "write")[:NFILES]
    assert sorted(results) == [-errno.EIO, SEGMENTS * n, SEGMENTS * n]
    assert contents(mounted) == [
        data if result < 0 else written(data, b"W")
        for data, result in zip(old, results, strict=True)
    ]


@pytest.mark.parametrize("path", ["proxy", "direct"], indirect=True)
@pytest.mark.parametrize("victim", ["client", "daemon"])
def test_a_kill_leaves_each_file_all_of_one_list(mounted, start, victim):
    old = make_files(mounted, SMALL)
    for turn in range(3):
        client = start(mounted / "file", **WRITING)
        assert client("scatter", NFILES, SMALL, "rewrite") == ["looping"]
        time.sleep(turn * 0.0013)
        if victim == "daemon":
            store(mounted / "other", 1)  # a commit, among the client's steps
            mounted.kill()
        client.kill()
        if victim == "daemon":
            mounted.mount()
        wait_until(lambda: holds_nothing(mounted / "file"), "the daemon holds nothing")
        for before, now in zip(old, contents(mounted), strict=True):
            assert now == written(before, now[:1])


def test_a_write_view_keeps_many_checksums_in_host_memory(make_ssd, make_volume, start):
    volume = make_volume(devices=[make_ssd(size=4 * GIB).address]).format(size=None).mount()
    store(volume / "file", 0)
    client, off, n = start(volume / "file", **WRITING), 3 * GIB - 9 * BLOCK, 9 * BLOCK
    assert client("writable", 0, 3 * GIB)[:2] == [0, "direct"]
    assert client("store", off, n) == [n] and client("put") == [0]
    assert client("read", off, n) == [n, crc32c(b"W" * n)]
