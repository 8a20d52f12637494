"""Locks between the users of a folder. They are on bytes of files, so they end with a kill."""

import collections
import fcntl
import os
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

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

    @contextmanager
    def barring(self, name: str) -> Iterator[bool]:
        """Gives whether the name has no pin. If so, a new one waits for the block's end."""
        byte = _byte_of(name)
        with self._lock:
            is_free = byte not in self._counts
            try:
                if is_free:
                    self._call(_OFD_SETLK, fcntl.F_WRLCK, byte)
            except BlockingIOError:
                is_free = False
            try:
                yield is_free
            finally:
                if is_free:
                    self._call(_OFD_SETLK, fcntl.F_UNLCK, byte)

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
        _lock_byte(self._index_fd, _OFD_SETLKW, fcntl.F_WRLCK, 0)
        try:
            yield
        finally:
            _lock_byte(self._index_fd, _OFD_SETLK, fcntl.F_UNLCK, 0)
