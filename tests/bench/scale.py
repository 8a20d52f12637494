"""Measures how a volume copes with size: `make bench-scale [ARGS=PART...]`.

It needs 18 GiB free in $TMPDIR."""

import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from rows_files import OVERWRITES_PER_GIB, PAIRS, WORKER, stats_beside_pairs, work
from rows_library import cold_read, ours
from volume import BUILD, GIB, KIB, MIB, Volume, run

FEW, MANY = 100_000, 1_000_000
ROUNDS = 10

missed = []


def report(what, value, unit, limit=None):
    verdict = ""
    if limit is not None:
        verdict = f"at most {limit}" + ("" if value <= limit else ": MISSED")
        if value > limit:
            missed.append(what)
    print(f"{what:<58} {value:>8.4g} {unit:<8} {verdict}", flush=True)


def seconds(action, *args, **kwargs):
    start = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - start


def peak_mib(volume):
    return volume.status("VmHWM") * KIB / MIB


def huge_volume(folder):
    with Volume(folder) as volume:
        formats, mounts = [], []
        for _ in range(7):
            volume.members[0].unlink(missing_ok=True)
            formats.append(seconds(volume.format, size="8T"))
            mounts.append(seconds(volume.mount))
            volume.unmount()
    report("format a sparse 8 TiB image", statistics.median(formats), "s", 1)
    report("mount it", statistics.median(mounts), "s", 1)


def each_name(volume, action, numbers):
    """Microseconds for each file."""
    root = os.open(volume.path, os.O_RDONLY)
    start = time.perf_counter()
    for number in numbers:
        action(f"sample-{number:08}.npy", dir_fd=root)
    elapsed = time.perf_counter() - start
    os.close(root)
    return elapsed / len(numbers) * 1e6


def create(name, dir_fd):
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=dir_fd))


def compare(what, action, batches):
    """The volumes take turns, so that a change in the machine's load reaches both."""
    costs = {volume: [] for volume in batches}
    for turn in range(ROUNDS):
        for volume, numbers in batches.items():
            costs[volume].append(each_name(volume, action, numbers[turn::ROUNDS]))
    few, many = (statistics.mean(cost) for cost in costs.values())
    report(f"{what}, at {FEW:,} files in a directory", few, "us")
    report(f"{what}, at {MANY:,}", many, "us")
    report(f"{what}, ratio", many / few, "", 2)


def huge_directory(folder):
    with Volume(folder / "few") as few, Volume(folder / "many") as many:
        counts, last = {few: FEW, many: MANY}, FEW // 2
        for volume, count in counts.items():
            each_name(volume.format(size="16G").mount(), create, range(count - last))
        compare("create", create, {v: range(n - last, n) for v, n in counts.items()})
        peak = peak_mib(many)
        shuffled = {v.remount(): random.Random(1).sample(range(n), n) for v, n in counts.items()}
        compare("cold lookup of every file", os.stat, shuffled)
        report("the daemon's peak memory, default cache", max(peak, peak_mib(many)), "MiB", 512)
        few.unmount()
        many.unmount()


def parallel_writers(folder):
    names = [str(i) for i in range(8)]
    script = 'for name; do dd if=/dev/zero of="$name" bs=1M count=1K status=none & done; wait'
    with Volume(folder) as volume:
        volume.format(size="64G").mount()
        run("sh", "-c", script, "sh", *names, cwd=volume.path, timeout=1800)
        assert all((volume / name).stat().st_size == GIB for name in names)
        volume.unmount()
        counts = run(BUILD / "tests/mount/extents", volume.source, *names).stdout.split()
    report("most extents in a file, 8 parallel writers of 1 GiB", max(map(int, counts)), "", 16)


def bounded_memory(folder):
    """4 GiB of data through 8 writers and readers, and 600 MB of metadata."""

    def link(name, dir_fd):
        os.symlink("t" * 3000, name, dir_fd=dir_fd)

    write = "for i in $(seq 8); do dd if=/dev/zero of=$i bs=64K count=8K status=none & done; wait"
    read = "for i in $(seq 8); do dd if=$i of=/dev/null bs=1M iflag=direct status=none & done; wait"
    for cache_mib in (16, 64, 256):
        with tempfile.TemporaryDirectory(dir=folder) as inner, Volume(inner) as volume:
            volume.format(size="16G").mount(f"cache={cache_mib}M")
            run("sh", "-c", write, cwd=volume.path, timeout=1800)
            each_name(volume, link, range(200_000))
            run("sh", "-c", read, cwd=volume.path, timeout=1800)
            report(f"the daemon's peak memory, cache={cache_mib}M", peak_mib(volume), "MiB")
            volume.unmount()


def cpu_us(rate):
    """For each operation of a metered run, client and daemon together."""
    return (rate.usage.client_s + rate.usage.daemon_s) * 1e6 / rate.noperations


def tenfold(folder, size, unit, measure, rounds=1):
    """`measure` works on a new volume, and yields names and microseconds. The two sizes take turns
    at each yield, since a thread that polls turns a slow spell of the disk into CPU time."""
    costs = defaultdict(list)
    for _ in range(rounds):
        with (
            tempfile.TemporaryDirectory(dir=folder) as inner,
            Volume(f"{inner}/few") as few,
            Volume(f"{inner}/many") as many,
        ):
            runs = [
                measure(volume.format(size="64G").mount(), n)
                for volume, n in [(few, size), (many, 10 * size)]
            ]
            for (what, small), (_, large) in zip(*runs, strict=True):
                costs[what].append((small, large))
    for what, pairs in costs.items():
        small, large = map(statistics.median, zip(*pairs, strict=True))
        report(f"{what}, at {size:,} {unit}", small, "us")
        report(f"{what}, at {10 * size:,}", large, "us")
        report(f"{what}, ratio", large / small, "", 2)


def files_singly(folder):
    def measure(volume, count):
        for verb in ("create", "read"):
            rate = work(volume, verb, "library", volume.path, 1, count, 64 * KIB)
            yield f"CPU to {verb} a file of 64 KiB", cpu_us(rate)

    tenfold(folder, 2048, "files", measure)


def files_by_name(folder):
    """The files are of one block, so that their bytes hide no other cost."""

    def measure(volume, count):
        steps = {"create": ("create", 1), "replace": ("create", 2), "read": ("read", 2)}
        for what, (verb, seed) in steps.items():
            rate = work(volume, verb, "by-name", volume.path, seed, count, 4 * KIB)
            yield f"CPU to {what} a file by name", cpu_us(rate)

    tenfold(folder, 5000, "files", measure, rounds=3)


def threads(folder):
    """Each makes 16 reads, so that its start and its end weigh the same in both sizes."""

    def measure(volume, count):
        ours("bulk-write", volume, "--size", 640 * MIB)
        options = ["--threads", count, "--memory", count * 16 * 4 * KIB]
        for seed in range(3):
            yield "CPU for a 4 KiB read", cpu_us(ours("random-1", volume, *options, seed=seed))

    tenfold(folder, 1024, "threads", measure)


def overwrites(folder):
    """The file grows with their count, and so ten times as many make ten times the extents."""

    def measure(volume, count):
        aged, size_bytes = volume / "aged", count // OVERWRITES_PER_GIB * GIB
        run(WORKER, "age", "library", aged, 0, 0, size_bytes, timeout=3600)
        for seed in range(5):
            rate = work(volume, "scatter", "library", aged, seed, count // 5, size_bytes)
            yield "CPU for an overwrite", cpu_us(rate)
        for seed in range(5, 8):
            rate = work(volume, "pairs", "library", aged, seed, PAIRS, 4 * KIB)
            yield "CPU for a write and a read", cpu_us(rate)
        for seed in range(8, 11):
            yield "another process's p99 stat", 1e6 / stats_beside_pairs(volume, seed)

    tenfold(folder, OVERWRITES_PER_GIB, "overwrites", measure)


def large_file(folder):
    """The daemon's cache starts empty, and both files get 65,536 reads."""

    def measure(volume, size_gib):
        ours("bulk-write", volume, "--size", size_gib * GIB)
        for seed in range(3):
            yield "CPU for a random read", cpu_us(cold_read("random-64", volume, seed=seed))

    tenfold(folder, 1, "GiB", measure)


def main():
    parts = [huge_volume, huge_directory, parallel_writers, bounded_memory]
    parts += [files_singly, files_by_name, threads, overwrites, large_file]
    names = [part.__name__ for part in parts]
    if unknown := set(sys.argv[1:]) - set(names):
        sys.exit(f"no such part: {' '.join(unknown)}; there are {', '.join(names)}")
    for part in parts:
        if len(sys.argv) == 1 or part.__name__ in sys.argv:
            with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
                part(Path(folder))
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
