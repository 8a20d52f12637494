"""Library calls on a volume, as `gpunvme bench` times them, beside fio on the same disk.

Each run is on a fresh mount, and its bytes are compared outside the timing. Making the first queue
is not timed. fio uses io_uring and O_DIRECT on the part of the image that holds the file, since one
disk serves two files at different speeds. The image was written whole first, and discard is off;
the large and the encrypted volumes' images are sparse.

Both sides' buffers are on transparent huge pages. In the bulk rows fio reuses 16 or 64 MiB and
never looks at them, while ours is as large as the file. In the row of 1,024 threads each makes one
read at a time, 65,536 in all, and making their further queues is timed. The large file's figure is
its ratio to fio, divided by that of the smaller file.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path

from costs import Usage, metered
from harness import Bench, Rates, Row, fastest
from mounts import Gpunvme
from volume import BUILD, GIB, MIB, Volume, run

BLOCK = 4096
THREADS = "library: 4 KiB reads by 1,024 threads"
BATCHING = ["--iodepth_batch_submit=64", "--iodepth_batch_complete_max=64"]

# For each of `gpunvme bench`'s works: its title, unit and target, and fio's ways to do the same.
WORKS = {
    "bulk-read": (
        "bulk read",
        "MB/s",
        0.95,
        [["--bs=512k", "--iodepth=32"], ["--bs=1m", "--iodepth=64"]],
    ),
    "bulk-write": (
        "bulk write and fsync",
        "MB/s",
        0.95,
        [["--bs=512k", "--iodepth=32"], ["--bs=1m", "--iodepth=64"]],
    ),
    "random-64": (
        "4 KiB random reads at depth 64",
        "k/s",
        0.95,
        [["--iodepth=64"], ["--iodepth=64", *BATCHING]],
    ),
    "random-1": ("4 KiB random reads at depth 1", "k/s", 0.65, [["--iodepth=1"]]),
}
FIO_PATTERNS = {
    "bulk-read": ["--rw=read", "--readonly"],
    "bulk-write": ["--rw=write", "--end_fsync=1"],
    "random-64": ["--rw=randread", "--readonly", "--bs=4k", f"--io_size={65536 * BLOCK}"],
    "random-1": ["--rw=randread", "--readonly", "--bs=4k", f"--io_size={8192 * BLOCK}"],
}


def fio(work: str, way: list[str], image: Path, span: tuple[int, int], seed: int) -> float:
    # The tunable puts fio's buffers on transparent huge pages, like ours. Unless it is told not to
    # repeat itself, fio 3.33 ignores its seed.
    result = run(
        *("fio", "--name=peer", "--ioengine=io_uring", "--direct=1", "--norandommap"),
        *("--gtod_reduce=1", "--iomem_align=2m", "--output-format=json"),
        *("--randrepeat=0", f"--randseed={seed}"),
        *(f"--filename={image.name}", f"--offset={span[0]}", f"--size={span[1]}"),
        *FIO_PATTERNS[work],
        *way,
        cwd=image.parent,
        env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    )
    job = json.loads(result.stdout)["jobs"][0]
    side = job["write" if "write" in work else "read"]
    usage = Usage((job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000)
    rate = side["bw_bytes" if "bulk" in work else "iops"]
    return usage.rate(rate, side["total_ios"], side["io_bytes"])


def ours(work: str, volume: Volume, *options: object, seed: int = 0) -> float:
    command = [BUILD / "bin/gpunvme", "bench", "--json", "--only", work, "--seed", seed]
    output, usage = metered(*command, *options, volume / "file", volume=volume)
    report = json.loads(output)
    assert report["path"] == "proxy" and report["bytes_compared"], report
    row = report["rows"][0]
    rate = row["bytes_per_second" if "bulk" in work else "operations_per_second"]
    return usage.rate(rate, row["operations"], row["bytes"])


def cold_read(work: str, volume: Volume, *options: object, seed: int) -> float:
    """The daemon starts with none of the file's extents or checksums in its cache."""
    return ours(work, volume.remount(), *options, seed=seed)


def checked_write(volume: Volume, size_bytes: int, *options: object, seed: int) -> float:
    (volume / "file").unlink(missing_ok=True)
    rate = ours("bulk-write", volume.remount(), "--size", size_bytes, *options)
    cold_read("bulk-read", volume, seed=seed)
    return rate


def make_file(volume: Volume, size_bytes: int) -> tuple[int, int]:
    """Returns where its longest extent lies in the image, so that fio can use the same blocks."""
    ours("bulk-write", volume, "--size", size_bytes)
    report = json.loads(run(BUILD / "bin/gpunvme", "stat", "--json", volume / "file").stdout)
    longest = max(report["extents"], key=lambda extent: extent["blocks"])
    assert longest["blocks"] * BLOCK >= 0.9 * size_bytes, report["extents"]
    return MIB + longest["volume_block"] * BLOCK, longest["blocks"] * BLOCK  # headers come first


def compare(
    bench: Bench, work: str, volume: Volume, span: tuple[int, int], runs: dict
) -> tuple[dict[str, Rates], Rates]:
    """Gives the rates of `runs`, and of fio's best way."""
    image = volume.members[0]

    def peer(way: list[str], seed: int) -> float:
        if "write" in work:  # it overwrites the blocks that the file has just given up
            (volume / "file").unlink(missing_ok=True)
            volume.remount()
        return fio(work, way, image, span, seed)

    peers = {f"fio {i}": partial(peer, way) for i, way in enumerate(WORKS[work][3])}
    rates = bench.take_turns(runs | peers)
    return rates, Rates("fio", fastest(*(rates[name] for name in peers)).values)


def measure_work(bench: Bench, work: str, volume: Volume, span: tuple[int, int]) -> Row:
    title, unit, target, _ = WORKS[work]
    once = (
        partial(checked_write, volume, span[1])
        if "write" in work
        else partial(cold_read, work, volume)
    )
    if "bulk" in work:  # in one call: between two, the disk would have a rest that fio's lacks
        once = partial(once, "--memory", bench.size_bytes)
    runs = {title: lambda seed: once(seed=seed)}
    if work != "random-1":
        runs[f"{title}, in a `gnv_mem_alloc` buffer"] = lambda seed: once("--buffer", seed=seed)
    rates, peer = compare(bench, work, volume, span, runs)
    rows = [Row(f"library: {name}", unit, target, rates[name], peer) for name in runs]
    for row in rows:
        bench.add(row)
    return rows[0]


def measure_large(bench: Bench, small: dict[str, Row]) -> None:
    size_bytes = min(
        bench.large_bytes, (shutil.disk_usage(bench.folder).free - 8 * GIB) // GIB * GIB
    )
    if size_bytes <= bench.size_bytes:
        bench.skip("library: a large file", "there is no room for one")
        return
    with Volume(bench.folder / "large") as volume:
        span = make_file(volume.format(size=str(size_bytes + 2 * GIB)).mount(), size_bytes)
        for work, row in small.items():
            runs = {"ours": lambda seed, work=work: cold_read(work, volume, seed=seed)}
            rates, peer = compare(bench, work, volume, span, runs)
            title = f"{row.work} on {size_bytes // GIB} GiB, relative to the smaller file"
            bench.add(Row(title, row.unit, 0.8, rates["ours"], peer, scale=row.figure))
        volume.unmount()


def measure_encrypted(bench: Bench, plain: Volume) -> None:
    key = bench.folder / "key"
    key.write_text("a passphrase for the benchmark")
    with Volume(bench.folder / "encrypted") as volume:
        volume.format("--key-file", key, "--kdf-memory", "8M", size=str(bench.size_bytes + GIB))
        make_file(volume.mount(f"key_file={key}"), bench.size_bytes)
        volumes = {"encrypted": volume, "unencrypted": plain}
        whole = ("--memory", bench.size_bytes)
        rates = bench.take_turns(
            {
                name: lambda seed, at=at: cold_read("bulk-read", at, *whole, seed=seed)
                for name, at in volumes.items()
            }
        )
        bench.add(Row("library: encrypted bulk read", "MB/s", 0.8, *rates.values()))
        volume.unmount()


def measure_threads(bench: Bench, volume: Volume) -> None:
    def crowd(count: int, seed: int) -> float:
        return cold_read("random-1", volume, "--threads", count, seed=seed)

    rates = bench.take_turns({f"ours by {count}": partial(crowd, count) for count in (1024, 64)})
    bench.add(Row(THREADS, "k/s", 0.7, *rates.values()))


def measure(bench: Bench) -> None:
    wanted = [work for work, (title, *_) in WORKS.items() if bench.wants(f"library: {title}")]
    rows = {}
    with Gpunvme(bench.folder, bench.size_bytes + 512 * MIB) as mount:
        span = make_file(mount.volume, bench.size_bytes)
        if bench.wants("library: encrypted bulk read"):
            measure_encrypted(bench, mount.volume)
        if bench.wants(THREADS):
            measure_threads(bench, mount.volume)
        for work in sorted(wanted, key=lambda work: "write" in work):
            rows[work] = measure_work(bench, work, mount.volume, span)
    if small := {work: row for work, row in rows.items() if "random" in work}:
        measure_large(bench, small)
