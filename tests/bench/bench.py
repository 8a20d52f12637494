"""Measures gpunvme beside its peers, on the disk under $TMPDIR. See docs/performance.md."""

import argparse
import importlib
import os
import pickle
import tempfile
from pathlib import Path

import costs
from harness import Bench, Row
from volume import BUILD

# Each is a rows_*.py with a measure().
GROUPS = [
    "library",
    "files",
    "loaders",
    "tables",
    "checkpoints",
    "kv",
    "protocol",
    "mount",
    "model",
]
KEPT = BUILD / "bench"  # each group's last whole run, for the plot
PEERS_AXIS = "ratio to the peer: median and range; a black mark is the target"
MODEL_AXIS = "A MODEL, not hardware: share of the modelled limit; a black mark is the target"


def print_costs(rows: list[Row]) -> None:
    lines = [line for row in rows if (line := row.cost_text())]
    if not lines:
        return
    print("\nCosts of an operation. A transfer's CPU time is for a GiB, and its counts for a MiB\n")
    print("| work | CPU (client + daemon) | peer's CPU | system calls (yields) |", end="")
    print(" requests to the daemon | copies of a byte |", "|---" * 6 + "|", *lines, sep="\n")
    if not costs.can_count():
        print("\nThe counts were skipped: they need root, and perf")


def draw(path: Path, groups: list[str], axis: str) -> None:
    kept = [KEPT / group for group in groups if (KEPT / group).exists()]
    if rows := [row for file in kept for row in pickle.loads(file.read_bytes())]:
        importlib.import_module("plot").draw(rows, path, axis)
        print(f"\nA plot is in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of: {' '.join(GROUPS)}")
    parser.add_argument("--only", default="", help="the works whose names have this text")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gib", type=float, default=1, help="the size of a file")
    parser.add_argument("--large-gib", type=float, default=64, help="and the most for a large one")
    parser.add_argument("--plot", type=Path, help="draw the figures here, and the model's beside")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {' '.join(unknown)}")
    sizes = [int(gib * 1024) << 20 for gib in (args.gib, args.large_gib)]
    KEPT.mkdir(exist_ok=True)
    print(f"Medians of {args.rounds} interleaved runs, with their ranges\n")
    print("| work | ratio | target | gpunvme | peer |\n|---|---|---|---|---|", flush=True)
    measured = []
    for group in args.groups or GROUPS:
        where = os.getenv("TMPDIR", "/var/tmp")
        with tempfile.TemporaryDirectory(prefix="gpunvme-", dir=where) as folder:
            bench = Bench(Path(folder), args.rounds, *sizes, args.only)
            importlib.import_module(f"rows_{group}").measure(bench)
        measured += bench.rows
        if not args.only:
            (KEPT / group).write_bytes(pickle.dumps(bench.rows))
    print_costs(measured)
    if args.plot:
        draw(args.plot, [group for group in GROUPS if group != "model"], PEERS_AXIS)
        draw(args.plot.with_stem("model"), ["model"], MODEL_AXIS)


if __name__ == "__main__":
    main()
