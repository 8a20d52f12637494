"""Runs a piece of work beside its peers, in turns, and keeps the figures."""

import itertools
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import costs
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from volume import BUILD, GIB, MIB, ROOT  # noqa: E402

ROW_WORDS = 100  # of 4 bytes, in a gathered row
# Like a transformer's layers: matrices, with small vectors between them.
LAYER_SHAPES = [(3072, 1024), (3072,), (1024, 1024), (1024,), (4096, 1024), (4096,), (1024, 4096)]
TORCH_PYTHON = ROOT / ".venv/torch/bin/python"
TORCH_ENV = os.environ | {"PYTHONPATH": f"{ROOT}/gpu/python", "LD_LIBRARY_PATH": f"{BUILD}/lib"}
UNITS = {"MB/s": 1e6, "k/s": 1e3, "M/s": 1e6, "rows a command": 1}

# One run. It takes a seed, checks its bytes, and gives bytes or operations a second. If it
# gives a costs.Rate, its row is in the table of costs too.
Run = Callable[[int], float]


def brief(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


@dataclass
class Rates:
    name: str
    values: list[float] = field(default_factory=list)
    counted: costs.Rate | None = None  # one more run, whose rate means nothing

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def text(self, unit: str) -> str:
        def show(rate: float) -> str:
            return brief(rate / UNITS[unit])

        return f"{show(self.median)} ({show(min(self.values))} to {show(max(self.values))})"

    def cpu_text(self, unit: str) -> str:
        """For each GiB of a transfer, and otherwise for each operation."""
        runs = [run for run in self.values if isinstance(run, costs.Rate)]
        if not runs:
            return ""
        name, scales = "µs", [1e6 / run.noperations for run in runs]
        if unit == "MB/s":
            name, scales = "ms/GiB", [1e3 * GIB / run.nbytes for run in runs]
        pairs = list(zip((run.usage for run in runs), scales, strict=True))
        client = statistics.median(usage.client_s * scale for usage, scale in pairs)
        daemon = statistics.median(usage.daemon_s * scale for usage, scale in pairs)
        shares = f" ({brief(client)} + {brief(daemon)})" if daemon else ""
        return f"{brief(client + daemon)} {name}{shares}"

    def count_cells(self, unit: str) -> list[str]:
        """For each MiB of a transfer, and otherwise for each operation."""
        if self.counted is None:
            return ["", "", ""]
        counts, nbytes = self.counted.usage.counts, self.counted.nbytes
        n = nbytes / MIB if unit == "MB/s" else self.counted.noperations
        return [
            f"{brief(counts['system_calls'] / n)} ({brief(counts['yields'] / n)})",
            brief((counts["fuse_replies"] + counts["sends"] / 2) / n),
            # What went by the mount was copied too, but nobody counts it.
            f"{counts['staged'] / nbytes:.2f}" if counts["moved"] >= nbytes > 0 else "",
        ]


@dataclass
class Row:
    """A line of the table. With no peer, the target is a rate, in the unit."""

    work: str
    unit: str
    target: float | None
    ours: Rates
    peer: Rates | None
    scale: float = 1  # what the ratio is itself relative to

    @property
    def figure(self) -> float:
        return self.ours.median / (self.peer.median if self.peer else UNITS[self.unit]) / self.scale

    def text(self) -> str:
        verdict = "" if self.target is None or self.figure >= self.target else ", missed"
        peer = f"{self.peer.name}: {self.peer.text(self.unit)}" if self.peer else ""
        target = "" if self.target is None else f"{self.target:g}{verdict}"
        cells = [
            f"{self.work}, {self.unit}",
            f"{self.figure:.2f}",
            target,
            self.ours.text(self.unit),
            peer,
        ]
        return f"| {' | '.join(cells)} |"

    def cost_text(self) -> str | None:
        if not (ours := self.ours.cpu_text(self.unit)):
            return None
        peer = self.peer and self.peer.cpu_text(self.unit)
        cells = [self.work, ours, f"{self.peer.name}: {peer}" if self.peer and peer else ""]
        return f"| {' | '.join(cells + self.ours.count_cells(self.unit))} |"


@dataclass
class Bench:
    """What each group of rows is given. `folder` is empty, and on the disk to be measured."""

    folder: Path
    rounds: int
    size_bytes: int
    large_bytes: int
    only: str = ""
    rows: list[Row] = field(default_factory=list)
    seeds: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def wants(self, *works: str) -> bool:
        return any(self.only in work for work in works)

    def take_turns(self, runs: dict[str, Run]) -> dict[str, Rates]:
        """Each round starts one further on, so that nobody always follows the same run. No two
        runs share a seed, or the second could find its blocks in a cache under the disk."""
        rates = {name: Rates(name) for name in runs}
        names = list(runs)
        for turn in range(self.rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                rates[name].values.append(runs[name](next(self.seeds)))
        for name in names if costs.can_count() else []:
            last = rates[name].values[-1]
            if isinstance(last, costs.Rate) and last.usage.daemon_s:
                with costs.counting():
                    rates[name].counted = cast(costs.Rate, runs[name](next(self.seeds)))
        return rates

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row.text(), flush=True)

    def skip(self, work: str, why: str) -> None:
        print(f"| {work} | skipped: {why} | | | |", flush=True)


def fastest(*peers: Rates) -> Rates:
    return max(peers, key=lambda peer: peer.median)


def warm_memory(file_bytes: int) -> None:
    """Touches and frees enough for a file's page cache, a copy, and fuse2fs's cache of its image. A
    hypervisor may take free pages back, and then their first touch costs more than the read.
    Whoever ran after a large free would be spared that, so let every run."""
    np.ones(file_bytes * 13 // 4, np.uint8)


def write_image(path: Path, size_bytes: int) -> Path:
    """Makes a file whose every block has been written, as a device's have."""
    noise = os.urandom(8 * MIB)
    with open(path, "wb", buffering=0) as file:
        for off in range(0, size_bytes, len(noise)):
            file.write(noise[: size_bytes - off])
    drop_from_cache(path)
    return path


def drop_from_cache(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
