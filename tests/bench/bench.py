"""Measures library reads beside fio, on the disk under $TMPDIR. See docs/performance.md."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from volume import BUILD, GIB, MIB, Volume, run  # noqa: E402

PREAD = BUILD / "tests/bench/pread"
RANDOM_BYTES = 256 * MIB  # as pread.c reads
TARGETS = {"bulk": 0.75, "random": 0.7}
TITLES = {"bulk": "bulk gnv_pread", "random": "4 KiB random, depth 64"}

# fio gets its best of these in each round.
FIO_JOBS = {
    "bulk": [
        ["--rw=read", "--bs=512k", "--iodepth=32"],
        ["--rw=read", "--bs=1m", "--iodepth=64"],
    ],
    "random": [
        ["--rw=randread", "--bs=4k", "--iodepth=64", f"--io_size={RANDOM_BYTES}", *batching]
        for batching in (
            [],
            ["--iodepth_batch_submit=64", "--iodepth_batch_complete_max=64"],
        )
    ],
}


def data_range(image, size):
    """Where a volume's one large file lies in its image, as options for fio."""
    with open(image, "rb") as file:
        end = 0
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            if end - start >= size:
                return [f"--offset={end - size}", f"--size={size}"]


def fio(file, job, seed):
    # The tunable puts fio's buffers on transparent huge pages, like ours.
    result = run(
        *("fio", "--name=peer", "--readonly", "--ioengine=io_uring", "--direct=1"),
        *("--norandommap", "--gtod_reduce=1", "--iomem_align=2m", "--output-format=json"),
        *(f"--randseed={seed}", f"--filename={file.name}", *job),
        cwd=file.parent,
        env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    )
    return json.loads(result.stdout)["jobs"][0]["read"]["bw_bytes"]


def ours(work, file, path, memory, seed):
    taken, rate = run(PREAD, work, file, memory, seed).stdout.split()
    assert taken == path, f"the path was {taken}, not {path}"
    return float(rate)


def summary(work, rates):
    unit, name = (1e6, "MB/s") if work == "bulk" else (4096e3, "k/s")
    low, middle, high = (f(rates) / unit for f in (min, statistics.median, max))
    return f"{middle:6.0f} {name:4} ({low:.0f} to {high:.0f})"


def compare(work, peers, rows, rounds):
    """`peers` has, for each path, the file and the options by which fio reads the same blocks."""
    theirs, rates = {path: [] for path in peers}, {row: [] for row in rows}
    for seed in range(rounds):
        for path, (file, where) in peers.items():
            theirs[path].append(max(fio(file, job + where, seed) for job in FIO_JOBS[work]))
            for row in rows:
                if row[1] == path:
                    rates[row].append(ours(work, *row, seed))
    print(f"\n{TITLES[work]}, checksums on where the path has them; target {TARGETS[work]}")
    for (_, path, memory), measured in rates.items():
        ratio = statistics.median(measured) / statistics.median(theirs[path])
        label = f"{path}, {'gnv_mem_alloc' if memory == 'buffer' else 'ordinary'} memory"
        verdict = "" if ratio >= TARGETS[work] else "  below the target"
        print(
            f"  {label:28} {ratio:.2f} {summary(work, measured)}"
            f"   fio {summary(work, theirs[path])}{verdict}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gib", type=int, default=1, help="the size of the file")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="gpunvme-", dir=os.getenv("TMPDIR", "/var/tmp")) as tmp,
        Volume(tmp) as volume,
    ):
        plain, inside = Path(tmp) / "plain", volume / "file"
        volume.format(size=f"{args.gib + 1}G").mount()
        for file in (plain, inside):
            run(PREAD, "write", file, args.gib * GIB, timeout=None)
        volume.remount("ro")
        print(f"Ratios to fio: medians of {args.rounds} interleaved runs on {args.gib} GiB")
        rows = [(inside, "proxy", "plain"), (inside, "proxy", "buffer"), (plain, "local", "plain")]
        image = volume.members[0]
        peers = {"proxy": (image, data_range(image, args.gib * GIB)), "local": (plain, [])}
        for work in TARGETS:
            compare(work, peers, rows, args.rounds)
        volume.unmount()


if __name__ == "__main__":
    main()
