"""Loads safetensors checkpoints."""

import contextlib
import errno
import io
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _bulk
from ._errors import FormatError, brief
from ._file import File, StrPath
from ._frameworks import Framework, FrameworkName, choose
from ._header import Entry, read_header
from ._memory import Memory, borrow
from ._shards import find_shards

_Catalog = dict[str, tuple[File, Entry]]  # file by file, and in each file's order


def _add_shard(catalog: _Catalog, file: File, listed: list[str] | None) -> None:
    entries = read_header(file).entries
    wanted = entries.keys() if listed is None else set(listed)
    if missing := sorted(wanted - entries.keys()):
        raise FormatError(f"{file.name}: the index puts {brief(missing)} here, but it lacks them")
    for name, entry in entries.items():
        if name in wanted and name in catalog:
            raise FormatError(f"{file.name}: {brief(name)} is in {catalog[name][0].name} too")
        if name in wanted:
            catalog[name] = file, entry


def _by_file(catalog: _Catalog, names: Iterable[str]) -> list[tuple[File, list[Entry]]]:
    wanted = set(names)
    if missing := sorted(wanted - catalog.keys()):
        raise KeyError(f"the checkpoint lacks {brief(missing)}")
    chosen = (place for name, place in catalog.items() if name in wanted)
    groups = itertools.groupby(chosen, lambda place: place[0])
    return [(file, [entry for _, entry in places]) for file, places in groups]


def _load_new(catalog: _Catalog, names: Iterable[str], framework: Framework) -> dict[str, Any]:
    files = _by_file(catalog, names)
    used = {entry.dtype for _, entries in files for entry in entries}
    dtypes = {dtype: framework.dtype(dtype.name) for dtype in used}
    tensors: dict[str, Any] = {}
    for file, entries in files:
        stored = [
            _bulk.Stored(e.offset, e.nbytes, dtypes[e.dtype], e.shape, e.dtype.itemsize)
            for e in entries
        ]
        loaded = _bulk.load(file, stored, framework)
        tensors.update(zip((entry.name for entry in entries), loaded, strict=True))
    return tensors


def _check_fit(entry: Entry, target: Any, memory: Memory) -> None:
    """A plain buffer has no dtype, and need only be of the right size."""
    if hasattr(target, "dtype") and hasattr(target, "shape"):
        dtype, shape = str(target.dtype).removeprefix("torch."), tuple(target.shape)
        if (dtype, shape) != (entry.dtype.name, entry.shape):
            raise ValueError(
                f"{brief(entry.name)} is {entry.dtype.name} {entry.shape} in the checkpoint, "
                f"but {dtype} {shape} in out"
            )
    if memory.nbytes != entry.nbytes:
        raise ValueError(
            f"{brief(entry.name)} has {entry.nbytes:,} bytes in the checkpoint, "
            f"but {memory.nbytes:,} in out"
        )


def _load_into(catalog: _Catalog, out: Mapping[str, Any]) -> None:
    memories = {}
    for name, target in out.items():
        try:
            memories[name] = borrow(target, writable=True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{brief(name)}: {error}") from None
        if name in catalog:
            _check_fit(catalog[name][1], target, memories[name])
    # Tied weights are one memory under several names, of which a checkpoint may hold any.
    names: dict[object, str] = {}
    for name in sorted(out, key=lambda name: name not in catalog):
        names.setdefault(memories[name][:2] if memories[name].nbytes else name, name)
    files = _by_file(catalog, names.values())
    spans = sorted((*memories[name][:2], name) for name in names.values() if memories[name].nbytes)
    for (address, nbytes, name), (next_address, _, next_name) in itertools.pairwise(spans):
        if address + nbytes > next_address:
            raise ValueError(f"{brief(name)} and {brief(next_name)} overlap in out")
    for file, entries in files:
        _bulk.fill(file, [(memories[entry.name], entry.offset) for entry in entries])


def _list_paths(given: StrPath | Iterable[StrPath]) -> list[Path]:
    if isinstance(given, io.IOBase):  # its lines would be taken for paths
        raise TypeError("give the checkpoint's path, not an open file")
    paths = [given] if isinstance(given, (str, bytes, os.PathLike)) else list(given)
    if not paths:  # or a pattern that matched nothing would load as a model with no weights
        raise FileNotFoundError(errno.ENOENT, "the list of files is empty")
    return [Path(os.fsdecode(path)) for path in paths]


def load_safetensors(
    path: StrPath | Iterable[StrPath],
    device: Any = None,
    *,
    framework: FrameworkName | None = None,
    keys: Iterable[str] | None = None,
    out: Mapping[str, Any] | None = None,
    require_direct: bool = False,
    verify: bool = True,
) -> dict[str, Any]:
    """Loads a file, an index of shards, a folder that holds either, or a list of those.

    It gives NumPy arrays, or PyTorch tensors if `device` is named. `keys` picks some of the
    tensors. `out`, such as a model's state_dict(), is filled instead of new memory. Every header
    is checked before any tensor is read.
    """
    if out is not None and not (device is None and framework is None):
        raise ValueError("out has its own device and framework; leave those out")
    maker = choose(framework, device) if out is None else None
    paths = _list_paths(path)
    names = None if keys is None else {keys} if isinstance(keys, str) else set(keys)
    catalog: _Catalog = {}
    with contextlib.ExitStack() as files:
        for shard, listed in find_shards(paths).items():
            if names is None or listed is None or names.intersection(listed):
                file = File(shard, require_direct=require_direct, verify=verify)
                _add_shard(catalog, files.enter_context(file), listed)
        if maker:
            return _load_new(catalog, catalog if names is None else names, maker)
        assert out is not None
        targets = dict(out) if names is None else {name: out[name] for name in names}
        _load_into(catalog, targets)
        return targets


def safetensors_metadata(path: StrPath) -> dict[str, str]:
    """The metadata in the header of one safetensors file."""
    with File(path) as file:
        return read_header(file).metadata
