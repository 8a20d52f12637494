"""Small files, small writes and aged files, beside O_DIRECT on the file system under the volume.

Beside batches the peer gets its best count of threads, and ours has one thread and 256 files in a
call. Each round creates its files and then reads them, so both sides have their metadata in memory.
Writes are durable before the clock stops. The fresh file is made anew each round. `stat` is of
another file, past the kernel's cache, 2,000 times a second.
"""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from costs import metered
from harness import Bench, Rates, Row, fastest, write_image
from mounts import Gpunvme
from volume import BUILD, GIB, KIB, MIB, Volume, run, wait_until

WORKER = BUILD / "tests/bench/files_work"
THREADS = [1, 4, 16, 64]
SIZES = {"64 KiB": 64 * KIB, "1 MiB": MIB, "8 MiB": 8 * MIB}
OVERWRITES_PER_GIB = 100_000
PAIRS = 2000
STATS = 1500


def work(volume: Volume | None, *words: object) -> float:
    """The last two words are the count and the size of its operations."""
    output, usage = metered(WORKER, *words, volume=volume)
    count, size_bytes = int(str(words[-2])), int(str(words[-1]))
    return usage.rate(float(output), count, count * size_bytes)


def measure_files(bench: Bench, volume: Volume, way: str, size: str) -> None:
    how = "one at a time" if way == "library" else "by name in batches"
    titles = {verb: f"files: {verb} files of {size}, {how}" for verb in ("create", "read")}
    if not bench.wants(*titles.values()):
        return
    count = bench.size_bytes // (8 if SIZES[size] < MIB else 4) // SIZES[size]
    peers = [str(n) for n in (THREADS if way == "by-name" else [1])]
    reads = {name: Rates(name) for name in [way, *peers]}

    def create_and_read(name: str, seed: int) -> float:
        ours = volume if name == way else None
        folder = (volume.path if ours else bench.folder) / "files"
        folder.mkdir()
        rate = work(ours, "create", name, folder, seed, count, SIZES[size])
        read = work(ours, "read", name, folder, seed, count, SIZES[size])
        if len(reads[name].values) < bench.rounds:
            reads[name].values.append(read)
        else:
            reads[name].counted = read  # type: ignore[assignment]
        shutil.rmtree(folder)
        run("sync", "-f", folder.parent, bench.folder)
        return rate

    creates = bench.take_turns({name: partial(create_and_read, name) for name in reads})
    for title, rates in zip(titles.values(), (creates, reads), strict=True):
        best = fastest(*(rates[name] for name in peers))
        peer = Rates(f"`O_DIRECT`, threads: {best.name}", best.values)
        bench.add(Row(title, "k/s", 0.7 if way == "library" else 1, rates[way], peer))


def measure_overwrites(bench: Bench, volume: Volume) -> None:
    title, count = "files: 64 KiB writes into an open file", bench.size_bytes // 8 // (64 * KIB)
    if not bench.wants(title):
        return

    def overwrite(ours: Volume | None, way: str, path: Path, seed: int) -> float:
        return work(ours, "overwrite", way, path, seed, count, 64 * KIB)

    paths = [write_image(at / "open", count * 64 * KIB) for at in (volume.path, bench.folder)]
    rates = bench.take_turns(
        {
            "ours": partial(overwrite, volume, "library", paths[0]),
            "`O_DIRECT`": partial(overwrite, None, "1", paths[1]),
        }
    )
    bench.add(Row(title, "k/s", 0.7, *rates.values()))
    for path in paths:
        path.unlink()


def stats(volume: Volume, seed: int) -> float:
    (volume / "other").touch()
    return float(run(WORKER, "stat", "library", volume / "other", seed, STATS, 0).stdout)


def stats_beside_pairs(volume: Volume, seed: int) -> float:
    words = [WORKER, "pairs", "library", volume / "aged", seed, 25 * PAIRS, 4 * KIB]
    with subprocess.Popen([str(word) for word in words]) as load:
        try:
            before = (volume / "aged").stat().st_mtime_ns
            wait_until(lambda: (volume / "aged").stat().st_mtime_ns != before, "the load")
            rate = stats(volume, seed)
            assert load.poll() is None, "the load ended first"
        finally:
            load.kill()
    return rate


def measure_aged(bench: Bench, volume: Volume) -> None:
    count = OVERWRITES_PER_GIB * bench.size_bytes // GIB
    title = f"files: a write and a read after {count:,} scattered overwrites"
    stat_title = "files: another process's `stat` meanwhile, as 1 / p99"
    if not bench.wants(title, stat_title):
        return
    run(WORKER, "age", "library", volume / "aged", 0, count, bench.size_bytes, timeout=3600)

    def pairs(name: str, seed: int) -> float:
        if name == "fresh":
            run(WORKER, "age", "library", volume / name, 0, 0, bench.size_bytes, timeout=3600)
        return work(volume, "pairs", "library", volume / name, seed, PAIRS, 4 * KIB)

    if bench.wants(title):
        runs = {"aged": partial(pairs, "aged"), "ours on a fresh file": partial(pairs, "fresh")}
        bench.add(Row(title, "k/s", 0.5, *bench.take_turns(runs).values()))
    if bench.wants(stat_title):
        ways = {"loaded": stats_beside_pairs, "with no such load": stats}
        rates = bench.take_turns({name: partial(way, volume) for name, way in ways.items()})
        bench.add(Row(stat_title, "k/s", 0.5, *rates.values()))


def measure(bench: Bench) -> None:
    with Gpunvme(bench.folder, 5 * bench.size_bytes // 2 + 256 * MIB) as mount:
        measure_files(bench, mount.volume, "library", "64 KiB")
        for size in SIZES:
            measure_files(bench, mount.volume, "by-name", size)
        measure_overwrites(bench, mount.volume)
        measure_aged(bench, mount.volume)
