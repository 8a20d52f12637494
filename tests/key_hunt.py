"""Looks for keys in the memory of a process that a test has started."""

import contextlib
import os
import re
from pathlib import Path

PAGE = 4096
LARGEST = 256 << 20  # larger mappings are reservations


def resident_bytes(pagemap, memory, start, end):
    """Yields the runs of a mapping's pages that are there."""
    flags = os.pread(pagemap, (end - start) // PAGE * 8, start // PAGE * 8)[7::8]
    for run in re.finditer(rb"[\x40-\xff]+", flags):
        with contextlib.suppress(OSError):  # it has just been unmapped
            yield os.pread(memory, len(run[0]) * PAGE, start + run.start() * PAGE)


def places_of(pid, *keys):
    """The mappings that hold any 16 aligned bytes of the keys, as (protected, description).

    AES's first round keys are the key itself, so this finds those too.
    """
    pieces = {key[at : at + 16] for key in keys for at in range(0, len(key) - 15, 16)}
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    layout = r"^(([0-9a-f]+)-([0-9a-f]+) [r-][w-]-[^\n]*).*?^Rss: +(\d+).*?^VmFlags:([^\n]*)"
    places = set()
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap, open(f"/proc/{pid}/mem", "rb") as memory:
        for line, start, end, resident, flags in re.findall(layout, smaps, re.M | re.S):
            start, end, flags = int(start, 16), int(end, 16), set(flags.split())
            if resident == "0" or end - start > LARGEST or "io" in flags:
                continue
            runs = resident_bytes(pagemap.fileno(), memory.fileno(), start, end)
            if any(piece in run for run in runs for piece in pieces):
                places.add(({"lo", "dd"} <= flags, line))
    return places


def assert_protected(pid, *keys):
    """The keys are there, and only where memory is locked and left out of core dumps."""
    places = places_of(pid, *keys)
    assert places and all(protected for protected, _ in places), places
