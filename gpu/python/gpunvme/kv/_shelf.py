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
import time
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
_CLOSE_POLL_S = 0.005  # a call that is interrupted could fail to wake a waiter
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
        self._lock = threading.RLock()  # guards all that follows
        self._counts: collections.Counter[str] = collections.Counter()
        self._calls: dict[object, tuple[int, Folder]] = {}  # each one's thread and folder
        self._folders: set[Folder] = set()  # that are open: the current one, and any still in use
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

    def _close_unused(self) -> None:
        for folder in self._folders - {self._folder, *(f for _, f in self._calls.values())}:
            self._folders.discard(folder)
            self._counts["evicted"] += folder.nevicted
            with contextlib.suppress(OSError):  # its daemon may be gone
                folder.close()

    def _retire(self) -> None:
        self._folder = None
        self._close_unused()

    @contextlib.contextmanager
    def _use(self) -> Iterator[Folder]:
        call = object()
        try:
            with self._lock:
                folder = self._open()
                self._calls[call] = threading.get_ident(), folder
            yield folder
        finally:
            with self._lock:
                self._calls.pop(call, None)  # before any Python function, which Ctrl-C could end
                self._close_unused()

    def _open(self) -> Folder:
        if self._closed:
            raise ValueError("the store is closed")
        if self._folder is None or not self._folder.is_at_its_path():
            self._retire()
            if self._on_volume and not is_on_volume(self.path):
                raise OSError(errno.ENOTCONN, "its volume is not mounted", str(self.path))
            self._folder = Folder(self.path, self.max_bytes, self._levels)
            self._folders.add(self._folder)
            self._on_volume = self._folder.on_volume
        return self._folder

    def _count(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def _touch(self, folder: Folder, names: Sequence[str]) -> None:
        folder.touch(names)
        with self._lock:
            if names and not self._timer and not self._closed:
                timer = threading.Timer(_USES_WAIT_S, self._record_uses)
                with contextlib.suppress(RuntimeError):  # no thread can start, or Python is ending
                    timer.start()
                    self._timer = timer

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
                counts["evicted"] += sum(each.nevicted for each in self._folders)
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
        # Not for this thread's: the traceback of an interrupted call may keep _use() suspended.
        while {thread for thread, _ in self._calls.copy().values()} - {threading.get_ident()}:
            time.sleep(_CLOSE_POLL_S)
        with self._lock:
            with contextlib.suppress(OSError):
                if self._folder:
                    self._folder.record_uses()
            self._retire()


def _before_fork() -> None:
    """SQLite in the child would believe that it held the parent's locks."""
    _forking.acquire()
    for shelf in list(_shelves):
        _held_over_fork.enter_context(shelf._lock)
        for folder in shelf._folders:
            _held_over_fork.enter_context(folder.index.lock)
            folder.index.disconnect()


def _after_fork() -> None:
    _held_over_fork.close()
    _forking.release()


def _in_child() -> None:
    """A copy of the lock's descriptor would share the parent's pins, and outlive them."""
    for shelf in list(_shelves):
        for folder in shelf._folders:
            with contextlib.suppress(OSError):
                folder.close()
        shelf._folders.clear()
        shelf._calls.clear()
        shelf._folder = shelf._timer = None
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
