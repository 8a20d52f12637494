"""gpunvme defrag on a mounted volume."""

import errno
import fcntl
import json
import mmap
import os
import random
import subprocess
import threading

import pytest
from probes import BLOCK, GPUNVME, crc32c, flip_bit, held, run_as_nobody, store
from volume import CHEAP, ENCRYPTED, MIB, run, wait_until

DEFRAG_IOCTL, CALL_BYTES = 0xC0A047C8, 160


def age(path, size=8 * MIB):
    """Between the rounds there is a commit, so later overwrites take the gaps of earlier ones."""
    data, rng = bytearray(store(path, size)), random.Random(1)
    with open(path, "r+b", buffering=0) as file:
        for _ in range(3):
            for off in rng.sample(range(0, size, BLOCK), 150):
                data[off : off + BLOCK] = rng.randbytes(BLOCK)
                os.pwrite(file.fileno(), data[off : off + BLOCK], off)
            os.fsync(file.fileno())
    return data


def defrag(*paths, status=0):
    result = run(GPUNVME, "defrag", "--json", *paths, check=False)
    assert result.returncode == status, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


@pytest.mark.parametrize("encrypted", [False, True])
def test_aged_files_become_one_extent_with_their_bytes_and_times(encrypted, make_volume, scratch):
    (scratch / "key").write_text("a passphrase")
    keyed, volume = encrypted and not ENCRYPTED, make_volume(fsck=not encrypted, members=2)
    volume.format(*["--key-file", scratch / "key", *CHEAP] if keyed else [])
    volume.mount(*[f"key_file={scratch}/key"] if keyed else [])
    paths = [volume / "a\nb", volume / "c"]
    files = [age(path) for path in paths]
    before = [path.stat() for path in paths]
    reports, _ = defrag(*paths)
    assert [report["file"] for report in reports] == list(map(str, paths))
    assert all(report["extents_before"] > 500 and report["extents"] == 1 for report in reports)
    assert run(GPUNVME, "defrag", paths[0]).stdout.endswith("a\\x0ab: 1 -> 1 extents, 0 B moved\n")
    volume.kill()
    volume.mount(*volume.options)
    for path, data, old in zip(paths, files, before, strict=True):
        new = path.stat()
        assert (new.st_mtime_ns, new.st_ctime_ns) == (old.st_mtime_ns, old.st_ctime_ns)
        assert held(path)["extent_count"] == 1 and path.read_bytes() == data


def test_views_and_host_calls_read_on_and_give_the_old_blocks_back(mounted, start):
    path = mounted / "file"
    crc = crc32c(age(path, 2 * MIB)[MIB : MIB + 32 * BLOCK])
    free_bytes, client = mounted.free_bytes(), start(path)
    assert client("read", MIB, 32 * BLOCK)[:2] == [32 * BLOCK, crc] and client("view")[0] == 0
    assert defrag(path)[0][0]["extents"] == 1
    store(mounted / "next", 8 * MIB, seed=5)
    assert client("kernel", MIB, 32 * BLOCK) == [0, crc] and client("put")[0] == 0
    os.remove(mounted / "next")
    wait_until(lambda: mounted.free_bytes() >= free_bytes, "the old blocks are free")
    assert client("read", MIB, 32 * BLOCK)[:2] == [32 * BLOCK, crc]


def test_no_write_or_store_is_lost_meanwhile(volume):
    path, stop = volume / "file", threading.Event()
    data = age(path)

    def change(file, mapped):
        rng = random.Random(2)
        while not stop.is_set():
            off, new = rng.randrange(len(data) - 9000), rng.randbytes(rng.randrange(1, 9000))
            data[off : off + len(new)] = new
            if off % 2:
                os.pwrite(file.fileno(), new, off)
            else:
                mapped[off : off + len(new)] = new
                mapped.flush()

    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        writer = threading.Thread(target=change, args=(file, mapped))
        writer.start()
        try:
            rivals = [
                subprocess.Popen([GPUNVME, "defrag", path], stdout=subprocess.DEVNULL)
                for _ in range(2)
            ]
            defrag(path)
            assert [rival.wait() for rival in rivals] == [0, 0]
        finally:
            stop.set()
            writer.join()
    assert defrag(path)[0][0]["extents"] == 1
    assert (volume.remount() / "file").read_bytes() == data


def test_a_writer_does_not_make_it_copy_the_file_over_and_over(volume):
    path, stop = volume / "file", threading.Event()
    size = len(age(path))

    def overwrite(file):
        rng = random.Random(3)
        while not stop.wait(0.0005):
            os.pwrite(file.fileno(), bytes(BLOCK), rng.randrange(0, size, BLOCK))

    with open(path, "r+b") as file:
        writer = threading.Thread(target=overwrite, args=(file,))
        writer.start()
        try:
            reports, _ = defrag(*[path] * 4)
        finally:
            stop.set()
            writer.join()
    assert 0 < max(report["moved_bytes"] for report in reports) <= 2 * size


@pytest.mark.parametrize("victim", ["command", "daemon"])
def test_a_kill_halfway_loses_neither_bytes_nor_space(victim, volume):
    path = volume / "file"
    data, free_bytes = age(path, 16 * MIB), volume.free_bytes()
    with open(path, "r+b") as file:
        call = bytearray(CALL_BYTES)
        fcntl.ioctl(file, DEFRAG_IOCTL, call)
        assert any(call[-24:-16]) and not any(call[-8:]), "it has moved some, and is not done"
    if victim == "daemon":
        volume.kill()
        volume.mount()
    assert volume.free_bytes() >= free_bytes - 16 * BLOCK
    assert defrag(path)[0][0]["extents"] == 1
    assert (volume.remount() / "file").read_bytes() == data


def test_damage_is_reported_and_not_laundered(volume):
    path = volume / "file"
    data = store(path, 2 * MIB)
    with open(path, "r+b") as file:
        for off in range(0, len(data), 8 * BLOCK):
            os.pwrite(file.fileno(), data[off : off + BLOCK], off)
        os.fsync(file.fileno())
    extent = held(path)["extents"][2]
    assert extent["file_block"] == 8
    place = MIB + extent["volume_block"] * BLOCK
    flip_bit(volume.members[0], place)
    (report,), message = defrag(path, status=4)
    assert (report["extents"], report["damaged_bytes"]) == (3, BLOCK) and "damaged" in message
    with pytest.raises(OSError, match="Input/output"):
        (volume.remount() / "file").read_bytes()
    flip_bit(volume.members[0], place)


def test_what_it_cannot_do_is_refused_and_the_rest_is_done(volume, scratch):
    age(volume / "file", MIB)
    store(scratch / "plain", 1)
    os.mkfifo(volume / "fifo")
    bad = [volume / "missing", volume.path, volume / "fifo", scratch / "plain"]
    (report,), messages = defrag(*bad, volume / "file", status=1)
    causes = ["No such file", "not a regular", "not a regular", "not on a mounted gpunvme"]
    assert all(cause in line for cause, line in zip(causes, messages.splitlines(), strict=True))
    assert report["extents"] == 1
    assert "name a file" in defrag(status=2)[1]
    assert "Read-only" in defrag(volume.remount("ro") / "file", status=1)[1]


def test_it_takes_the_right_to_write(make_volume, scratch, needs_root):
    path = make_volume().format().mount("allow_other") / "file"
    age(path, MIB)
    path.chmod(0o644)
    result = run_as_nobody(scratch, GPUNVME, "defrag", path, check=False)
    assert result.returncode == 1 and "permission to write" in result.stderr
    with open(path, "rb") as file, pytest.raises(OSError) as refusal:
        fcntl.ioctl(file, DEFRAG_IOCTL, bytearray(CALL_BYTES))
    assert refusal.value.errno == errno.EBADF and held(path)["extent_count"] > 1
    path.chmod(0o666)
    assert "-> 1 extents" in run_as_nobody(scratch, GPUNVME, "defrag", path).stdout
