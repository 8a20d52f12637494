"""Looks for keys in the memory of a process that a test has started."""

import re
from pathlib import Path

LARGEST = 256 << 20  # larger mappings are reservations


def places_of(pid, *keys):
    """The mappings that hold any 16 aligned bytes of the keys, as (protected, description).

    AES's first round keys are the key itself, so this finds those too.
    """
    pieces = {key[at : at + 16] for key in keys for at in range(0, len(key) - 15, 16)}
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    layout = r"^(([0-9a-f]+)-([0-9a-f]+) [r-][w-]-[^\n]*).*?^Rss: +(\d+).*?^VmFlags:([^\n]*)"
    places = set()
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line, start, end, resident, flags in re.findall(layout, smaps, re.M | re.S):
            start, end, flags = int(start, 16), int(end, 16), set(flags.split())
            if resident == "0" or end - start > LARGEST or "io" in flags:
                continue
            try:
                memory.seek(start)
                content = memory.read(end - start)
            except OSError:  # it has just been unmapped
                continue
            if any(piece in content for piece in pieces):
                places.add(({"lo", "dd"} <= flags, line))
    return places


def assert_protected(pid, *keys):
    """The keys are there, and only where memory is locked and left out of core dumps."""
    places = places_of(pid, *keys)
    assert places and all(protected for protected, _ in places), places
