"""Objects whose names and layout an engine dictates, moved by scatter lists on a stream.

A name stands for its contents, so a file that exists is never written again. Where the file system
has no checksums, a file ends with a seal for each of its ranges, and then their count.
"""

import contextlib
import errno
import os
import resource
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _lib
from .._file import File
from .._scatter import ScatterList, enqueue
from ._folder import Folder
from ._shelf import SEAL_BYTES, Shelf, seal

Ranges = Sequence[tuple[int, int, int]]  # each an address, a length, and an offset in the file

_COUNT_BYTES = 8


def _at_once() -> int:
    """Files in one scatter list. Each is open meanwhile, and other threads have lists too."""
    return max(min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 32, 2048), 1)


def _end(ranges: Ranges) -> int:
    return max((offset + nbytes for _, nbytes, offset in ranges), default=0)


def _seals(name: str, ranges: Ranges) -> list[bytes]:
    return [seal(name, offset, [at, nbytes], _lib.UNORDERED) for at, nbytes, offset in ranges]


def _is_sealed(file: File, name: str, ranges: Ranges) -> bool:
    end = max(file.size - _COUNT_BYTES, 0)
    nbytes = int.from_bytes(file.read(_COUNT_BYTES, end), "little") * SEAL_BYTES
    if end - nbytes < _end(ranges):
        return False
    text = file.read(nbytes, end - nbytes)
    seals = {text[at : at + SEAL_BYTES] for at in range(0, nbytes, SEAL_BYTES)}
    return seals.issuperset(_seals(name, ranges))


def _scatter(direction: int, ranges: Mapping[File, Ranges], stream: Any) -> list[int | OSError]:
    listed = ScatterList(direction)
    for file, its_ranges in ranges.items():
        listed.add(file, its_ranges)
    return list(enqueue(listed, stream).result(return_exceptions=True).values()) if ranges else []


class Blocks(Shelf):
    """The calls wait for the stream, so the memory is out of use when they return."""

    def _names(self, folder: Folder, files: Mapping[str, Ranges]) -> dict[str, Ranges]:
        named = {os.path.relpath(path, self.path): ranges for path, ranges in files.items()}
        for name in named:
            if not folder.is_object(name):
                raise ValueError(f"{name!r} is not a name that {self.path} could evict")
        return named

    def store(self, files: Mapping[str, Ranges], stream: Any) -> None:
        """Raises OSError unless each path now has its file."""
        with self._use() as folder:
            named, sizes = self._names(folder, files), {}
            for name, ranges in named.items():
                trailer_bytes = 0 if folder.on_volume else len(ranges) * SEAL_BYTES + _COUNT_BYTES
                if folder.size(name) is None:
                    sizes[name] = _end(ranges) + trailer_bytes
            folder.touch([name for name in named if name not in sizes])

            def write(part: dict[str, bool]) -> list[int | OSError]:
                return self._write(folder, {name: named[name] for name in part}, stream)

            nstored = len(folder.store(sizes, write, _at_once()))
            if len(sizes) < len(named):
                self._touch(folder, list(named))
        self._count(stored=nstored, refused=len(sizes) - nstored)
        if nstored < len(sizes):
            words = f"there is room for only {nstored:,} of {len(sizes):,} objects"
            raise OSError(errno.ENOSPC, words, str(self.path))

    def _write(
        self, folder: Folder, named: Mapping[str, Ranges], stream: Any
    ) -> list[int | OSError]:
        with folder.drafts(len(named)) as drafts, contextlib.ExitStack() as closing:
            files = [closing.enter_context(File(self.path / draft, "x")) for draft in drafts]
            outcomes = _scatter(_lib.WRITE, dict(zip(files, named.values(), strict=True)), stream)
            for i, (name, ranges) in enumerate(named.items()):
                if isinstance(outcomes[i], OSError):
                    continue
                try:
                    if not folder.on_volume:
                        count = len(ranges).to_bytes(_COUNT_BYTES, "little")
                        files[i].write(b"".join(_seals(name, ranges)) + count, _end(ranges))
                    folder.install(drafts[i], name)
                except OSError as error:
                    outcomes[i] = error
        return outcomes

    def load(self, files: Mapping[str, Ranges], stream: Any) -> None:
        """Raises OSError unless every range has been filled with what was stored."""
        verdicts: dict[str, bool] = {}
        with self._use() as folder:
            named, at_once = list(self._names(folder, files).items()), _at_once()
            for first in range(0, len(named), at_once):
                verdicts |= self._read(folder, named[first : first + at_once], stream)
            hits = [name for name, whole in verdicts.items() if whole]
            damaged = [name for name, whole in verdicts.items() if not whole]
            self._note_reads(folder, len(named), hits, damaged)
        if len(hits) < len(named):
            nabsent = len(named) - len(verdicts)
            words = (
                f"of {len(named):,} objects, {nabsent:,} are absent and {len(damaged):,} damaged"
            )
            raise OSError(errno.EIO if damaged else errno.ENOENT, words, str(self.path))

    def _read(
        self, folder: Folder, named: Sequence[tuple[str, Ranges]], stream: Any
    ) -> dict[str, bool]:
        """Whether each file that exists is whole."""
        with contextlib.ExitStack() as closing:
            opened, verdicts = {}, {}
            for name, ranges in named:
                with contextlib.suppress(FileNotFoundError):
                    opened[closing.enter_context(File(self.path / name))] = name, ranges
            outcomes = _scatter(_lib.READ, {file: opened[file][1] for file in opened}, stream)
            for (file, (name, ranges)), outcome in zip(opened.items(), outcomes, strict=True):
                if isinstance(outcome, OSError) and outcome.errno != errno.EIO:
                    raise outcome
                verdicts[name] = outcome == sum(nbytes for _, nbytes, _ in ranges) and (
                    folder.on_volume or _is_sealed(file, name, ranges)
                )
        return verdicts
