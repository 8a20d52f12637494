"""`gpunvme stat` and `gpunvme top`, against work whose counts are known."""

import errno
import json
import os
import subprocess

import pytest
from probes import BLOCK, GPUNVME, WRITING, find_block, flip_bit, held, holds_nothing, store
from volume import MIB, run, wait_until


def moved(row):
    return row["bytes_in_place"] + row["bytes_staged"]


def test_each_scope_counts_its_own_share_and_keeps_it(path, mounted, start):
    for name in "ab":
        store(mounted / name, 4 * MIB, seed=ord(name))
    first = start(mounted / "a", GPUNVME_BUFFERS=2, **WRITING)
    second = start(mounted / "b")
    before = held(mounted.path)["stats"]
    assert first("read", 0, 4 * MIB)[0] == 4 * MIB and first("write", 0, MIB, "shared") == [MIB]
    assert second("ranges", 100, BLOCK)[0] == 0

    stats = held(mounted / "a")["stats"]
    file = stats["file"]
    assert moved(file) == 5 * MIB and file["bytes_written"] == MIB
    assert file["bytes_staged"] >= 4 * MIB and file["bank_waits"] > 0 and file["errors"] == 0
    assert 0 < file["doorbells"] <= file["commands"] == file["completions"]
    assert file["idle_polls"] < file["polls"] and file["completions_per_poll"] >= 1
    assert 0 < file["latency_p50_ns"] <= file["latency_p99_ns"] <= file["latency_p999_ns"]
    assert held(mounted / "b")["stats"]["file"]["commands"] == 100
    queues = {queue["pid"]: queue for queue in stats["queues"]}
    assert queues[second.process.pid]["owner"] == "host"
    assert queues[second.process.pid]["commands"] in (100, 101)  # a probe, on an SSD
    assert moved(stats["volume"]) - moved(before["volume"]) == 5 * MIB + 100 * BLOCK
    assert moved(stats["devices"][0]) - moved(before["devices"][0]) == 5 * MIB + 100 * BLOCK
    assert stats["devices"][0]["device"] == str(mounted.members[0])

    first.kill()
    second.exit()
    wait_until(lambda: holds_nothing(mounted.path), "the daemon holds nothing")
    after = held(mounted / "a")["stats"]
    assert after == stats | {"queues": [], "mount": after["mount"]}  # which has gone on to commit


def test_a_views_work_and_errors_are_counted_for_its_gpu_queue(path, mounted, start):
    data = store(mounted / "file", 64 * BLOCK)
    where = find_block(mounted.image, data[9 * BLOCK :])
    flip_bit(mounted.image, where)
    client = start(mounted / "file")
    assert client("view", 4)[0] == 0 and client("kernel", 0, len(data))[0] == -errno.EIO
    client("put")
    flip_bit(mounted.image, where)
    stats = held(mounted / "file")["stats"]
    (queue,) = [queue for queue in stats["queues"] if queue["owner"] == "gpu"]
    assert queue["depth"] == 4
    for row in (queue, stats["file"]):
        assert row["commands"] >= 64 and moved(row) == 63 * BLOCK and row["errors"] == 1
        assert row["slot_waits"] > 0 and row["doorbells"] > 0 and row["latency_p50_ns"] > 0
    assert stats["volume"]["errors"] == stats["devices"][0]["errors"] == 1
    assert held(mounted.path)["damaged_blocks"] == (path == "proxy")


def test_damage_that_the_mount_meets_counts_once_for_each_block(make_volume):
    def errors(name):
        stats = held(volume / name)["stats"]
        return stats["file"]["errors"], stats["volume"]["errors"]

    volume = make_volume(fsck=False).format(size="32M").mount()
    data = {name: store(volume / name, 2 * MIB, seed=ord(name)) for name in "ab"}
    volume.unmount()
    for name, block in [("a", 300), ("b", 9), ("b", 10)]:
        flip_bit(volume.members[0], find_block(volume.members[0], data[name][block * BLOCK :]))
    volume.mount()
    assert errors("a") == (0, 0)
    for _ in range(2):
        assert "Input/output error" in run("cat", volume / "a", check=False).stderr
        assert (errors("a"), errors("b")) == ((1, 1), (0, 1))
    assert run(GPUNVME, "scrub", volume.path, check=False).returncode
    assert (errors("a"), errors("b")) == ((1, 3), (2, 3))


def test_stat_gives_extents_and_the_settings_in_force(make_volume):
    volume = make_volume(members=14).format("--stripe", "64K", size="32M")
    volume.mount("cache=32M", "commit=7", "nodiscard")
    with open(volume / "comb", "wb", buffering=0) as file:
        for block in range(0, 1200, 2):
            os.pwrite(file.fileno(), b"x", block * BLOCK)
    env = os.environ | {"GPUNVME_TIMEOUT_MS": "1234"}
    report = json.loads(run(GPUNVME, "stat", "--json", volume / "comb", env=env).stdout)
    settings = {"cache_bytes": 32 * MIB, "commit_ms": 7000, "stripe_bytes": 65536, "discard": False}
    assert report.items() >= (settings | {"timeout_ms": 1234, "extent_count": 600}).items()
    assert [extent["file_block"] for extent in report["extents"]] == list(range(0, 1024, 2))
    assert [row["device"] for row in report["stats"]["devices"]] == list(map(str, volume.members))
    assert held(volume.path).items() >= (settings | {"mount": str(volume.path)}).items()
    text = run(GPUNVME, "stat", volume / "comb").stdout
    assert "and 584 more" in text and text.count("\ndevice ") == 14


def test_top_shows_what_happens_between_its_samples(make_volume, start):
    volume = make_volume().format().mount()
    store(volume / "file", MIB)
    client = start(volume / "file")
    assert client("ranges", 50, BLOCK)[0] == 0
    command = [GPUNVME, "top", "--json", "--interval", "0.02", volume.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as top:
        try:
            samples = (json.loads(line)["stats"] for line in top.stdout)
            assert next(samples)["volume"]["commands"] == 0
            assert client("ranges", 7, BLOCK)[0] == 0
            seen = 0
            while seen < 7:
                seen += next(samples)["queues"][0]["commands"]
            assert seen == 7 and next(samples)["volume"]["commands"] == 0
        finally:
            top.kill()
    table = run(GPUNVME, "top", "--count", "2", "--interval", "0.01", volume / "file").stdout
    assert table.count(f"pid {client.process.pid}, host") == table.count("\nfile ") == 2
    assert "\033" not in table


@pytest.mark.parametrize(
    "words, status, cause",
    [
        (["stat", "/"], 1, "not on a mounted gpunvme volume"),
        (["stat", "/dev/null"], 1, "not a regular file"),
        (["top", "/"], 1, "not on a mounted gpunvme volume"),
        (["top", "/no/such"], 1, "No such file"),
        (["top", "--interval", "nan", "/"], 2, "--interval: 'nan'"),
        (["top", "--count", "-1", "/"], 2, "--count: '-1'"),
        (["top"], 2, "name one"),
    ],
)
def test_bad_input_is_refused_with_its_cause(words, status, cause):
    result = run(GPUNVME, *words, check=False)
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr


def test_the_mounts_own_io_has_a_row(volume):
    store(volume / "file", 8 * MIB)
    run("sync", volume / "file")
    row = held(volume.path)["stats"]["mount"]
    assert 8 * MIB <= row["bytes_written"] < 9 * MIB and moved(row) < 10 * MIB
    (volume.remount() / "file").read_bytes()
    stats = held(volume.path)["stats"]
    assert moved(stats["mount"]) - stats["mount"]["bytes_written"] >= 8 * MIB
    assert stats["mount"]["commands"] >= 8 and stats["volume"]["commands"] == 0


def test_one_read_counts_every_damaged_block_that_it_meets(make_volume):
    volume = make_volume(fsck=False).format(size="32M").mount()
    data = store(volume / "file", 16 * BLOCK)
    volume.unmount()
    for block in (2, 5, 11):
        flip_bit(volume.members[0], find_block(volume.members[0], data[block * BLOCK :]))
    read = ["dd", f"if={volume.mount() / 'file'}", "iflag=direct", "bs=64K", "of=/dev/null"]
    assert run(*read, check=False).returncode
    report = held(volume.path)
    assert report["damaged_blocks"] == report["stats"]["mount"]["errors"] == 3
