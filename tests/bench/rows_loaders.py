"""The Python package on a volume, beside the usual loaders on ext4. Every run starts cold.

The peers read a file on the disk's own ext4, dropped from the page cache, and ours is on a fresh
mount. The checkpoint is shaped like a transformer's layers, and fastsafetensors runs without GDS.
load_once.py does the timing.
"""

import shutil
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from harness import (
    LAYER_SHAPES,
    ROW_WORDS,
    TORCH_ENV,
    TORCH_PYTHON,
    Bench,
    Row,
    drop_from_cache,
    fastest,
)
from mounts import Gpunvme
from volume import MIB, run

GATHER = "gather of 400-byte rows, cold"
LOAD = "`load_safetensors` into host memory, cold"


def make_table(path: Path, size_bytes: int) -> None:
    nrows = size_bytes // (4 * ROW_WORDS)
    np.save(path, np.arange(nrows * ROW_WORDS, dtype=np.uint32).reshape(nrows, ROW_WORDS))


def make_checkpoint(path: Path, size_bytes: int) -> None:
    rng, tensors = np.random.default_rng(0), {}
    while size_bytes > 0:
        tensor = rng.random(LAYER_SHAPES[len(tensors) % len(LAYER_SHAPES)], dtype=np.float32)
        tensors[f"{len(tensors):04}.{zlib.crc32(tensor)}"] = tensor
        size_bytes -= tensor.nbytes
    safetensors.numpy.save_file(tensors, path)


def load_once(loader: str, path: Path, seed: int) -> float:
    script = Path(__file__).with_name("load_once.py")
    return float(run(TORCH_PYTHON, script, loader, path, seed, env=TORCH_ENV).stdout)


def compare(
    bench: Bench, mount: Gpunvme, name: str, make: Callable[[Path, int], None], peers: list[str]
) -> tuple:
    """The peers' file is on the folder's own file system, with no loop device under it."""
    theirs, ours = bench.folder / name, mount.path / name
    make(theirs, bench.size_bytes)
    shutil.copy(theirs, ours)
    drop_from_cache(theirs)

    def run_ours(seed: int) -> float:
        mount.remount()
        return load_once("gpunvme", ours, seed)

    def run_peer(peer: str, seed: int) -> float:
        rate = load_once(peer, theirs, seed)
        drop_from_cache(theirs)
        return rate

    rates = bench.take_turns({"ours": run_ours} | {peer: partial(run_peer, peer) for peer in peers})
    theirs.unlink()
    ours.unlink()
    return rates["ours"], fastest(*(rates[peer] for peer in peers))


def measure(bench: Bench) -> None:
    if not bench.wants(GATHER, LOAD):
        return
    with Gpunvme(bench.folder, bench.size_bytes + 512 * MIB) as mount:
        if bench.wants(GATHER):
            rates = compare(bench, mount, "table.npy", make_table, ["numpy.memmap, MADV_RANDOM"])
            bench.add(Row(GATHER, "k/s", 3, *rates))
        if bench.wants(LOAD):
            peers = ["safetensors.torch", "safetensors.numpy", "fastsafetensors"]
            rates = compare(bench, mount, "model.safetensors", make_checkpoint, peers)
            bench.add(Row(LOAD, "MB/s", 1.3, *rates))
