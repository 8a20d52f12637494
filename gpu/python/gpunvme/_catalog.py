"""What a checkpoint holds, and the open files to read it from, however many there are."""

import contextlib
import errno
import io
import itertools
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import _bulk
from ._errors import FormatError, brief
from ._file import File, StrPath
from ._header import Entry, read_header
from ._progress import Meter, Progress
from ._shards import find_parts, read_index

_KEPT_OPEN = 32


class Wanted(NamedTuple):
    name: str
    path: Path
    read: _bulk.Read


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Files(contextlib.ExitStack):
    """The first few files stay open. The others are opened for each use, and must not change."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = options
        self._lock = threading.Lock()  # guards the two below
        self._kept: dict[Path, File] = {}
        self._identities: dict[Path, tuple[int, int, int]] = {}

    @contextlib.contextmanager
    def use(self, path: Path) -> Iterator[File]:
        with self._lock:
            if path not in self._kept and len(self._kept) < _KEPT_OPEN:
                self._kept[path] = self.enter_context(File(path, **self._options))
            if path not in self._kept and path not in self._identities:
                self._identities[path] = _identity(path)
        if path in self._kept:
            yield self._kept[path]
            return
        with File(path, **self._options) as file:
            if _identity(path) != self._identities[path]:
                raise FormatError(f"{path}: the file changed while the checkpoint was being read")
            yield file

    def fill(self, wanted: Sequence[Wanted], progress: Progress = None) -> None:
        meter = Meter(progress, "loaded", sum(each.read.source.nbytes for each in wanted))
        in_order = sorted(wanted, key=lambda each: (str(each.path), each.read.source.start))
        for path, group in itertools.groupby(in_order, lambda each: each.path):
            with self.use(path) as file:
                _bulk.fill(file, [each.read for each in group], meter)


Catalog = dict[str, tuple[Path, Entry]]  # file by file, and in each file's order


def _list_paths(given: StrPath | Iterable[StrPath]) -> list[Path]:
    if isinstance(given, io.IOBase):  # its lines would be taken for paths
        raise TypeError("give the checkpoint's path, not an open file")
    paths = [given] if isinstance(given, (str, bytes, os.PathLike)) else list(given)
    if not paths:  # or a pattern that matched nothing would load as a model with no weights
        raise FileNotFoundError(errno.ENOENT, "the list of files is empty")
    return [Path(os.fsdecode(path)) for path in paths]


def _of_file(files: Files, path: Path) -> Catalog:
    with files.use(path) as file:
        return {name: (path, entry) for name, entry in read_header(file).entries.items()}


def _of_index(files: Files, path: Path, names: Collection[str] | None) -> Catalog:
    """As in transformers, every tensor of every shard counts, and of two the later one."""
    catalog: Catalog = {}
    needed = {}
    for shard, listed in read_index(path).items():
        needed[shard] = listed if names is None else [name for name in listed if name in names]
        try:
            found = _of_file(files, shard)
        except (FileNotFoundError, FormatError):
            if needed[shard]:
                raise
            continue  # one stage of a pipeline may have downloaded only its own shards
        for name in found:
            catalog.pop(name, None)
        catalog |= found
    for shard, listed in needed.items():
        if missing := sorted(name for name in listed if name not in catalog):
            raise FormatError(f"{shard}: the index puts {brief(missing)} here, but it lacks them")
    return catalog


def read_catalog(
    files: Files, given: StrPath | Iterable[StrPath], names: Collection[str] | None = None
) -> Catalog:
    """Reads and checks every header. With `names`, shards that have none of them may be absent."""
    catalog: Catalog = {}
    for path in find_parts(_list_paths(given)):
        is_index = path.suffix.lower() == ".json"
        part = _of_index(files, path, names) if is_index else _of_file(files, path)
        for name, (shard, _) in part.items():
            if name in catalog and catalog[name][0] != shard:
                raise FormatError(f"{shard}: {brief(name)} is in {catalog[name][0]} too")
        catalog |= part
    return catalog
