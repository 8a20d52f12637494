"""Tells the user how far a load or a save has come."""

import sys
import time
from collections.abc import Callable

Progress = bool | Callable[[int, int], object] | None


class Meter:
    """`progress` is called with the bytes that are done and their total. True prints them."""

    def __init__(self, progress: Progress = None, verb: str = "", total_bytes: int = 0) -> None:
        self._report = progress if callable(progress) else self._print if progress else None
        self._verb, self._done_bytes, self._total_bytes = verb, 0, total_bytes
        self._started = self._printed = time.monotonic()
        if callable(progress):
            progress(0, total_bytes)

    def add(self, nbytes: int) -> None:
        self._done_bytes += nbytes
        if self._report and nbytes:
            self._report(self._done_bytes, self._total_bytes)

    def finish(self) -> None:
        """For work of which some was not counted as it went."""
        self.add(self._total_bytes - self._done_bytes)

    def _print(self, done_bytes: int, total_bytes: int) -> None:
        """A terminal has one line redrawn, and a log gets a new one now and then."""
        now, redraws, is_last = time.monotonic(), sys.stderr.isatty(), done_bytes == total_bytes
        if is_last or now - self._printed >= (0.1 if redraws else 5):
            self._printed = now
            line = (
                f"gpunvme: {self._verb} {done_bytes / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB "
                f"({100 * done_bytes // total_bytes}%) in {now - self._started:.1f} s"
            )
            print(line, end="\r" if redraws and not is_last else "\n", file=sys.stderr, flush=True)
