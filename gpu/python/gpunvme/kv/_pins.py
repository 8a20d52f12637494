"""Locks between the users of a folder. They are on bytes of files, so they end with a kill."""

import collections
import fcntl
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

# The kernel searches all of a file's locks for each new one: 16,000 on one file take seconds.
PIN_FILES = 64

_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38  # not every build of Python has their names
_FLOCK = struct.Struct("hhqqq")


def _byte_of(name: str) -> int:
    """Two names that share a byte only delay each other's eviction."""
    return zlib.crc32(os.fsencode(name))


def _lock_byte(fd: int, command: int, kind: int, byte: int) -> int:
    answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_FLOCK.unpack(answer)[0])


def _excluding(fd: int, command: int, byte: int, work: Callable[[], T]) -> T:
    """A signal's exception can come at the start of any Python function, so the unlock calls none.
    That is also why this is no context manager."""
    unlock = _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, byte, 1, 0)
    try:
        _lock_byte(fd, command, fcntl.F_WRLCK, byte)
        return work()
    finally:
        fcntl.fcntl(fd, _OFD_SETLK, unlock)


class Pins:
    """A pinned name is not evicted. A writer pins a name from before it is in the index until its
    file exists, or else the file could appear after its row had gone, and never be evicted."""

    def __init__(self, index_fd: int, fds: Sequence[int]) -> None:
        self._index_fd, self._fds = index_fd, fds
        self._lock = threading.Lock()
        self._counts: collections.Counter[int] = collections.Counter()

    def _call(self, command: int, kind: int, byte: int) -> int:
        return _lock_byte(self._fds[byte % PIN_FILES], command, kind, byte)

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            for byte in map(_byte_of, names):
                if byte not in self._counts:
                    self._call(_OFD_SETLKW, fcntl.F_RDLCK, byte)
                self._counts[byte] += 1

    def remove(self, names: Iterable[str]) -> None:
        with self._lock:
            for byte in map(_byte_of, names):
                if self._counts[byte] > 1:
                    self._counts[byte] -= 1
                elif self._counts.pop(byte, 0):
                    self._call(_OFD_SETLK, fcntl.F_UNLCK, byte)

    def __contains__(self, name: str) -> bool:
        byte = _byte_of(name)
        return byte in self._counts or self._call(_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK

    def if_free(self, name: str, work: Callable[[], T]) -> T | None:
        """Does `work` unless the name has a pin. A new one waits until it is done."""
        byte = _byte_of(name)
        with self._lock, suppress(BlockingIOError):
            if byte not in self._counts:
                return _excluding(self._fds[byte % PIN_FILES], _OFD_SETLK, byte, work)
        return None

    @contextmanager
    def holding(self, names: list[str]) -> Iterator[None]:
        self.add(names)
        try:
            yield
        finally:
            self.remove(names)

    def alone(self, work: Callable[[], T]) -> T:
        """Keeps other handles out of the index meanwhile, but not this one's other threads."""
        return _excluding(self._index_fd, _OFD_SETLKW, 0, work)
