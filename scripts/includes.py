#!/usr/bin/env python3
"""Checks that includes point one way between the folders, and that no header leads back to itself.

Run it from the root of the checkout. docs/architecture.md has the same table in words."""

import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

# A folder may include its own files, those of the folder below it, and what that one may.
BELOW = {
    "include": None,
    "driver": "include",
    "fs/core": "driver",
    "fs/fuse": "fs/core",
    "mkfs": "fs/core",
    "gpu": "driver",
    "gpu/cufile": "gpu",
    "tools": "gpu",
    "examples": "include",
}
ABOVE_ALL = "tests"
SEARCHED = (".", "include", "tests/simt/include")  # the compilers' -I


def folder_of(file):
    return max((f for f in [*BELOW, ABOVE_ALL] if file.startswith(f"{f}/")), key=len, default=None)


def may_include(folder, other):
    while folder in BELOW and folder != other:
        folder = BELOW[folder]
    return folder is not None and folder in (other, ABOVE_ALL)


def includes(file, files):
    """The files of the tree that it names. Only tests take the simulator's for the system's."""
    text = Path(file).read_text()
    for bracket, name in re.findall(r'^\s*#\s*include\s*([<"])(.+?)[>"]', text, re.M):
        places = [os.path.dirname(file)] if bracket == '"' else []
        places += SEARCHED if folder_of(file) == ABOVE_ALL else SEARCHED[:-1]
        found = (os.path.normpath(os.path.join(place, name)) for place in places)
        if header := next((path for path in found if path in files), None):
            yield header


def faults(graph):
    for file, headers in graph.items():
        if not folder_of(file):
            yield f"{file}: its folder is not in the table in scripts/includes.py"
            continue
        for header in headers:
            if not may_include(folder_of(file), folder_of(header)):
                yield f"{file}: includes {header}, which is not below {folder_of(file)}/"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "a cycle of includes: " + " -> ".join(reversed(error.args[1]))


def main():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, text=True).split("\0")
    files = {n for n in names if re.search(r"\.(c|cc|cu|cuh|h)$", n) and os.path.isfile(n)}
    return "\n".join(faults({file: list(includes(file, files)) for file in sorted(files)})) or None


if __name__ == "__main__":
    sys.exit(main())
