"""Locks between the users of a folder. They are on bytes of one file, so they end with a kill."""

import collections
import fcntl
import os
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38  # not every build of Python has their names
_FLOCK = struct.Struct("hhqqq")
_INDEX_BYTE = 0


def _byte_of(name: str) -> int:
    """Two names that share a byte only delay each other's eviction."""
    return _INDEX_BYTE + 1 + zlib.crc32(os.fsencode(name))


class Pins:
    """A pinned name is not evicted. A writer pins a name from before it is in the index until its
    file exists, or else the file could appear after its row had gone, and never be evicted."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._counts: collections.Counter[int] = collections.Counter()

    def _call(self, command: int, kind: int, byte: int) -> int:
        answer = fcntl.fcntl(self._fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        return int(_FLOCK.unpack(answer)[0])

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            for byte in map(_byte_of, names):
                if byte not in self._counts:
                    self._call(_OFD_SETLK, fcntl.F_RDLCK, byte)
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

    @contextmanager
    def holding(self, names: list[str]) -> Iterator[None]:
        self.add(names)
        try:
            yield
        finally:
            self.remove(names)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other handles out of the index, but not this one's other threads."""
        self._call(_OFD_SETLKW, fcntl.F_WRLCK, _INDEX_BYTE)
        try:
            yield
        finally:
            self._call(_OFD_SETLK, fcntl.F_UNLCK, _INDEX_BYTE)
