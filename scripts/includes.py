#!/usr/bin/env python3
"""Checks that includes point one way between the folders, and that no header leads back to itself.

Run it from the root of the checkout. docs/architecture.md has the same table in words."""

import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

# A folder may include its own files, the folders listed for it, and whatever those may. A folder
# that is not listed belongs to its parent. A single header is an exception, and is not passed on.
BELOW = {
    "include": [],
    "common": [],
    "common/crypto": ["common"],
    "driver/proto": ["common", "include"],
    "driver/block": ["common", "driver/nvme/open.h"],
    "driver/nvme": ["driver/block", "include", "common/crypto/crc32c.h"],
    "driver/soft": ["driver/block", "driver/proto"],
    "driver": ["driver/nvme", "driver/soft"],
    "fs/core": ["common/crypto", "driver/nvme"],
    "fs/clients": ["fs/core", "driver"],
    "fs/fuse": ["fs/clients"],
    "mkfs": ["fs/core"],
    # With session/, memory/ and cuda/. Probes read as a host call and a view do, and closing or
    # freeing waits for what kernels and streams have left.
    "gpu": [
        "common/crypto",
        "driver",
        "gpu/host/segment.h",
        "gpu/view/state.h",
        "gpu/view/tickets.h",
        "gpu/stream/reaper.h",
        "gpu/table/kernel.cuh",
    ],
    "gpu/host": ["gpu"],
    "gpu/view": ["gpu"],
    "gpu/stream": ["gpu/view"],
    "gpu/table": ["gpu/host", "gpu/view"],
    "gpu/cufile": ["common", "include", "gpu/cuda/api.h", "gpu/exit_hook.h", "gpu/write_whole.h"],
    "gpu/sim": [],
    "tools": [
        "common/crypto",
        "driver",
        "fs/core/fs.h",
        "fs/core/admin_ioctl.h",
        "fs/core/device_names.h",
        "gpu/write_whole.h",
    ],
    "examples": ["include"],
}
ABOVE_ALL = "tests"
SEARCHED = (".", "include", "gpu/sim/include")  # the compilers' -I


def folder_of(file):
    return max((f for f in [*BELOW, ABOVE_ALL] if file.startswith(f"{f}/")), key=len, default=None)


def reaches(folder: str, other: str | None) -> bool:
    return folder == other or any(reaches(f, other) for f in BELOW[folder] if f in BELOW)


def may_include(folder: str, header: str) -> bool:
    return folder == ABOVE_ALL or header in BELOW[folder] or reaches(folder, folder_of(header))


def includes(file, files):
    """The files of the tree that it names. The simulator's stand for the system's in tests."""
    text = Path(file).read_text()
    for bracket, name in re.findall(r'^\s*#\s*include\s*([<"])(.+?)[>"]', text, re.M):
        places = [os.path.dirname(file)] if bracket == '"' else []
        places += SEARCHED if folder_of(file) in (ABOVE_ALL, "gpu/sim") else SEARCHED[:-1]
        found = (os.path.normpath(os.path.join(place, name)) for place in places)
        if header := next((path for path in found if path in files), None):
            yield header


def faults(graph):
    for file, headers in graph.items():
        if not (folder := folder_of(file)):
            yield f"{file}: its folder is not in the table in scripts/includes.py"
            continue
        for header in headers:
            if not may_include(folder, header):
                yield f"{file}: includes {header}, which is not below {folder}/"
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
