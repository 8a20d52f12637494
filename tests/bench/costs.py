"""What a run costs, however fast the disk is: CPU time, system calls, messages and copies.

A program calls perf_mark() of common/perf_mark.h around its timed parts. Only those are metered.
CPU time is taken in every run. Counting slows system calls down, so it gets a run of its own.

CPU time is that of the client and the daemon, with all their threads and their polling; fio's is
from its own report. Neither has the kernel's threads, or interrupts on an idle core. Requests to
the daemon are FUSE requests and round trips on the socket. Copies are the bytes that the library
and the software controller staged or decrypted, over those delivered.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from volume import BUILD, Volume, run  # noqa: E402

# The daemon answers each FUSE request with a writev(), and each message with a sendmsg().
EVENTS = {
    "raw_syscalls:sys_enter": "system_calls",
    "syscalls:sys_enter_sched_yield": "yields",
    "syscalls:sys_enter_writev": "fuse_replies",
    "syscalls:sys_enter_sendmsg": "sends",
}
ACK = b"ack\n\0"
_counting = False


@dataclass
class Usage:
    """Of the timed parts. `counts` has EVENTS' names, and bytes "moved" and "staged"."""

    client_s: float = 0
    daemon_s: float = 0
    counts: Counter[str] = field(default_factory=Counter)

    def rate(self, value: float, noperations: int, nbytes: int) -> "Rate":
        rate = Rate(value)
        rate.usage, rate.noperations, rate.nbytes = self, noperations, nbytes
        return rate


class Rate(float):
    """A run's rate, with what it cost and what it did."""

    usage: Usage
    noperations: int
    nbytes: int


@contextmanager
def counting() -> Iterator[None]:
    global _counting
    _counting = True
    try:
        yield
    finally:
        _counting = False


def can_count() -> bool:
    """Ubuntu's `perf` is a wrapper, which fails if the running kernel's own is not installed."""
    return os.geteuid() == 0 and subprocess.getstatusoutput("perf --version")[0] == 0


def cpu_seconds(pid: int) -> float:
    """Of all its threads, those that have ended too. The ID is clock_getcpuclockid()'s."""
    return time.clock_gettime(~pid << 3 | 2)


def pipe(stack: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return stack.enter_context(open(reader, "rb", 0)), stack.enter_context(open(writer, "wb", 0))


def bytes_counted(volume: Volume) -> Counter[str]:
    """The library stages bytes for its caller, and the software controller for the devices."""
    stats = json.loads(run(BUILD / "bin/gpunvme", "stat", "--json", volume.path).stdout)["stats"]
    library = stats["volume"]
    return Counter(
        moved=library["bytes_staged"] + library["bytes_in_place"],
        staged=sum(row["bytes_staged"] for row in [library, *stats["devices"]]),
    )


class Perf:
    """`perf stat` on running processes. It counts between "enable" and "disable"."""

    def __init__(self, stack: ExitStack, pids: list[int]) -> None:
        theirs, self.control = pipe(stack)
        self.ack, their_ack = pipe(stack)
        fds = theirs.fileno(), their_ack.fileno()
        command = ["perf", "stat", "-x,", "--delay=-1", "--control=fd:{},{}".format(*fds)]
        # It runs for as long as `cat` does, even if the processes end first.
        command += ["-e", ",".join(EVENTS), "-p", ",".join(map(str, pids)), "--", "cat"]
        self.process = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, pass_fds=fds
            )
        )
        their_ack.close()

    def tell(self, word: bytes) -> None:
        self.control.write(word)
        assert self.ack.read(len(ACK)), f"perf failed: {self.process.communicate()[1]}"

    def counts(self) -> Counter[str]:
        rows = [line.split(",") for line in self.process.communicate()[1].splitlines()]
        return Counter({EVENTS[row[2]]: int(row[0]) for row in rows if row[0].isdigit()})


def metered(
    *command: object, volume: Volume | None, env: dict[str, str] | None = None
) -> tuple[str, Usage]:
    """Runs a program that marks its timed parts, and gives its output. `volume` is the one that it
    uses, whose daemon is metered too."""
    usage, perf, words = Usage(), None, [str(word) for word in command]
    with ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile("w+"))
        marks, their_marks = pipe(stack)
        their_ack, ack = pipe(stack)
        fds = {"PERF_CTL_FD": their_marks.fileno(), "PERF_ACK_FD": their_ack.fileno()}
        env = {**(env or os.environ), **{name: str(fd) for name, fd in fds.items()}}
        client = subprocess.Popen(words, stdout=output, env=env, pass_fds=list(fds.values()))
        stack.callback(client.kill)
        their_marks.close()
        while word := marks.read(16):
            sign = -1 if word == b"enable\n" else 1
            if _counting and volume:
                perf = perf or Perf(stack, [client.pid, volume.pid])
                if sign > 0:
                    perf.tell(word)
                usage.counts.update({name: sign * n for name, n in bytes_counted(volume).items()})
                if sign < 0:
                    perf.tell(word)
            usage.client_s += sign * cpu_seconds(client.pid)
            usage.daemon_s += sign * cpu_seconds(volume.pid) if volume else 0
            ack.write(ACK)
        assert client.wait() == 0, f"{words} exited with {client.returncode}"
        assert usage.client_s > 0, f"{words} marked no timed part"
        usage.counts.update(perf.counts() if perf else {})
        output.seek(0)
        return output.read(), usage
