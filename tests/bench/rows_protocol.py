"""The queue protocol alone."""

import os

from harness import Bench, Row
from volume import BUILD, run

WORK = "the queue protocol against a null controller"


def measure(bench: Bench) -> None:
    if not bench.wants(WORK):
        return
    if len(os.sched_getaffinity(0)) < 2:
        bench.skip(WORK, "it needs two cores")
        return
    rates = bench.take_turns(
        {"ours": lambda _: float(run(BUILD / "tests/bench/null_queue").stdout)}
    )
    bench.add(Row(WORK, "M/s", 20, rates["ours"], None))
