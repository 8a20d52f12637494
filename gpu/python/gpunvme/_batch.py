"""Reads and writes that run in the background."""

import contextlib
import ctypes
import errno
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _lib
from ._buffers import Loan, place
from ._file import File, _in_range
from ._lib import check, lib

Segment = tuple[File, Any, int]  # a file, a buffer or a list of them, and an offset

_EVENTS_AT_ONCE = 256


@dataclass
class _Entry:
    loan: Loan
    name: str | int
    nrunning: int  # of its spans
    result: int = 0


def _finish(handle: ctypes.c_void_p, owner_pid: int, entries: object) -> None:
    """The memory of `entries` lasts until the library has let go of it."""
    if os.getpid() == owner_pid:
        lib.gnv_batch_finish(handle)


class Batch:
    """Entries run in no set order. It holds their buffers until they end, even if it is dropped.

    Leaving a `with` block waits for them all, and raises the first failure.
    """

    __module__ = "gpunvme"

    def __init__(self) -> None:
        self._handle, self._pid = ctypes.c_void_p(), os.getpid()
        check(lib.gnv_batch_create(self._handle))
        self._changed = threading.Condition()  # guards all that follows
        self._entries: dict[int, _Entry] = {}
        self._next_number = self._nusers = 0
        self._closed = False
        self._failure: OSError | None = None
        self._finish = weakref.finalize(self, _finish, self._handle, self._pid, self._entries)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a batch cannot be copied or pickled")

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with contextlib.suppress(OSError) if kind else contextlib.nullcontext():
            self.close()

    @contextlib.contextmanager
    def _use(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise ValueError("a forked child cannot use its parent's batch")
        with self._changed:
            if self._closed:
                raise ValueError("the batch is closed")
            self._nusers += 1
        try:
            yield
        finally:
            with self._changed:
                self._nusers -= 1
                self._changed.notify_all()

    def read(self, segments: Iterable[Segment]) -> range:
        """Starts an entry for each (file, buffer, offset), or for none. Returns their numbers."""
        return self._submit(list(segments), _lib.READ)

    def write(self, segments: Iterable[Segment]) -> range:
        """The same for writes. A buffer must not change until its entry has ended."""
        return self._submit(list(segments), _lib.WRITE)

    def _submit(self, segments: list[Segment], direction: int) -> range:
        with self._use(), contextlib.ExitStack() as uses:
            with self._changed:
                numbers = range(self._next_number, self._next_number + len(segments))
                self._next_number = numbers.stop
            entries, ios = {}, []
            for number, (file, buffer, offset) in zip(numbers, segments, strict=True):
                handle = uses.enter_context(file._use_to(direction))
                loan = Loan(writable=direction == _lib.READ)
                parts = place(loan.spans(buffer) or [0, 0], _in_range("offset", offset))
                entries[number] = _Entry(loan, file.name, len(parts))
                ios += [_lib.Io(handle, *part, number, direction) for part in parts]
            with self._changed:
                self._entries.update(entries)
            if result := lib.gnv_batch_submit(self._handle, (_lib.Io * len(ios))(*ios), len(ios)):
                with self._changed:
                    for number in numbers:
                        del self._entries[number]
            check(result)
        return numbers

    def wait(self, least: int = 1, timeout: float | None = None) -> dict[int, int | OSError]:
        """Each entry that has ended since the last call, with its count of bytes or its error.

        It waits until there are `least`, or none is running, or `timeout` seconds have passed.
        """
        with self._use():
            return self._collect(least, timeout)

    def _collect(self, least: int, timeout: float | None) -> dict[int, int | OSError]:
        deadline = None if timeout is None else time.monotonic() + min(timeout, 1e9)
        events = (_lib.Event * _EVENTS_AT_ONCE)()
        ended: dict[int, int | OSError] = {}
        while True:
            wanted = min(max(least - len(ended), 0), len(events))
            left_ns = -1 if deadline is None else max(int((deadline - time.monotonic()) * 1e9), 0)
            count = check(lib.gnv_batch_wait(self._handle, events, wanted, len(events), left_ns))
            with self._changed:
                for event in events[:count]:
                    self._take(event.cookie, event.result, ended)
            if count < len(events) and (count < wanted or len(ended) >= least):
                return ended

    def _take(self, number: int, result: int, ended: dict[int, int | OSError]) -> None:
        entry = self._entries[number]
        if entry.result >= 0:
            entry.result = result if result < 0 else entry.result + result
        entry.nrunning -= 1
        if entry.nrunning:
            return
        self._entries.pop(number).loan.close()
        outcome = ended[number] = _lib.outcome(entry.result, entry.name)
        if isinstance(outcome, OSError) and outcome.errno != errno.ECANCELED:
            self._failure = self._failure or outcome

    def cancel(self) -> None:
        """Ends the entries that have not started, with ECANCELED, which close() does not raise."""
        with self._use():
            check(lib.gnv_batch_cancel(self._handle))

    def close(self) -> None:
        """Waits for every entry, and raises the first failure, even one that wait() has given."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.wait_for(lambda: not self._nusers)
        self._collect(len(self._entries), None)
        self._finish()
        if self._failure:
            raise self._failure
