"""load_once.py LOADER FILE SEED: one timed load, whose bytes are then checked. It prints its rate.

Imports are not timed. A loader may only map its file, so each must touch every page in the time.
"""

import mmap
import os
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import gpunvme
import numpy as np
from harness import ROW_WORDS, warm_memory

NROWS = 16384
PAGE = 4096


def safetensors_loader(name: str) -> Callable[[str], dict[str, Any]]:
    import fastsafetensors
    import safetensors.numpy
    import safetensors.torch

    def fast(path: str) -> dict[str, Any]:
        with fastsafetensors.fastsafe_open(path, device="cpu", nogds=True) as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    return {
        "gpunvme": lambda path: gpunvme.load_safetensors(path, device="cpu"),
        "safetensors.torch": safetensors.torch.load_file,
        "safetensors.numpy": safetensors.numpy.load_file,
        "fastsafetensors": fast,
    }[name]


def load(name: str, path: str) -> float:
    """Each tensor is named for its CRC."""
    loader = safetensors_loader(name)
    warm_memory(os.path.getsize(path))
    start = time.perf_counter()
    tensors = {key: np.asarray(value).view(np.uint8).ravel() for key, value in loader(path).items()}
    for data in tensors.values():
        data[::PAGE].sum()
    elapsed = time.perf_counter() - start
    assert all(key.endswith(f".{zlib.crc32(data)}") for key, data in tensors.items())
    return sum(map(len, tensors.values())) / elapsed


def gather(name: str, path: str, seed: int) -> float:
    """Each word of the table holds its own position."""
    draws = np.random.default_rng(seed).random(NROWS)
    start = time.perf_counter()
    table = gpunvme.open_npy(path) if name == "gpunvme" else np.load(path, mmap_mode="r")
    if name != "gpunvme":
        table.base.madvise(mmap.MADV_RANDOM)  # or each fault would read its neighbours too
    ids = (draws * len(table)).astype(np.int64)
    rows = table[ids]
    elapsed = time.perf_counter() - start
    assert np.array_equal(rows, (ids[:, None] * ROW_WORDS + np.arange(ROW_WORDS)).astype(np.uint32))
    return NROWS / elapsed


if __name__ == "__main__":
    loader, file, number = sys.argv[1:]
    print(gather(loader, file, int(number)) if file.endswith(".npy") else load(loader, file))
