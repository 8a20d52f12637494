"""The queue protocol alone, and the software controller alone.

The submitter bounds the first row: it waits to own each SQ entry's cache line, which the controller
read last. So the rate follows the distance between the two cores, which a hypervisor may change.
"""

import os
from functools import partial

from costs import metered
from harness import Bench, Row
from volume import BUILD, GIB, run

PROTOCOL = "the queue protocol against a null controller"
THREADS = "encrypted reads from a null device, by two controller threads"


def measure_protocol(bench: Bench) -> None:
    rates = bench.take_turns(
        {"ours": lambda _: float(run(BUILD / "tests/bench/null_queue").stdout)}
    )
    bench.add(Row(PROTOCOL, "M/s", 20, rates["ours"], None))


def measure_threads(bench: Bench) -> None:
    def once(nthreads: int, _seed: int) -> float:
        output, usage = metered(BUILD / "tests/bench/null_device", nthreads, volume=None)
        return usage.rate(float(output), 1, GIB)

    rates = bench.take_turns({"two": partial(once, 2), "one thread": partial(once, 1)})
    bench.add(Row(THREADS, "MB/s", 1.1, *rates.values()))


def measure(bench: Bench) -> None:
    for work, measure_work in {PROTOCOL: measure_protocol, THREADS: measure_threads}.items():
        if bench.wants(work) and len(os.sched_getaffinity(0)) < 2:
            bench.skip(work, "it needs two cores")
        elif bench.wants(work):
            measure_work(bench)
