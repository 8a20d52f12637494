"""torch.distributed.checkpoint on two ranks: ours on a volume, and PyTorch's storage on ext4.

Each tensor is sharded by rows. A run is a dcp.save() into a new folder, and then a cold dcp.load()
by two new ranks into tensors that exist, whose values are compared. Each is timed from one barrier
to the next, planning included. The peer syncs its files, and has its CRC-32 turned off.
"""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from harness import TORCH_ENV, TORCH_PYTHON, Bench, Rates, Row, drop_from_cache, fastest
from mounts import Gpunvme
from volume import MIB, run

SAVE = "checkpoint of two ranks: save and fsync"
LOAD = "checkpoint of two ranks: load, cold"
PEER_THREADS = (1, 4)


def measure(bench: Bench) -> None:
    if not bench.wants(SAVE, LOAD):
        return
    command = [TORCH_PYTHON, Path(__file__).with_name("checkpoint_ranks.py"), str(bench.size_bytes)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    peers = {f"FileSystemWriter, thread_count={n}": n for n in PEER_THREADS}
    loads = {0: Rates("ours")} | {n: Rates("FileSystemReader") for n in PEER_THREADS}
    with (
        Gpunvme(bench.folder, bench.size_bytes + 512 * MIB) as mount,
        subprocess.Popen(command, env=TORCH_ENV, text=True, **pipes) as ranks,
    ):

        def ask(*words: object) -> float:
            print(*words, file=ranks.stdin, flush=True)
            return float(ranks.stdout.readline())

        def save_then_load(threads: int, seed: int) -> float:
            """The load checks what the save wrote."""
            folder = (bench.folder if threads else mount.path) / "checkpoint"
            rate = ask("save", threads, seed, folder)
            for file in folder.iterdir() if threads else ():
                drop_from_cache(file)
            mount.remount()
            loads[threads].values.append(ask("load", threads, seed, folder))
            shutil.rmtree(folder)
            mount.remount()
            run("sync", "--file-system", bench.folder)
            return rate

        runs = {name: partial(save_then_load, n) for name, n in ({"ours": 0} | peers).items()}
        saves = bench.take_turns(runs)
    bench.add(Row(SAVE, "MB/s", 1.2, saves["ours"], fastest(*(saves[name] for name in peers))))
    bench.add(Row(LOAD, "MB/s", 1.3, loads[0], fastest(*(loads[n] for n in PEER_THREADS))))
