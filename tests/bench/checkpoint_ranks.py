"""For each line `save|load THREADS SEED FOLDER`, forks two gloo ranks, and prints their rate.

THREADS is FileSystemWriter's thread_count, or 0 for gpunvme. The argument is the state's size.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpunvme.torch.checkpoint import StorageReader, StorageWriter
from harness import LAYER_SHAPES, warm_memory
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

NRANKS = 2


def shard(i: int, rank: int, seed: int) -> torch.Tensor:
    rows, *columns = LAYER_SHAPES[i % len(LAYER_SHAPES)]
    shape = torch.Size([rows // NRANKS, *columns])
    first = (seed * 1000 + i) * NRANKS + rank
    return torch.arange(first, first + shape.numel(), dtype=torch.int32).view(shape)


def run_rank(rank: int, meeting: str, size_bytes: int, line: str) -> None:
    work, threads, seed, folder = line.rstrip("\n").split(" ", 3)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // NRANKS, 1))
    dist.init_process_group("gloo", f"file://{meeting}", world_size=NRANKS, rank=rank)
    mesh, state, nbytes = init_device_mesh("cpu", (NRANKS,)), dict[str, Any](), 0
    while nbytes < size_bytes:
        local = shard(len(state), rank, int(seed) if work == "save" else 0)
        state[str(len(state))] = DTensor.from_local(local, mesh, [Shard(0)])
        nbytes += local.nbytes * NRANKS
    warm_memory(size_bytes // NRANKS // 2)
    dist.barrier()
    start = time.perf_counter()
    if work == "save":
        theirs = dcp.FileSystemWriter(folder, thread_count=int(threads), sync_files=True)
        dcp.save(state, storage_writer=theirs if int(threads) else StorageWriter(folder))
    else:
        reader = dcp.FileSystemReader if int(threads) else StorageReader
        dcp.load(state, storage_reader=reader(folder))
    dist.barrier()
    elapsed = time.perf_counter() - start
    for name, tensor in state.items():
        assert torch.equal(tensor.to_local(), shard(int(name), rank, int(seed))), name
    dist.barrier()
    if rank == 0:
        print(nbytes / elapsed, flush=True)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.serialization.set_crc32_options(False)  # the peer's best: its reader checks no CRC
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/meeting", int(sys.argv[1]), line
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=run_rank, args=(i, *arguments)) for i in range(NRANKS)]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
            assert not any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    main()
