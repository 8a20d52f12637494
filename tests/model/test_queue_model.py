"""SPIN searches every interleaving of the two models, and must find the fault in each mutant."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from volume import run

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")

WRAPPING = dict(DEPTH=2, NGROUPS=3, LANES=1, NROUNDS=0, NTICKETS=0, START=0)
CROWDED = dict(DEPTH=2, NGROUPS=3, LANES=2, NROUNDS=1, NTICKETS=1, START=1)
WARPS = dict(DEPTH=4, NGROUPS=2, LANES=3, NROUNDS=1, NTICKETS=0, START=3)
TICKETS = dict(DEPTH=4, NGROUPS=2, LANES=2, NROUNDS=1, NTICKETS=1, START=3)
HOARDER = dict(DEPTH=4, NGROUPS=1, LANES=3, NROUNDS=0, NTICKETS=3, START=0)

# Those of rounds.pml, which have buffers.
SCARCE = dict(DEPTH=2, NBUFFERS=1, NGROUPS=2, LANES=3, NTICKETS=0)
THREE = dict(DEPTH=2, NBUFFERS=1, NGROUPS=3, LANES=1, NTICKETS=0)
MIXED = dict(DEPTH=4, NBUFFERS=2, NGROUPS=2, LANES=2, NTICKETS=1)
LAST_BUFFER = dict(DEPTH=4, NBUFFERS=1, NGROUPS=2, LANES=2, NTICKETS=1)

DEADLOCK = "invalid end state"

SHAPES = dict(tickets=TICKETS, wrapping=WRAPPING, crowded=CROWDED, warps=WARPS, hoarder=HOARDER)
SHAPES |= dict(scarce=SCARCE, three=THREE, mixed=MIXED, last_buffer=LAST_BUFFER)

# The shape, the text to replace, its replacement, and what SPIN must report.
MUTANTS = {
    "no second look after unlocking the tail": (
        WARPS,
        "tail_lock = 0 /* and look again */",
        "tail_lock = 0; break",
        "npublishers>0",
    ),
    "no lock on the tail": (WARPS, "!tail_lock -> tail_lock = 1", "!tail_lock", "assertion"),
    "no lock on the head": (WARPS, "-> head_lock = 1", "", "assertion|" + DEADLOCK),
    "the tail passes entries that are not marked": (
        WARPS,
        "sq_doorbell = tail;",
        "sq_doorbell = next_position;",
        r"sq\[sq_head\]!=0",
    ),
    "no limit on tickets": (HOARDER, "async_room = DEPTH / 2 - 1", "async_room = 99", DEADLOCK),
    "tickets may hold half the queue": (
        HOARDER,
        "async_room = DEPTH / 2 - 1",
        "async_room = DEPTH / 2",
        DEADLOCK,
    ),
    "a group waits for all the slots that it wants": (
        HOARDER,
        "nfree >= LEAST_GRANT(want)",
        "nfree >= want",
        DEADLOCK,
    ),
    "as many slots as ring entries": (
        WRAPPING,
        "NSLOTS (DEPTH - 1)",
        "NSLOTS DEPTH",
        "assertion|" + DEADLOCK,
    ),
    "the excess of a reservation is kept": (
        WARPS,
        "count = count + want - got",
        "skip",
        r"nfree==|" + DEADLOCK,
    ),
    "a slot keeps its last status": (WRAPPING, "done = done & ~(1 << i);", "", r"life\[i\]=="),
    "a look that finds nothing keeps the lock": (
        WARPS,
        "else -> head_lock = 0;",
        "else ->",
        DEADLOCK,
    ),
    "no CQ doorbell": (WRAPPING, "cq_doorbell = at % DEPTH;", "skip;", DEADLOCK),
    "a round holds one queue while it waits for another": (
        SCARCE,
        ":: got[0] || got[1] ->",
        ":: (got[0] || !LEFT(0)) && (got[1] || !LEFT(1)) ->",
        DEADLOCK,
    ),
    "a lane holds its slot while it waits for a buffer": (
        LAST_BUFFER,
        "IS_LARGE(q) && !free_buffers[q] ->",
        "false ->",
        DEADLOCK,
    ),
    "a lane with no buffer keeps its reservation": (
        LAST_BUFFER,
        "got[q]--; nfree[q]++",
        "got[q]--",
        "nfree|" + DEADLOCK,
    ),
    "tickets may hold every buffer": (LAST_BUFFER, "= NBUFFERS / 2", "= NBUFFERS", DEADLOCK),
    "a round reaps only one of its queues": (SCARCE, "\tREAP(1)\n", "", DEADLOCK),
}


def model_of(shape):
    name = "rounds.pml" if "NBUFFERS" in shape else "queue.pml"
    return (Path(__file__).parent / name).read_text()


def search(folder, model, shape):
    (folder / "queue.pml").write_text(model)
    settings = [f"-D{name}={value}" for name, value in shape.items()]
    run("spin", *settings, "-a", "queue.pml", cwd=folder)
    optimize = "-O1" if shape is TICKETS else "-O0"  # the others take less time than -O1 would
    run("cc", optimize, "-w", "-DSAFETY", "-DNOFAIR", "-o", "pan", "pan.c", cwd=folder)
    return run("./pan", "-n", "-w22", "-m100000", cwd=folder).stdout


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The verifier's reports, as futures, so that the searches use every core."""
    jobs = {name: (model_of(shape), shape) for name, shape in SHAPES.items()}
    for name, (shape, old, new, _) in MUTANTS.items():
        assert model_of(shape).count(old) == 1, name
        jobs[name] = model_of(shape).replace(old, new), shape
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield {
            name: pool.submit(search, tmp_path_factory.mktemp("spin"), *job)
            for name, job in jobs.items()
        }


@pytest.mark.parametrize("name", SHAPES)
def test_no_interleaving_goes_wrong(name, reports):
    report = reports[name].result()
    assert "errors: 0" in report, report
    assert "Search not completed" not in report and "too small" not in report, report
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 10000


@pytest.mark.parametrize("name", MUTANTS)
def test_the_search_finds_the_fault(name, reports):
    report = reports[name].result()
    assert re.search(f"^pan:1: .*({MUTANTS[name][3]})", report, re.M), report
