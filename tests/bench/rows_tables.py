"""Embedding tables on a volume, beside the usual ways on ext4. Every timed run starts cold.

Rows have 256 bytes, and the table is twice the size of the other files. Timed ids are random
multiples of 64, so no two rows share a command, as in a table of 100 GiB. Ids are on the host, ours
has no row cache, and every row is checked. The peer is the better of a loop of preadv() with
POSIX_FADV_RANDOM, and numpy.memmap with MADV_RANDOM. Its prefill has only 16,384 rows, since its
rate does not depend on the count.

The Zipf rows run the lookup kernel and gnv_view_gather() under the simulator, with the same ids and
416 KiB of cache each, for 16,384 rows. Only the row cache's tags count towards that. Rank r is
drawn in proportion to r^-1 or r^-1.2, and ranks are shuffled. Commands are counted over 12 batches
of 1,024, after 32.
"""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness import Bench, Rates, Row, drop_from_cache, fastest
from mounts import Gpunvme
from rows_library import BLOCK, WORKS, fio
from volume import BUILD, MIB, ROOT, run

STEP = "table: a step of 48 rows, cold"
PREFILL = "table: a prefill of 100,000 rows, cold"
BESIDE_FIO = "table: the prefill, beside fio's IOPS"
ZIPF = "table: Zipf ids, exponent {}, with a tenth cached, under the simulator"
UPDATE = "table: 2,048 row updates and fsync, cold"
ROW_WORDS = 64
ZIPF_ROWS = 1 << 14
READERS = ["preadv", "numpy.memmap"]


def make_table(path: Path, nrows: int) -> Path:
    """Its header fills a block, so that no row straddles two."""
    text = repr({"descr": "<u4", "fortran_order": False, "shape": (nrows, ROW_WORDS)}).encode()
    with open(path, "wb") as file:
        file.write(
            b"\x93NUMPY\x01\x00" + (BLOCK - 10).to_bytes(2, "little") + text.ljust(BLOCK - 10)
        )
        for first in range(0, nrows, 1 << 16):
            ids = np.arange(first, min(first + (1 << 16), nrows), dtype=np.uint32)
            file.write(np.repeat(ids, ROW_WORDS))
    drop_from_cache(path)
    return path


def once(work: str, way: str, path: Path, seed: int) -> float:
    folders = ":".join(str(ROOT / name) for name in ("gpu/python", "tests", "tests/python"))
    env = os.environ | {"PYTHONPATH": folders, "LD_LIBRARY_PATH": f"{BUILD}/lib"}
    script = Path(__file__).with_name("table_once.py")
    return float(run(sys.executable, script, work, way, path, seed, env=env, timeout=900).stdout)


def measure_zipf(bench: Bench, exponent: float) -> None:
    """Counts of commands hardly vary, so each has one run, with the same ids."""
    path = make_table(bench.folder / "zipf.npy", ZIPF_ROWS)
    rates = [
        Rates(way, [once(f"zipf-{exponent}", way, path, 1)])
        for way in ("gpunvme", "the block cache")
    ]
    bench.add(Row(ZIPF.format(exponent), "rows a command", 2, *rates))


def span_of(path: Path) -> tuple[int, int]:
    """Where a file's longest extent lies in its image."""
    extents = json.loads(run(BUILD / "bin/gpunvme", "stat", "--json", path).stdout)["extents"]
    longest = max(extents, key=lambda extent: extent["blocks"])
    return MIB + longest["volume_block"] * BLOCK, longest["blocks"] * BLOCK


def measure_on(bench: Bench, mount: Gpunvme, theirs: Path) -> None:
    ours = shutil.copy(theirs, mount.path / theirs.name)

    def compare(work: str, peers: list[str], others: dict) -> dict[str, Rates]:
        def run_cold(way: str, seed: int) -> float:
            mount.remount() if way == "gpunvme" else drop_from_cache(theirs)
            return once(work, way, ours if way == "gpunvme" else theirs, seed)

        return bench.take_turns(
            {way: partial(run_cold, way) for way in ("gpunvme", *peers)} | others
        )

    if bench.wants(STEP):
        rates = compare("step", READERS, {})
        bench.add(Row(STEP, "k/s", 2.5, rates.pop("gpunvme"), fastest(*rates.values())))
    if bench.wants(PREFILL, BESIDE_FIO):
        mount.remount()
        fios = {
            f"fio {i}": partial(fio, "random-64", way, mount.image, span_of(ours))
            for i, way in enumerate(WORKS["random-64"][3])
        }
        rates = compare("prefill", READERS, fios)
        bench.add(Row(PREFILL, "k/s", 3, rates["gpunvme"], fastest(*map(rates.get, READERS))))
        best = Rates("fio", fastest(*map(rates.get, fios)).values)
        bench.add(Row(BESIDE_FIO, "k/s", 0.9, rates["gpunvme"], best))
    if bench.wants(UPDATE):
        bench.add(Row(UPDATE, "k/s", 0.8, *compare("update", ["pwrite"], {}).values()))


def measure(bench: Bench) -> None:
    for exponent in (1, 1.2):
        if bench.wants(ZIPF.format(exponent)):
            measure_zipf(bench, exponent)
    if bench.wants(STEP, PREFILL, BESIDE_FIO, UPDATE):
        size_bytes = 2 * bench.size_bytes
        theirs = make_table(bench.folder / "table.npy", size_bytes // (4 * ROW_WORDS))
        with Gpunvme(bench.folder, size_bytes + 512 * MIB) as mount:
            measure_on(bench, mount, theirs)
