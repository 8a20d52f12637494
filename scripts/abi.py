#!/usr/bin/env python3
"""Checks that the headers which users' kernels inline have not changed under their ABI number.

Run it from the root of the checkout. Comments and layout do not count."""

import argparse
import hashlib
import re
import sys
from pathlib import Path

RECORD = Path("scripts/abi.txt")
NUMBERED = Path("include/gpunvme/abi.h")
NUMBER = re.compile(r"(?<=#define GNV_ABI )\d+")
TOKEN = re.compile(r'/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\])*"|\w+|[^\s\\])', re.DOTALL)


def describe() -> str:
    digest = hashlib.sha256()
    for header in [*sorted(NUMBERED.parent.glob("*.h")), Path("include/gpunvme_device.cuh")]:
        digest.update(" ".join(filter(None, TOKEN.findall(header.read_text()))).encode())
    return f"{NUMBER.findall(NUMBERED.read_text())[0]} {digest.hexdigest()}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--next", action="store_true", help="raise the number, and record")
    action.add_argument("--amend", action="store_true", help="record under an unreleased number")
    args = parser.parse_args()
    if args.next:
        number = int(RECORD.read_text().split()[0]) + 1
        NUMBERED.write_text(NUMBER.sub(str(number), NUMBERED.read_text()))
    if args.next or args.amend:
        RECORD.write_text(describe())
    elif RECORD.read_text() != describe():
        sys.exit(
            f"{NUMBERED}: the device headers are not those recorded for GNV_ABI; run "
            "`scripts/abi.py --next`, or `--amend` if no release has that number yet"
        )


if __name__ == "__main__":
    main()
