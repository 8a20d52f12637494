"""Opens and creates the files of tables."""

import contextlib
import functools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ._errors import FormatError, brief
from ._file import File, StrPath
from ._frameworks import Framework, FrameworkName, NumPy, choose, dtype_name
from ._header import CODES, DTYPES, build_header, is_shape, read_header
from ._load import list_safetensors
from ._npy import build_npy_header, read_layout
from ._table import Contents, Part, Table

Opener = Callable[[Any], File]


def _npy_contents(file: File, framework: Framework) -> Contents:
    stored, fortran, swap_bytes = read_layout(file, framework)
    if not stored.shape:
        raise FormatError(f"{file.name}: it holds a scalar, which has no rows")
    if fortran and sum(length > 1 for length in stored.shape) > 1:
        raise FormatError(
            f"{file.name}: it is in Fortran order, so its rows are scattered; "
            "save numpy.ascontiguousarray() of it"
        )
    part = Part(file, stored.offset, stored.shape[0])
    return Contents([part], stored.dtype, stored.shape[1:], swap_bytes)


def match_keys(keys: str | Iterable[str] | None, names: Iterable[str]) -> list[str]:
    """A `*` stands for the numbers of a table's shards."""
    names = list(names)
    if keys is None and len(names) != 1:
        raise ValueError(f"name the table's tensors with keys=; there are {brief(names)}")
    if keys is None:
        return names
    if isinstance(keys, str) and keys.count("*") == 1 and keys not in names:
        pattern = re.compile(re.escape(keys).replace(r"\*", "([0-9]+)"))
        shards = sorted(
            (int(match[1]), match[0]) for match in map(pattern.fullmatch, names) if match
        )
        numbers = [number for number, _ in shards]
        if shards and numbers not in (list(range(i, i + len(shards))) for i in (0, 1)):
            raise FormatError(f"some shards of {brief(keys)} are missing: it has {brief(numbers)}")
        keys = [name for _, name in shards] or keys
    keys = [keys] if isinstance(keys, str) else list(keys)
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"keys is {brief(keys)}, but must name each of the table's tensors once")
    if missing := sorted(set(keys) - set(names)):
        raise KeyError(f"the checkpoint lacks {brief(missing)}")
    return keys


def _safetensors_contents(
    path: Any, keys: Any, open_file: Opener, framework: Framework
) -> Contents:
    listing = list_safetensors(path)
    keys = match_keys(keys, listing)
    files = {shard: open_file(shard) for shard in dict.fromkeys(listing[key].file for key in keys)}
    # From the files that are open, since one may have been replaced after it was listed.
    headers = {shard: read_header(file).entries for shard, file in files.items()}
    parts, first = [], headers[listing[keys[0]].file][keys[0]]
    for key in keys:
        file, entry = files[listing[key].file], headers[listing[key].file][key]
        if not entry.shape:
            raise FormatError(f"{file.name}: {brief(key)} is a scalar, which has no rows")
        if (entry.dtype, entry.shape[1:]) != (first.dtype, first.shape[1:]):
            raise FormatError(
                f"{file.name}: the rows of {brief(key)} are {entry.dtype.name} {entry.shape[1:]}, "
                f"but those of {brief(keys[0])} are {first.dtype.name} {first.shape[1:]}"
            )
        parts.append(Part(file, entry.offset, entry.shape[0]))
    return Contents(parts, framework.dtype(first.dtype.name), first.shape[1:])


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _absolute(path: StrPath) -> Path:
    return Path(os.fsdecode(path)).absolute()


def _open(
    is_npy: bool,
    path: Any,
    keys: Any,
    device: Any,
    framework: FrameworkName | None,
    mode: str,
    cache_bytes: int,
    require_direct: bool,
    verify: bool,
) -> Table:
    if mode not in ("r", "r+"):
        raise ValueError(f"the mode is {mode!r}, but must be 'r' or 'r+'")
    if is_npy and keys is not None:
        raise ValueError("a .npy file holds one array; leave keys out")
    maker, again = choose(framework, device), None
    path = path if _is_path(path) or isinstance(path, int) else list(path)
    keys = keys if keys is None or isinstance(keys, str) else list(keys)
    if not isinstance(path, int):
        whole = _absolute(path) if _is_path(path) else list(map(_absolute, path))
        options = device, framework, mode, cache_bytes, require_direct, verify
        again = functools.partial(_open, is_npy, whole, keys, *options)
    with contextlib.ExitStack() as files:

        def open_file(name: Any) -> File:
            file = File(name, mode, require_direct=require_direct, verify=verify)
            return files.enter_context(file)

        if is_npy:
            contents = _npy_contents(open_file(path), maker)
        else:
            contents = _safetensors_contents(path, keys, open_file, maker)
        table = Table(contents, maker, cache_bytes, again)
        files.pop_all()
    return table


def _is_npy(path: Any) -> bool:
    return _is_path(path) and os.fsdecode(path).lower().endswith(".npy")


def open_table(
    path: StrPath | Iterable[StrPath],
    device: Any = None,
    *,
    keys: str | Iterable[str] | None = None,
    mode: str = "r",
    cache_bytes: int = 0,
    framework: FrameworkName | None = None,
    require_direct: bool = False,
    verify: bool = True,
) -> Table:
    """Opens a .npy file, or tensors of a safetensors checkpoint, for reading and writing rows.

    `keys` is a tensor's name, a list of tensors whose rows follow one another, or a name with `*`
    for their numbers. `mode="r+"` allows updates. `cache_bytes` is the size of a cache of rows.
    """
    options = device, framework, mode, cache_bytes, require_direct, verify
    return _open(_is_npy(path), path, keys, *options)


def open_npy(
    path: StrPath,
    device: Any = None,
    *,
    mode: str = "r",
    cache_bytes: int = 0,
    framework: FrameworkName | None = None,
    require_direct: bool = False,
    verify: bool = True,
) -> Table:
    """open_table() for a .npy file of any name, as numpy.load(mmap_mode=mode) would open it."""
    return _open(True, path, None, device, framework, mode, cache_bytes, require_direct, verify)


def _header(is_npy: bool, key: str, dtype: Any, shape: tuple[int, ...]) -> tuple[bytes, int]:
    """Gives it with the size of an element."""
    name = dtype_name(dtype)
    if is_npy and name.startswith(("bfloat", "float8", "float4")):
        raise TypeError(f"a .npy file cannot hold {name}; give the name the suffix .safetensors")
    if is_npy or name not in CODES:
        numpy = NumPy().module
        dtype = numpy.dtype(name if name in CODES else dtype)
        name = str(dtype)
    if is_npy and not dtype.hasobject and (dtype.kind != "V" or dtype.type is numpy.void):
        return build_npy_header(numpy.lib.format.dtype_to_descr(dtype), shape), dtype.itemsize
    if is_npy or name not in CODES:
        raise TypeError(f"a {'.npy' if is_npy else 'safetensors'} file cannot hold {name}")
    stored = DTYPES[CODES[name]]
    return build_header([(key, stored, shape)], None), stored.itemsize


def create_table(
    path: StrPath,
    shape: Iterable[int],
    dtype: Any,
    device: Any = None,
    *,
    key: str = "weight",
    cache_bytes: int = 0,
    framework: FrameworkName | None = None,
    require_direct: bool = False,
    verify: bool = True,
) -> Table:
    """Creates a table of zeros, which takes no memory, and no space until its rows are written.

    The file must not exist. It is a .npy file if its name ends so, and otherwise a safetensors
    file with the one tensor `key`. A dtype of PyTorch's asks for tensors.
    """
    shape = tuple(map(operator.index, shape))
    header, itemsize = _header(_is_npy(path), key, dtype, shape)
    if not shape or not is_shape(shape, 2 * itemsize):
        raise ValueError(f"a table cannot have the shape {shape}")
    if framework is None and str(dtype).startswith("torch."):
        framework = "torch"
    with open(path, "xb") as file:
        try:
            file.truncate(len(header) + math.prod(shape) * itemsize)
            file.write(header)
            file.flush()
            os.fsync(file.fileno())
            return open_table(
                path,
                device,
                mode="r+",
                cache_bytes=cache_bytes,
                framework=framework,
                require_direct=require_direct,
                verify=verify,
            )
        except BaseException:
            os.unlink(path)
            raise
