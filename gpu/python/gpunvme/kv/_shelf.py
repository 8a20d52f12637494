"""What every kind of store has: a folder that is opened again when need be, and counters."""

import collections
import contextlib
import ctypes
import errno
import hashlib
import logging
import os
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .._buffers import Spans, checksum, size_of
from .._file import StrPath
from .._save import parse_size
from ._folder import Folder, is_on_volume
from ._index import Rows

AnyShelf = TypeVar("AnyShelf", bound="Shelf")

SEAL_BYTES = 16

_USES_WAIT_S = 0.2  # a timer records uses this much later, so that no read waits for the index
_log = logging.getLogger("gpunvme.kv")
_shelves: weakref.WeakSet["Shelf"] = weakref.WeakSet()
_forking = threading.Lock()  # guards that set too
_held_over_fork = contextlib.ExitStack()


def seal(name: str, offset: int, spans: Spans, flags: int = 0) -> bytes:
    """Stands for those bytes at that place, on a file system that has no checksums."""
    facts = struct.pack("<QQI", offset, size_of(spans), checksum(spans, 0, flags))
    return hashlib.blake2b(facts + os.fsencode(name), digest_size=SEAL_BYTES).digest()


class Shelf:
    def __init__(self, folder: StrPath, max_bytes: float | str, levels: Sequence[str]) -> None:
        self.path = Path(os.fsdecode(folder)).absolute()
        self.max_bytes = int(min(parse_size("max_bytes", max_bytes), 1 << 62))
        self._levels = levels
        # It guards all that follows. A Condition's own `with` is in Python, and can be interrupted.
        self._lock = threading.RLock()
        self._left = threading.Condition(self._lock)
        self._calls: collections.Counter[int] = collections.Counter()  # by thread
        self._counts: collections.Counter[str] = collections.Counter()
        self._users: collections.Counter[Folder] = collections.Counter()
        self._timer: threading.Timer | None = None
        self._folder: Folder | None = None
        self._on_volume = self._closed = False
        with _forking:
            _shelves.add(self)
        with self._use() as opened:
            self.path_name = opened.path_name

    def __enter__(self: AnyShelf) -> AnyShelf:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_folder", None):
            self._retire()

    def _release(self, folder: Folder) -> None:
        self._users[folder] -= 1
        if not self._users[folder]:
            del self._users[folder]
            self._counts["evicted"] += folder.nevicted
            with contextlib.suppress(OSError):  # its daemon may be gone
                folder.close()

    def _retire(self) -> None:
        if self._folder:
            self._release(self._folder)
        self._folder = None

    @contextlib.contextmanager
    def _use(self) -> Iterator[Folder]:
        with self._lock:
            if self._closed:
                raise ValueError("the store is closed")
            if self._folder is None or not self._folder.is_at_its_path():
                self._retire()
                if self._on_volume and not is_on_volume(self.path):
                    raise OSError(errno.ENOTCONN, "its volume is not mounted", str(self.path))
                self._folder = Folder(self.path, self.max_bytes, self._levels)
                self._on_volume = self._folder.on_volume
                self._users[self._folder] += 1
            folder = self._folder
            self._users[folder] += 1
            self._calls[thread := threading.get_ident()] += 1
        try:
            yield folder
        finally:
            with self._lock:
                self._calls -= collections.Counter([thread])
                self._release(folder)
                self._left.notify_all()

    def _count(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def _touch(self, folder: Folder, names: Sequence[str]) -> None:
        folder.touch(names)
        with self._lock:
            if names and not self._timer and not self._closed:
                self._timer = threading.Timer(_USES_WAIT_S, self._record_uses)
                with contextlib.suppress(RuntimeError):  # Python is shutting down
                    self._timer.start()

    def _record_uses(self) -> None:
        """An error is left for the next call to meet."""
        with self._lock:
            self._timer = None
        with contextlib.suppress(OSError, ValueError), self._use() as folder:
            folder.record_uses()

    def _note_reads(
        self, folder: Folder, nasked: int, hits: Sequence[str], damaged: Sequence[str]
    ) -> None:
        self._count(hits=len(hits), misses=nasked - len(hits), damaged=len(damaged))
        self._touch(folder, hits)
        for name in damaged:
            _log.warning("%r is damaged, so it is a miss, and is removed", str(self.path / name))
        folder.remove(damaged)

    def stats(self) -> dict[str, int]:
        """`objects` and `bytes` are the folder's. The others count what this handle has done."""
        with self._use() as folder:
            nobjects, nbytes = folder.index.run(Rows.totals)
            with self._lock:
                names = ("hits", "misses", "damaged", "stored", "refused", "evicted")
                counts = {name: self._counts[name] for name in names}
                counts["evicted"] += sum(each.nevicted for each in self._users)
        return {"objects": nobjects, "bytes": nbytes, **counts}

    def sync(self) -> None:
        """Makes what has been stored outlast a kill of the daemon, or a loss of power."""
        with self._use() as folder:
            folder.record_uses()
            if folder.on_volume:
                os.fsync(folder.fd)  # which commits the whole volume
            elif ctypes.CDLL(None, use_errno=True).syncfs(folder.fd):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))

    def close(self) -> None:
        """It waits for the calls that other threads have begun."""
        with self._lock:
            self._closed = True
            if self._timer:
                self._timer.cancel()
            # An interrupted call of this thread's may seem to last as long as its traceback.
            self._left.wait_for(lambda: self._calls.keys() <= {threading.get_ident()})
            with contextlib.suppress(OSError):
                if self._folder:
                    self._folder.record_uses()
            self._retire()


def _before_fork() -> None:
    """SQLite in the child would believe that it held the parent's locks."""
    _forking.acquire()
    for shelf in list(_shelves):
        _held_over_fork.enter_context(shelf._lock)
        for folder in shelf._users:
            _held_over_fork.enter_context(folder.index.lock)
            folder.index.disconnect()


def _after_fork() -> None:
    _held_over_fork.close()
    _forking.release()


def _in_child() -> None:
    """A copy of the lock's descriptor would share the parent's pins, and outlive them."""
    for shelf in list(_shelves):
        for folder in shelf._users:
            with contextlib.suppress(OSError):
                folder.close()
        shelf._users.clear()
        shelf._calls.clear()
        shelf._folder = shelf._timer = None
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
