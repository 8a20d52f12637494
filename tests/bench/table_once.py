"""table_once.py WORK WAY FILE SEED: one run on a table, whose rows are then checked.

It prints rows a second, or for `zipf` rows a command. Each word of a row holds the row's index.
"""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import gpunvme
import numpy as np
from gpunvme import _lib

ROW_BYTES = 256
ROW_WORDS = ROW_BYTES // 4
HEADER_BYTES = 4096
SET_BYTES = 8 * 4096
APART_ROWS = 64  # 16 KiB: no two rows share a command, as in a table far larger than this one
STEP_ROWS, NSTEPS, PREFILL_ROWS, UPDATE_ROWS = 48, 100, 100_000, 2048
SERIAL_ROWS = 16_384  # of a prefill, for a peer that reads one row at a time
ZIPF_BATCH, ZIPF_WARMING, ZIPF_COUNTED = 1024, 32, 12


def rows_of(ids: np.ndarray) -> np.ndarray:
    return np.repeat(ids.astype(np.uint32)[..., None], ROW_WORDS, -1)


def draw(path: str, seed: int, count: int) -> np.ndarray:
    nplaces = (os.path.getsize(path) - HEADER_BYTES) // ROW_BYTES // APART_ROWS
    return np.random.default_rng(seed).permutation(nplaces)[:count] * APART_ROWS


def reader(way: str, path: str) -> Callable[[np.ndarray], np.ndarray]:
    if way == "gpunvme":
        return gpunvme.open_npy(path).gather
    if way == "numpy.memmap":
        table = np.load(path, mmap_mode="r")
        table._mmap.madvise(mmap.MADV_RANDOM)
        return table.__getitem__
    fd = os.open(path, os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)

    def read(ids: np.ndarray) -> np.ndarray:
        rows = np.empty((len(ids), ROW_WORDS), np.uint32)
        for row, off in zip(rows, (HEADER_BYTES + ids * ROW_BYTES).tolist(), strict=True):
            os.preadv(fd, [row], off)
        return rows

    return read


def look_up(way: str, path: str, batches: np.ndarray) -> float:
    read = reader(way, path)
    start = time.perf_counter()
    rows = [read(ids) for ids in batches]
    elapsed = time.perf_counter() - start
    assert np.array_equal(rows, rows_of(batches))
    return batches.size / elapsed


def step(way: str, path: str, seed: int) -> float:
    ids = draw(path, seed, STEP_ROWS * NSTEPS)
    return look_up(way, path, ids[: len(ids) // STEP_ROWS * STEP_ROWS].reshape(-1, STEP_ROWS))


def prefill(way: str, path: str, seed: int) -> float:
    return look_up(
        way, path, draw(path, seed, PREFILL_ROWS if way == "gpunvme" else SERIAL_ROWS)[None]
    )


def update(way: str, path: str, seed: int) -> float:
    """It writes the rows after those that the other works read."""
    ids = draw(path, seed, UPDATE_ROWS) + 1
    rows = rows_of(ids + seed)
    table, fd = (
        gpunvme.open_npy(path, mode="r+"),
        os.open(path, os.O_RDWR) if way == "pwrite" else -1,
    )
    start = time.perf_counter()
    if way == "gpunvme":
        table[ids] = rows
        table.fsync()
    else:
        for row, off in zip(rows, (HEADER_BYTES + ids * ROW_BYTES).tolist(), strict=True):
            os.pwrite(fd, row, off)
        os.fsync(fd)
    elapsed = time.perf_counter() - start
    assert np.array_equal(table[ids], rows) and np.array_equal(table[ids - 1], rows_of(ids - 1))
    return len(ids) / elapsed


def zipf(exponent: float, way: str, path: str, seed: int) -> float:
    """Under the simulator. Ranks are shuffled, as a hash does."""
    import double

    double.enter_context()
    lib, rng = _lib.lib, np.random.default_rng(seed)
    # Whole sets of the block cache, or it would use less. Only its tags come on top.
    cache_bytes = round((os.path.getsize(path) - HEADER_BYTES) / 10 / SET_BYTES) * SET_BYTES
    table = gpunvme.open_npy(path, cache_bytes=cache_bytes)
    odds = 1 / np.arange(1, len(table) + 1) ** exponent
    shape = (ZIPF_WARMING + ZIPF_COUNTED, ZIPF_BATCH)
    ids, rows = double.Array(ZIPF_BATCH, "i8"), double.Array((ZIPF_BATCH, ROW_WORDS), "u4")
    described = _lib.Rows(ctypes.sizeof(_lib.Rows), 8, ids.address, ids.size, rows.address)
    described.row_bytes, described.first_off = ROW_BYTES, HEADER_BYTES
    commands = []
    with table, gpunvme.View(table.file, cache_bytes=cache_bytes) as view:
        blocks = _lib.View.from_buffer_copy(view.arg)
        for batch in rng.choice(rng.permutation(len(table)), shape, p=odds / odds.sum()):
            ids.store(batch)
            if way == "gpunvme":
                table._call(lib.gnv_table_enqueue, ids.address, 8, ids.size, rows.address, None)
            else:
                _lib.check(lib.gnv_view_gather(blocks, ctypes.byref(described), None))
            assert np.array_equal(rows.fetch(), rows_of(batch))
            commands.append(table.stats()["commands"] + view.stats()["commands"])
    return ZIPF_COUNTED * ZIPF_BATCH / (commands[-1] - commands[ZIPF_WARMING - 1])


if __name__ == "__main__":
    work, how, file, number = sys.argv[1:]
    works = {"step": step, "prefill": prefill, "update": update}
    works |= {f"zipf-{exponent}": partial(zipf, exponent) for exponent in (1, 1.2)}
    print(works[work](how, file, int(number)))
