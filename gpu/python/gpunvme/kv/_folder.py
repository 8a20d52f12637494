"""An open folder of objects, which admits new files within its bound and evicts the oldest.

A new object is pinned, gets its row in the index, and only then gets its file. A draft is a file
that is still being written; its writer pins it, so one with no pin is a dead process's.
"""

import contextlib
import errno
import functools
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from .._file import File
from ._crew import Crew
from ._index import Index, Rows, charge
from ._pins import PIN_FILES, Pins

T = TypeVar("T")

# Writes a file for each name, and gives its count or error. The flag: the file may exist already.
Write = Callable[[dict[str, bool]], Sequence[int | OSError]]

_OWN = ".gpunvme"
_LOCK = f"{_OWN}/lock"
_DRAFTS = f"{_OWN}/drafts"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_ROOM_FOR_INDEX_BYTES = 2 << 20
_TIMESTAMP_GRAIN_NS = 20_000_000  # two changes within a kernel's tick may get one timestamp


def is_on_volume(path: Path) -> bool:
    """Whether `path`, which need not exist yet, is on a volume, and so is guarded by checksums."""
    device = next(place for place in (path, *path.parents) if place.exists()).stat().st_dev
    mount = rb"^\d+ \d+ %d:%d .* - fuse(blk)?\.gpunvme " % (os.major(device), os.minor(device))
    return bool(re.search(mount, Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE))


def lacks_room(outcome: object) -> bool:
    return isinstance(outcome, OSError) and outcome.errno in _NO_ROOM


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not lacks_room(error):
            raise


class Folder:
    """Objects are the files whose path matches `levels`, part by part. No other file is touched."""

    def __init__(self, path: Path, max_bytes: int, levels: Sequence[str]) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._levels = [re.compile(level) for level in levels]
        self._uses_lock = threading.Lock()
        self._uses: dict[str, None] = {}  # that the index has yet to hear of, oldest first
        self._draftless_ns: int | None = None  # a ctime with which the drafts' folder was empty
        self.nevicted = 0
        self.crew = Crew()
        self.on_volume = is_on_volume(path)
        (path / _DRAFTS).mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            undo.callback(self.crew.dismiss)
            self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            undo.callback(os.close, self.fd)
            fds = []
            for name in [_LOCK, *(f"{_LOCK}.{i}" for i in range(PIN_FILES))]:
                fds.append(os.open(name, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=self.fd))
                undo.callback(os.close, fds[-1])
            self._identity = os.fstat(fds[0])
            # While a file is open, the library keeps its connection and its queues.
            self.file = undo.enter_context(File(path / _LOCK))
            self.path_name = self.file.path_name
            self.pins = Pins(fds[0], fds[1:])
            self.index = Index(path / _OWN / "index", self.pins, self._survey, self.on_volume)
            undo.callback(self.index.disconnect)
            self._sweep_drafts()
            with _unless_full():
                self.index.run(lambda rows: self._fit(rows, 0))
            self.close = undo.pop_all().close

    def is_at_its_path(self) -> bool:
        """Not if it has been deleted, or its volume has been mounted again."""
        try:
            return os.path.samestat(self._identity, os.stat(self.path / _LOCK))
        except FileNotFoundError:
            return False

    def size(self, name: str) -> int | None:
        try:
            return os.stat(name, dir_fd=self.fd).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _walk(self, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, os.DirEntry[str]]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path / prefix) as entries:
            for entry in entries:
                if not self._levels[depth].fullmatch(entry.name):
                    continue
                if depth + 1 == len(self._levels):
                    if entry.is_file(follow_symlinks=False):
                        yield prefix + entry.name, entry
                elif entry.is_dir(follow_symlinks=False):
                    yield from self._walk(f"{prefix}{entry.name}/", depth + 1)

    def _survey(self, wanted: Callable[[str], bool]) -> list[tuple[str, int]]:
        found = []
        for name, entry in self._walk():
            with contextlib.suppress(FileNotFoundError):
                if wanted(name):
                    found.append((entry.stat().st_mtime_ns, name, entry.stat().st_size))
        return [(name, nbytes) for _, name, nbytes in sorted(found)]

    def is_object(self, name: str) -> bool:
        parts = name.split("/")
        return len(parts) == len(self._levels) and all(map(re.fullmatch, self._levels, parts))

    def _unlink(self, name: str) -> bool:
        """Returns whether there was such a file. A damaged index may name anything."""
        try:
            if not self.is_object(name):
                return False
            os.unlink(name, dir_fd=self.fd)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        with contextlib.suppress(OSError):
            if parent := os.path.dirname(name):
                os.rmdir(parent, dir_fd=self.fd)
        return True

    @contextlib.contextmanager
    def drafts(self, count: int) -> Iterator[list[str]]:
        """Names for files that are to be renamed once they are whole. The rest are removed."""
        if not count:
            yield []
            return
        job = f"{_DRAFTS}/{uuid.uuid4().hex}"
        names = [f"{job}.{i}" for i in range(count)]
        with self.pins.holding([job]):
            try:
                yield names
            finally:
                self._remove_drafts(lambda owner: owner == job)

    def install(self, draft: str, name: str) -> None:
        """Eviction removes a folder that it has emptied, and may do so between any two steps."""
        while True:
            with contextlib.suppress(FileNotFoundError):
                return os.rename(draft, name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
            os.stat(draft, dir_fd=self.fd)
            for parent in reversed(Path(name).parents[:-1]):
                try:
                    os.mkdir(parent, dir_fd=self.fd)
                except FileExistsError:
                    if (self.path / parent).is_symlink():  # to nowhere, it would hold us for ever
                        os.stat(parent, dir_fd=self.fd)

    def _remove_drafts(self, is_over: Callable[[str], bool]) -> bool:
        """Returns whether it saw any draft."""
        names = os.listdir(self.path / _DRAFTS)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                if is_over(f"{_DRAFTS}/{name.partition('.')[0]}"):
                    os.unlink(f"{_DRAFTS}/{name}", dir_fd=self.fd)
        return bool(names)

    def _sweep_drafts(self) -> None:
        """Removes the drafts of writers that have died. On a volume a listing is five requests,
        while Linux answers a stat() from its cache."""
        try:
            changed_ns = os.stat(_DRAFTS, dir_fd=self.fd).st_ctime_ns
        except FileNotFoundError:  # some cleaners remove empty folders
            (self.path / _DRAFTS).mkdir(exist_ok=True)
            return
        if changed_ns != self._draftless_ns:
            is_settled = time.time_ns() - changed_ns > _TIMESTAMP_GRAIN_NS
            if not self._remove_drafts(lambda owner: owner not in self.pins) and is_settled:
                self._draftless_ns = changed_ns

    def touch(self, names: Sequence[str]) -> None:
        """Notes uses, in memory. The first name is the last to be evicted, since the later parts
        of a prompt are of no use without the earlier."""
        with self._uses_lock:
            for name in reversed(names):
                self._uses.pop(name, None)
                self._uses[name] = None

    def _after_uses(self, work: Callable[[Rows], T]) -> T:
        """Runs `work` in a transaction that first records the uses. A failure keeps them queued."""
        uses: dict[str, None] = {}

        def run(rows: Rows) -> T:
            with self._uses_lock:
                uses.update(self._uses)
                self._uses = {}
            self._settle(rows, [name for name in uses if not rows.touch(name)])
            return work(rows)

        try:
            return self.index.run(run)
        except BaseException:
            with self._uses_lock:
                self._uses = {name: None for name in uses if name not in self._uses} | self._uses
            raise

    def record_uses(self) -> None:
        if self._uses:
            with _unless_full():
                self._after_uses(lambda rows: None)

    def _settle(self, rows: Rows, names: Iterable[str]) -> None:
        """Makes the names' rows agree with their files, except where a writer may be at work."""
        for name in names:
            if name in self.pins and rows.size(name) is not None:
                continue
            if (nbytes := self.size(name)) != rows.size(name):
                rows.remove([name])
                rows.add([] if nbytes is None else [(name, nbytes)])

    def settle(self, names: Sequence[str]) -> None:
        if names:
            with _unless_full():
                self.index.run(lambda rows: self._settle(rows, names))

    def remove(self, names: Sequence[str]) -> list[bool]:
        existed = list(map(self._unlink, names))
        self.settle(names)
        return existed

    def _evict_file(self, name: str) -> bool | None:
        """Returns whether there was such a file, or None if it is pinned."""

        def evict() -> bool:
            existed = self._unlink(name)
            self.nevicted += existed
            return existed

        return self.pins.if_free(name, evict)

    def _evict(self, rows: Rows, nbytes: int, *, on_disk: bool = False) -> None:
        """Takes `nbytes` off the index. With `on_disk`, rows that have no file do not count."""
        gone = []
        for name, size in rows.oldest() if nbytes > 0 else ():
            if (existed := self._evict_file(name)) is None:
                continue
            gone.append(name)
            nbytes -= charge(size) if existed or not on_disk else 0
            if nbytes <= 0:
                break
        rows.remove(gone)

    def _fit(self, rows: Rows, nbytes: int) -> int:
        """Evicts to make room for `nbytes`, and returns the room that there is."""
        self._evict(rows, rows.totals()[1] + nbytes - self._max_bytes)
        return self._max_bytes - rows.totals()[1]

    def _admit(self, rows: Rows, sizes: Mapping[str, int]) -> dict[str, int | None]:
        """Gives rows to those that fit, and returns their old sizes. Until a file is replaced,
        either size may be the true one, so its row has the larger."""
        olds = {name: rows.size(name) for name in sizes}
        growths = {
            name: max(charge(sizes[name]) - (0 if old is None else charge(old)), 0)
            for name, old in olds.items()
        }
        room_bytes = self._fit(rows, sum(growths.values()))
        for name, growth in growths.items():
            if growth <= room_bytes:
                room_bytes -= growth
            else:
                del olds[name]
        rows.remove(name for name, old in olds.items() if old is not None)
        rows.add((name, max(sizes[name], old or 0)) for name, old in reversed(olds.items()))
        return olds

    def _make_room(self, sizes: Mapping[str, int]) -> bool:
        """For a full file system. Returns whether it evicted anything; it evicts nothing for
        objects that could never fit."""

        def evict(rows: Rows) -> None:
            own = (charge(size) for size in map(rows.size, sizes) if size is not None)
            usage, held_bytes = os.statvfs(self.fd), rows.totals()[1] - sum(own)
            most_bytes = usage.f_bavail * usage.f_frsize + held_bytes
            if nbytes := sum(charge(size) for size in sizes.values() if size <= most_bytes):
                self._evict(rows, max(nbytes, held_bytes // 16), on_disk=True)

        before = self.nevicted
        with _unless_full():
            self._after_uses(evict)
            return self.nevicted > before
        if self.nevicted == before:
            self._evict_unordered(_ROOM_FOR_INDEX_BYTES)
        return self.nevicted > before

    def _evict_unordered(self, nbytes: int) -> None:
        """For a file system so full that the index, which has the order, cannot be opened."""
        for name, _ in self._walk():
            if (size := self.size(name)) and self._evict_file(name):
                nbytes -= size
                if nbytes <= 0:
                    break

    def _store(self, sizes: Mapping[str, int], write: Write) -> tuple[list[str], list[str]]:
        """Returns the names that it has stored, and those of them whose rows have their sizes."""
        left, epoch = dict(sizes), self.index.epoch()
        stored, exact = [], []
        while left:
            with _unless_full():
                olds = self._after_uses(functools.partial(self._admit, sizes=left))
                outcomes = write({name: old is not None for name, old in olds.items()})
                left = {}
                for (name, old), outcome in zip(olds.items(), outcomes, strict=True):
                    if lacks_room(outcome):
                        left[name] = sizes[name]
                    elif isinstance(outcome, OSError):
                        raise outcome
                    else:
                        stored.append(name)
                        exact += [name] if sizes[name] >= (old or 0) else []
            if left and not self._make_room(left):
                break
        # A new index has rows only for the files that existed when it was made.
        return stored, exact if epoch == self.index.epoch() else []

    def store(self, sizes: Mapping[str, int], write: Write, at_once: int) -> set[str]:
        """Makes room for files of those sizes, has them written, and returns those that were.

        `write` makes each file in one step. If they cannot all fit, the first ones are kept.
        """
        names, room_bytes = [], self._max_bytes
        for name, nbytes in sizes.items():
            if charge(nbytes) <= room_bytes:
                names.append(name)
                room_bytes -= charge(nbytes)
        stored: set[str] = set()
        if names:
            self._sweep_drafts()
        for first in reversed(range(0, len(names), at_once)):
            part = names[first : first + at_once]
            with self.pins.holding(part):
                written, exact = self._store({name: sizes[name] for name in part}, write)
            stored.update(written)
            self.settle(list(set(part).difference(exact)))
        return stored
