"""Takes a command from each line of its input, and prints bytes a second. See rows_kv.py."""

import argparse
import json
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import gpunvme.kv
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2] / ".venv/engines"))

PAGE_BYTES, NPAGES, BATCH = 64 << 10, 32, 64
OBJECT_BYTES = PAGE_BYTES * NPAGES
ROUND_BYTES = 32 * 256 << 10  # LMCache's default


def lmcache(operation: str, spec: dict[str, Any], nbytes: int) -> float:
    """`lmcache bench l2`, with its default shape. O_DIRECT needs the alignment."""
    from lmcache.cli.commands.bench.l2_adapter_bench import command, data

    parser, objects, make = argparse.ArgumentParser(), [], data.make_memory_objects
    command.add_l2_arguments(parser)
    words = f"--only {operation} --rounds {nbytes // ROUND_BYTES - 1} --l1-align-bytes 4096".split()
    args = parser.parse_args([*words, "--l2-adapter", json.dumps(spec)])
    args.quiet = True

    def make_and_keep(*args: Any, **kwargs: Any) -> Any:
        objects.extend(make(*args, **kwargs))
        return objects

    with (
        mock.patch.object(command, "_emit_l2_adapter_metrics") as emit,
        mock.patch.object(data, "make_memory_objects", make_and_keep),
    ):
        command.run_l2_adapter_bench(None, args)
    (result,) = emit.call_args.kwargs["results"]
    assert result.total_success == result.total_keys
    assert all((each.raw_data == i).all() for i, each in enumerate(objects))
    return len(result.round_durations) * ROUND_BYTES / sum(result.round_durations)


def pages_of(number: int) -> Any:
    words = np.arange(OBJECT_BYTES // 8, dtype=np.uint64) + (number << 32)
    return words.view(np.uint8).reshape(NPAGES, PAGE_BYTES)


def make_objects(ours: str, theirs: str, nbytes: int) -> float:
    with gpunvme.kv.Store(ours, 2 * nbytes) as store:
        for number in range(nbytes // OBJECT_BYTES):
            assert store.put([str(number)], [pages := pages_of(number)]) == [True]
            Path(theirs, str(number)).write_bytes(pages)
    return 0


def get_objects(is_ours: bool, folder: str, nbytes: int, seed: int) -> float:
    """Every object once, in a random order, into pages that are chosen at random."""
    memory = mmap.mmap(-1, BATCH * OBJECT_BYTES, flags=mmap.MAP_PRIVATE)
    pool = np.frombuffer(memory, np.uint8).reshape(-1, PAGE_BYTES)
    pool.fill(1)
    rng, pages, views = np.random.default_rng(seed), gpunvme.Pages(pool), [*map(memoryview, pool)]
    order, seconds = rng.permutation(nbytes // OBJECT_BYTES).tolist(), 0.0

    def preadv(key: str, ids: list[int]) -> bool:
        fd = os.open(f"{folder}/{key}", os.O_RDONLY | os.O_DIRECT)
        count = os.preadv(fd, [views[i] for i in ids], 0)
        os.close(fd)
        return count == OBJECT_BYTES

    with gpunvme.kv.Store(folder, 2 * nbytes) if is_ours else ThreadPoolExecutor(16) as source:
        for first in range(0, len(order), BATCH):
            keys = list(map(str, order[first : first + BATCH]))
            tables = rng.permutation(len(pool)).reshape(BATCH, NPAGES)[: len(keys)].tolist()
            start = time.perf_counter()
            if is_ours:
                hits = source.get(keys, [pages[ids] for ids in tables])
            else:
                hits = list(source.map(preadv, keys, tables))
            seconds += time.perf_counter() - start
            assert all(hits)
            assert all(
                np.array_equal(pool[t], pages_of(int(k))) for k, t in zip(keys, tables, strict=True)
            )
    return len(order) * OBJECT_BYTES / seconds


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(globals()[name](*arguments), flush=True)
