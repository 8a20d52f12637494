"""The server model: the library and its device code on 1, 4 and 16 emulated SSDs whose time is
virtual. No figure here is of hardware. server.cu takes each one.

A command waits for its turn on its SSD, then for the latency, and then for its turn on the link,
which charges its SQE, CQE and PRP list with its data, and 24 bytes for each packet of up to 256. A
kernel's only time is its sleeps: __nanosleep(t) lasts from 0 to 2t, as PTX allows. A flush takes a
command's full latency, and does not count as a read. GPUNVME_MODEL_THREADS_PER_SM=256 makes a run
cheaper, with a quarter of the threads. Each row is one run on `direct`:

random reads   Every resident thread calls gnv_read(), or gnv_view_gather() gets four rows for each.
               A lap is the most commands that were out at once. After a lap and 4 latencies, the
               rate is taken over 2 laps and 12 latencies. It counts rows delivered or commands
               completed, whichever is less.
bulk           128 MiB, by one stream call or by 128 blocks of 1,024 threads. The first latency
               counts, so about 0.96 of the limit is the most on 4 or 16 SSDs.
scatter        The same, staged, as files of 32 pages from 32 tensors. Every second border between
               pages of 18 KiB lies inside a block, which takes a command of its own.
one warp       The kernel's time for 32 random rows of 4 KiB, divided by the latency.
mean command   Bytes over commands, into cudaMalloc() memory. Other paths run in real time.
launches       Counted by the CUDA test double, over one gnv_pread().
device memory  What a view adds once the queues exist. The sparse file has 64 pieces of 1 MiB.
a range        The least real time of five, beside that for a file that is as long as the range.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from harness import Bench, Rates, Row, brief
from ssd.ssd import CLIENTS, Ssd
from volume import BUILD, GIB, KIB, MIB, TIB, Volume, run

SSD_COUNTS = (1, 4, 16)
SSD = {"nqueues": 128, "depth_limit": 1024, "mdts": 7}  # tests/ssd/clock.h has the rates
DATA_BYTES = 128 * MIB
SHARE = 0.9  # of the limit, for every rate
SCALES = {"M/s": 1e6, "GB/s": 1e9, "KiB": KIB, "MiB": MIB}
CALLS = {"read": "gnv_read", "warp": "gnv_gather_warp", "gather": "gnv_view_gather"}
PROGRAMS = BUILD / "tests/ssd"
WRITES_ORDERING = "GNV_SIMT_ATTRIBUTE_118"  # from 100 on, a kernel sees a peer's writes in order


@dataclass
class Modelled(Row):
    """One run, since virtual time repeats. Its peer, if it has one, is the modelled limit."""

    at_most: bool = False
    note: str = ""

    @property
    def figure(self) -> float:
        return self.ours.median / (self.peer.median if self.peer else SCALES.get(self.unit, 1))

    def text(self) -> str:
        def show(rates: Rates) -> str:
            return brief(rates.median / SCALES.get(self.unit, 1))

        target = ""
        if self.target is not None:
            met = self.figure <= self.target if self.at_most else self.figure >= self.target
            target = f"{'at most ' * self.at_most}{self.target:g}{'' if met else ', missed'}"
        ratio = f"{self.figure:.2f}" if self.peer else ""
        peer = f"{self.peer.name}: {show(self.peer)}" if self.peer else ""
        cells = [f"{self.work}, {self.unit}", ratio, target, show(self.ours) + self.note, peer]
        return f"| {' | '.join(cells)} |"


class Server:
    """A volume on modelled SSDs, which is made when a row first needs it."""

    def __init__(self, folder: Path, nssds: int, data_bytes: int, room_bytes: int) -> None:
        self.folder, self.nssds = folder, nssds
        self.data_bytes, self.room_bytes = data_bytes, room_bytes
        self.env = os.environ | {"GPUNVME_TEST_SSDS": str(folder), "GPUNVME_PATH": "direct"}
        self.stack = ExitStack()
        self.ssds: list[Ssd] = []

    @cached_property
    def mount(self) -> Path:
        self.folder.mkdir()
        (self.folder / "clock").touch()
        for i in range(self.nssds):
            size = self.room_bytes // self.nssds // MIB * MIB
            self.ssds.append(Ssd(self.folder, f"0000:{i + 1:02x}:00.0", size, **SSD))
        volume = Volume(self.folder, devices=[ssd.address for ssd in self.ssds])
        self.stack.enter_context(volume)
        run(PROGRAMS / "mkfs.gpunvme", *volume.members, env=self.env)
        volume.mount(executable=PROGRAMS / "mount.gpunvme", env=self.env)
        self.stack.callback(volume.unmount)
        self.mount = volume.path
        self.run("fill", "data", "words", self.data_bytes, 0)
        return Path(volume.path)

    def run(self, *args: object, path: str = "direct", flushes: bool = False) -> list[float]:
        command = [str(word) for word in (BUILD / "tests/bench/server", *args)]
        env = self.env | {"GPUNVME_PATH": path, WRITES_ORDERING: "0" if flushes else "100"}
        said = subprocess.check_output(command, cwd=self.mount, env=env, timeout=900)
        return [float(word) for word in said.split()]

    def made(self, name: str, len_bytes: int, *offsets: int) -> str:
        """A file with `len_bytes` of server.cu's words at each offset, and holes between."""
        if not (self.mount / name).exists():
            self.run("fill", name, "words", len_bytes, *offsets)
        return name

    def made_large(self, size_bytes: int) -> str:
        """A file with no hole, all zeros but for its last MiB. The SSDs don't store the zeros."""
        if not (self.mount / "large").exists():
            for ssd in self.ssds:
                ssd.faulty_queues, ssd.lose_writes = CLIENTS, 1
            self.run("fill", "large", "zeros", size_bytes - MIB, 0)
            for ssd in self.ssds:
                ssd.lose_writes = 0
            self.run("fill", "large", "words", MIB, size_bytes - MIB)
        return "large"


@contextmanager
def server_of(
    folder: Path, nssds: int, data_bytes: int = DATA_BYTES, room_bytes: int = 4 * GIB
) -> Iterator[Server]:
    server = Server(folder / f"ssds-{nssds}", nssds, data_bytes, room_bytes)
    with server.stack:
        yield server


@dataclass
class Table:
    bench: Bench
    server: Server
    flushes: bool = False  # the GPU needs a flush after its reads

    def name(self, work: str) -> str:
        ssds = f"{self.server.nssds} SSD{'s' * (self.server.nssds > 1)}"
        return f"model: {work}, on {ssds}{', with flushes' * self.flushes}"

    def run(self, *args: object) -> list[float]:
        return self.server.run(*args, flushes=self.flushes)

    def wants(self, work: str) -> bool:
        return self.bench.wants(self.name(work))

    def add(self, work: str, unit: str, value: float, target: float | None, at_most: bool) -> None:
        ours = Rates("model", [value])
        self.bench.add(Modelled(self.name(work), unit, target, ours, None, at_most=at_most))

    def rate(self, work: str, unit: str, kind: str, *args: object) -> None:
        if self.wants(work):
            rate, limit, nout = self.run(kind, "data", self.server.nssds, *args)
            rates = Rates("model", [rate]), Rates("modelled limit", [limit])
            note = f" (up to {nout:,.0f} commands out)"
            self.bench.add(Modelled(self.name(work), unit, SHARE, *rates, note=note))

    def rates(self) -> None:
        sizes = {"4 KiB": 4 * KIB, "512 B unverified": 512}
        for size, call in product(sizes, ("read", "gather")):
            self.rate(f"random {size}, {CALLS[call]}", "M/s", "random", call, sizes[size])
        ways = ("read",) if self.flushes else ("read", "write")
        for way in product(ways, ("blocks", "stream"), ("staged", "in-place")):
            self.rate("bulk {} by {}, {}".format(*way), "GB/s", "bulk", *way)
        for verb, kib in product(ways, (64, 18)):
            self.rate(f"scatter {verb} of {kib} KiB pages", "GB/s", "pages", verb, kib * KIB)

    def one_warp(self) -> None:
        for call, name in CALLS.items():
            if self.wants(work := f"one warp's 32 rows, {name}"):
                self.add(work, "latencies", self.run("warp", "data", call, 32)[0], 1.5, True)

    def mean_commands(self) -> None:
        for path in ("direct", "relay", "proxy", "local"):
            if self.wants(work := f"mean command of a 16 MiB stream read, {path}"):
                (mean,) = self.server.run("mean", "data", 16 * MIB, path=path)
                self.add(work, "KiB", mean, 128, False)

    def launches(self) -> None:
        size = self.bench.size_bytes
        for way in ("staged", "in-place"):
            if self.wants(work := f"launches for a {size / GIB:g} GiB host read, {way}"):
                (count,) = self.server.run("launches", self.server.made("long", size, 0), way)
                self.add(work, "launches", count, size / (8 * MIB), True)

    def views(self) -> None:
        server, large = self.server, f"{self.bench.large_bytes / GIB:g} GiB"

        def cost(name: str, part: str = "whole") -> list[float]:
            return server.run("view", name, server.made("small", MIB, 0), part)

        if self.wants(work := "device memory for the queues and a first view"):
            self.add(work, "MiB", cost("data")[1], None, True)
        if self.wants(work := f"device memory for a view of {large}"):
            self.add(work, "KiB", cost(server.made_large(self.bench.large_bytes))[0], None, True)
        if self.wants(work := "device memory for a view of a sparse 10 TiB"):
            ends = range(10 * TIB, 0, -10 * TIB // 64)
            sparse = server.made("sparse", MIB, *(end - MIB for end in ends))
            self.add(work, "KiB", cost(sparse)[0], None, True)
        if self.wants(work := f"real time to take a view of a range: 1 MiB of {large}"):
            ranged = cost(server.made_large(self.bench.large_bytes), "range")[2]
            self.add(work, "times a 1 MiB file's", ranged / cost("small", "range")[2], 2, True)


def measure(bench: Bench) -> None:
    for nssds in SSD_COUNTS:
        is_last = nssds == SSD_COUNTS[-1]
        room_bytes = 4 * GIB + is_last * (bench.size_bytes + bench.large_bytes) * 5 // 4
        with server_of(bench.folder, nssds, room_bytes=room_bytes) as server:
            table = Table(bench, server)
            table.rates()
            table.mean_commands()
            if is_last:
                table.one_warp()
                table.launches()
                table.views()
                flushing = Table(bench, server, flushes=True)
                flushing.rates()
                flushing.one_warp()
