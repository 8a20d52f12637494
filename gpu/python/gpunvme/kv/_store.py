"""Objects by key."""

import ctypes
import errno
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from .._buffers import Loan, Spans, size_of
from .._by_name import move
from .._file import StrPath
from .._lib import UNORDERED, lib
from ._folder import Folder
from ._shelf import SEAL_BYTES, Shelf, seal

Key = str | bytes

_AT_ONCE = 1024  # objects that a put pins together; the kernel searches a list for each new pin


def _name(key: Key) -> str:
    if not isinstance(key, str | bytes):
        raise TypeError(f"a key is str or bytes, and not {type(key).__name__}")
    text = key.encode(errors="surrogatepass") if isinstance(key, str) else key
    return f"{hashlib.sha256(text).hexdigest()}.kv"


def _names(keys: Iterable[Key], buffers: Sequence[Any] | None = None) -> list[str]:
    if isinstance(keys, str | bytes):
        raise TypeError("the keys must be a list, even of one")
    names = list(map(_name, keys))
    if buffers is not None and len(buffers) != len(names):
        raise ValueError(f"there are {len(names):,} keys, but buffers for {len(buffers):,}")
    return names


def _seal_bytes(folder: Folder) -> int:
    return 0 if folder.on_volume else SEAL_BYTES


def _exist(folder: Folder, names: Sequence[str]) -> list[bool]:
    outcomes = move(lib.gnv_read_files, folder.fd, names, [[]] * len(names))
    for outcome in outcomes:
        if isinstance(outcome, OSError) and outcome.errno not in (errno.ENOENT, errno.EIO):
            raise outcome
    return [outcome == 0 for outcome in outcomes]


def _write(folder: Folder, new: dict[str, Spans], part: dict[str, bool]) -> list[int | OSError]:
    """To replace a file the library gives the new one another name first. A kill could leave that
    among the objects, where nobody would look for it. So we choose that name."""
    replaced = [name for name, may_exist in part.items() if may_exist]
    with folder.drafts(len(replaced)) as spares:
        names, drafts = list(part), dict(zip(replaced, spares, strict=True))

        def write(run: slice) -> list[int | OSError]:
            targets, lists = [drafts.get(name, name) for name in names[run]], []
            with Loan(writable=False) as loan:
                for name in names[run]:
                    end = [] if folder.on_volume else seal(name, 0, new[name])
                    lists.append(new[name] + loan.spans(end))
                return move(lib.gnv_write_files, folder.fd, targets, lists)

        outcomes = folder.crew.share(write, [size_of(new[name]) for name in names])
        for i, name in enumerate(part):
            try:
                if name in drafts and not isinstance(outcomes[i], OSError):
                    folder.install(drafts[name], name)
            except OSError as error:
                outcomes[i] = error
    return outcomes


class Store(Shelf):
    """A cache of objects, each a file in `folder`, that together take at most `max_bytes`.

    Threads and processes may share it. An object is whole or absent, even after a kill, and one
    that is damaged is a miss. Each call takes a list of keys, and returns a result for each.
    """

    __module__ = "gpunvme.kv"

    def __init__(self, folder: StrPath, max_bytes: float | str) -> None:
        super().__init__(folder, max_bytes, [r"[0-9a-f]{64}\.kv"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self.max_bytes)

    def put(
        self, keys: Iterable[Key], buffers: Sequence[Any], *, replace: bool = True
    ) -> list[bool]:
        """Stores a buffer, or a list of them, under each key. False: there was no room for it.

        Without `replace`, an object that exists is kept, and counts as used.
        """
        names = _names(keys, buffers)
        with self._use() as folder, Loan(writable=False) as loan:
            contents = dict(zip(names, map(loan.spans, buffers), strict=True))
            kept = set()
            if not replace:
                kept = {n for n, there in zip(names, _exist(folder, names), strict=True) if there}
                folder.touch([name for name in names if name in kept])
            new = {name: spans for name, spans in contents.items() if name not in kept}
            sizes = {name: size_of(spans) + _seal_bytes(folder) for name, spans in new.items()}
            write = functools.partial(_write, folder, new)
            stored = folder.store(sizes, write, _AT_ONCE)
            refused = [name for name in new if name not in stored]
            if replace:  # or a get would find what the caller meant to replace
                folder.remove(refused)
            if kept:
                self._touch(folder, [name for name in names if name in kept or name in stored])
        self._count(stored=len(stored), refused=len(refused))
        return [name in stored or name in kept for name in names]

    def get(self, keys: Iterable[Key], buffers: Sequence[Any]) -> list[bool]:
        """Fills a buffer, or a list of them, for each key. It must be of the object's size.

        False is a miss, after which the contents of that buffer are undefined.
        """
        names = _names(keys, buffers)
        with self._use() as folder, Loan(writable=True) as loan:
            contents = list(map(loan.spans, buffers))
            verdicts = folder.crew.share(
                lambda run: self._read(folder, names[run], contents[run]),
                list(map(size_of, contents)),
            )
            hits = [name for name, whole in zip(names, verdicts, strict=True) if whole is True]
            damaged = [name for name, whole in zip(names, verdicts, strict=True) if whole is False]
            self._note_reads(folder, len(names), hits, damaged)
        for verdict in verdicts:
            if isinstance(verdict, Exception):
                raise verdict
        return list(map(bool, verdicts))

    def _read(
        self, folder: Folder, names: list[str], contents: list[Spans]
    ) -> list[bool | Exception | None]:
        """For each object, what _check() returns or raises."""
        end_bytes = _seal_bytes(folder) + 1  # the last byte is read only from a longer file
        ends = ctypes.create_string_buffer(end_bytes * len(names))
        at = range(ctypes.addressof(ends), ctypes.addressof(ends) + len(ends), end_bytes)
        lists = [[*spans, end, end_bytes] for spans, end in zip(contents, at, strict=True)]
        outcomes = move(lib.gnv_read_files, folder.fd, names, lists)
        verdicts: list[bool | Exception | None] = []
        for facts in zip(names, contents, at, outcomes, strict=True):
            try:
                verdicts.append(self._check(folder, *facts))
            except (OSError, ValueError) as error:
                verdicts.append(error)
        return verdicts

    def _check(
        self, folder: Folder, name: str, spans: Spans, end: int, outcome: int | OSError
    ) -> bool | None:
        """Whether what was read is right. None if there was nothing to read."""
        if isinstance(outcome, OSError):
            if outcome.errno not in (errno.ENOENT, errno.EIO):
                raise outcome
            return None if outcome.errno == errno.ENOENT else False
        file_bytes = size_of(spans) + _seal_bytes(folder)
        if outcome == file_bytes:
            if folder.on_volume:
                return True
            return seal(name, 0, spans, UNORDERED) == ctypes.string_at(end, SEAL_BYTES)
        size = folder.size(name)
        if size is None or size == file_bytes:  # it has changed since
            return None
        if size != folder.index.run(lambda rows: rows.size(name)):
            return False
        raise ValueError(
            f"{self.path / name}: the object has {size - _seal_bytes(folder):,} bytes, but its "
            f"buffers have {size_of(spans):,}"
        )

    def contains(self, keys: Iterable[Key]) -> list[bool]:
        """It reads no data, so it finds no damage, and is not a use."""
        with self._use() as folder:
            return _exist(folder, _names(keys))

    def sizes(self, keys: Iterable[Key]) -> list[int | None]:
        """In bytes, or None for an object that is absent."""
        with self._use() as folder:
            sizes = list(map(folder.size, _names(keys)))
            return [size and max(size - _seal_bytes(folder), 0) for size in sizes]

    def touch(self, keys: Iterable[Key]) -> None:
        """Counts as a use of each."""
        with self._lock:
            if self._folder:
                self._touch(self._folder, _names(keys))

    def delete(self, keys: Iterable[Key]) -> list[bool]:
        """False: it was absent."""
        with self._use() as folder:
            return folder.remove(_names(keys))

    def pin(self, keys: Iterable[Key]) -> list[bool]:
        """As contains(), and no process evicts those that are there until unpin() or close()."""
        names = _names(keys)
        with self._use() as folder, folder.pins.holding(names):
            found = _exist(folder, names)
            folder.pins.add(name for name, there in zip(names, found, strict=True) if there)
        return found

    def unpin(self, keys: Iterable[Key]) -> None:
        """Undoes one pin() of each."""
        with self._lock:  # it cannot fail: pins end with the folder that they were made in
            if self._folder:
                self._folder.pins.remove(_names(keys))
