"""POSIX calls on a mount, beside the kernel's ext4 and fuse2fs.

The volume, ext4 on a direct-I/O loop device, and fuse2fs each have an image in the same folder,
written whole first. Discard is off, and every other setting is the default for root. fuse2fs has no
journal and no data checksums, and reads its image through the host's page cache.

Sequential calls are buffered and move 1 MiB each. Random reads are by pread(), or at depth 64 by
io_uring. Files are created in one folder, and then syncfs() and one fsync() follow.
"""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from costs import metered
from harness import Bench, Row, warm_memory
from mounts import Ext4, Fuse2fs, Gpunvme, Mount
from volume import BUILD, MIB, OPTIONS, run

PROGRAM = BUILD / "tests/bench/mount_work"


@dataclass
class Work:
    title: str
    verb: str  # of mount_work.c
    count: int
    unit: str
    target: float  # against ext4

    def row(self, peer: type[Mount]) -> str:
        return f"mount{OPTIONS and f' -o {OPTIONS}'}: {self.title}, beside {peer.name}"


def works(nmib: int) -> list[Work]:
    return [
        Work("sequential read", "read", nmib, "MB/s", 0.8),
        Work("4 KiB random O_DIRECT reads at depth 1", "random", 8192, "k/s", 0.8),
        Work("4 KiB random O_DIRECT reads at depth 64", "random-deep", 32768, "k/s", 0.8),
        Work("sequential write and fsync", "write", nmib, "MB/s", 0.8),
        Work("append 4 KiB and fsync", "append", 1000, "k/s", 0.5),
        Work("create and write 4 KiB files", "create", 5000, "k/s", 0.35),
    ]


def timed(verb: str, path: Path, count: int, seed: int) -> float:
    return float(run(PROGRAM, verb, path, count, seed, timeout=900).stdout)


def costed(work: Work, mount: Mount, path: Path, seed: int) -> float:
    """A peer's CPU time is not reported: its threads in the kernel, or its daemon, are not seen."""
    if not isinstance(mount, Gpunvme):
        return timed(work.verb, path, work.count, seed)
    output, usage = metered(PROGRAM, work.verb, path, work.count, seed, volume=mount.volume)
    nbytes = work.count * (MIB if work.unit == "MB/s" else 4096)
    return usage.rate(float(output), work.count, nbytes)


def run_once(work: Work, mount: Mount, seed: int) -> float:
    """Every run starts on a fresh mount, and what it wrote is read back through another."""
    path = mount.path / work.verb
    mount.remount()
    if work.unit == "MB/s":
        warm_memory(work.count * MIB)
    if work.verb == "create":
        path.mkdir()
        rate = costed(work, mount, path, seed)
        mount.remount()
        timed("check-files", path, work.count, seed)
        shutil.rmtree(path)
    elif work.verb in ("write", "append"):
        rate = costed(work, mount, path, seed)
        nblocks = path.stat().st_size // 4096
        mount.remount()
        timed("check-file", path, nblocks, seed)
        os.remove(path)
    else:
        rate = costed(work, mount, mount.path / "source", seed)
    mount.remount()  # so that it has nothing left to do during the next one's run
    return rate


def measure(bench: Bench) -> None:
    nmib = bench.size_bytes // MIB
    plan = []
    for work in works(nmib):
        peers = [peer for peer in (Ext4, Fuse2fs) if bench.wants(work.row(peer))]
        for peer in peers:
            if why := peer.lacks():
                bench.skip(work.row(peer), why)
        if peers := [peer for peer in peers if not peer.lacks()]:
            plan.append((work, peers))
    with ExitStack() as stack:
        mounts: dict[type[Mount], Mount] = {}
        for work, peers in plan:
            for kind in {Gpunvme, *peers} - mounts.keys():
                mounts[kind] = stack.enter_context(kind(bench.folder, (2 * nmib + 512) * MIB))
                timed("write", mounts[kind].path / "source", nmib, 0)
            rates = bench.take_turns(
                {kind.name: partial(run_once, work, mounts[kind]) for kind in (Gpunvme, *peers)}
            )
            for peer in peers:
                target = work.target if peer is Ext4 else 1
                bench.add(
                    Row(work.row(peer), work.unit, target, rates[Gpunvme.name], rates[peer.name])
                )
