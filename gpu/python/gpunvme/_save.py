"""Saves safetensors checkpoints. One rename puts a finished, durable checkpoint in place."""

import contextlib
import errno
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._access import Access, grant_access, read_access
from ._bulk import Appender
from ._cuda import beside_captures
from ._errors import brief
from ._file import File, StrPath
from ._header import CODES, DTYPES, METADATA, Dtype, build_header
from ._memory import is_ndarray, is_tensor
from ._progress import Meter, Progress
from ._shards import INDEX_SUFFIX, SUFFIX, read_index

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?))?B?\s*")


class _Item(NamedTuple):
    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    value: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _describe(name: object, value: Any) -> _Item:
    if not isinstance(name, str) or name == METADATA:
        raise ValueError(f"{brief(name)} cannot be the name of a tensor")
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        raise TypeError(f"{brief(name)} is a {type(value).__name__}, not an array or a tensor")
    dtype = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
    if dtype not in CODES or (DTYPES[CODES[dtype]].packed > 1 and not value.shape):
        raise TypeError(f"{brief(name)} is {value.dtype}, which safetensors cannot hold")
    return _Item(name, DTYPES[CODES[dtype]], tuple(map(int, value.shape)), value)


def by_value(value: Any) -> Any:
    """`value`, or a copy if its bytes are not those of its values in this machine's order."""
    if is_tensor(value):
        with beside_captures(value.is_cuda):
            return value.resolve_conj().resolve_neg()
    if is_ndarray(value) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _write_tensors(
    file: File, items: Sequence[_Item], metadata: Mapping[str, str] | None, meter: Meter
) -> None:
    items = sorted(items, key=lambda item: -item.dtype.itemsize)  # which keeps each one aligned
    appender = Appender(file, meter)
    appender.add(build_header([item[:3] for item in items], metadata), metered=False)
    for item in items:
        try:
            if appender.add(by_value(item.value)) != item.nbytes:
                raise ValueError("its memory is not of the size that its shape gives")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{brief(item.name)}: {error}") from None
    appender.flush()


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(
    path: Path, access: Access | None, require_direct: bool, suffix: str = "tmp"
) -> Iterator[File]:
    """A temporary file, which takes the name `path` if all goes well. Its folder is not synced."""
    temporary = path.with_name(f".gpunvme-{os.urandom(8).hex()}.{suffix}")
    try:
        descriptor = os.open(
            temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if access else 0o666
        )
        try:
            with File(descriptor, "r+", require_direct=require_direct) as file:
                file.name = str(path)
                yield file
                if access:
                    grant_access(descriptor, access)
                file.fsync()
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary):
            error.filename = str(path)
        raise


def parse_size(name: str, size: float | str) -> float:
    """As in huggingface_hub, a GB is 10**9 bytes. A GiB is 2**30."""
    nbytes = size
    if isinstance(size, str) and (parts := _SIZE.fullmatch(size.upper())):
        nbytes = float(parts[1]) * (1024 if parts[3] else 1000) ** " KMGT".index(parts[2] or " ")
    if isinstance(nbytes, str) or not nbytes >= 0:
        raise ValueError(f"{name} is {size!r}, but must be a size, such as 10**9 or '5GB'")
    return nbytes


def _split(items: Sequence[_Item], max_bytes: float) -> list[list[_Item]]:
    shards: list[list[_Item]] = [[]]
    used = 0
    for item in items:
        if shards[-1] and used + item.nbytes > max_bytes:
            shards.append([])
            used = 0
        shards[-1].append(item)
        used += item.nbytes
    return shards


def _shard_paths(folder: Path, stem: str, count: int, taken: Sequence[Path]) -> list[Path]:
    """The usual names, unless one is in use: the old checkpoint must outlast the saving."""
    tag = ""
    while True:
        paths = [folder / f"{stem}{tag}-{i + 1:05}-of-{count:05}{SUFFIX}" for i in range(count)]
        if not any(path in taken or os.path.lexists(path) for path in paths):
            return paths
        tag = f"-{os.urandom(4).hex()}"


def _own_shards(index: Path, stem: str) -> list[Path]:
    """The files that an earlier index names, if they are named after it."""
    pattern = re.escape(stem) + r"(-[0-9a-f]{8})?-\d{5,}-of-\d{5,}" + re.escape(SUFFIX)
    try:
        paths = read_index(index)
    except OSError:
        return []
    return [p for p in paths if p.parent == index.parent and re.fullmatch(pattern, p.name)]


def _save_shards(
    shards: list[list[_Item]],
    index: Path,
    metadata: Mapping[str, str] | None,
    meter: Meter,
    require_direct: bool,
) -> None:
    access, stem = read_access(index), index.name.removesuffix(INDEX_SUFFIX)
    old = _own_shards(index, stem)
    new = dict(zip(_shard_paths(index.parent, stem, len(shards), old), shards, strict=True))
    listing = {
        "metadata": {"total_size": sum(item.nbytes for items in shards for item in items)},
        "weight_map": {item.name: path.name for path, items in new.items() for item in items},
    }
    written = []
    try:
        with replacing(index, access, False) as index_file:
            for path, items in new.items():
                with replacing(path, access, require_direct) as file:
                    _write_tensors(file, items, metadata, meter)
                written.append(path)
            sync_folder(index.parent)
            index_file.write(json.dumps(listing, indent=2).encode() + b"\n")
    except BaseException:
        if _own_shards(index, stem) == old:  # an interrupt may come just after the rename
            for path in written:
                path.unlink(missing_ok=True)
        raise
    sync_folder(index.parent)
    for path in old:
        path.unlink(missing_ok=True)


def save_safetensors(
    tensors: Mapping[str, Any],
    path: StrPath,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_bytes: int | str | None = None,
    progress: Progress = None,
    require_direct: bool = False,
) -> None:
    """Saves arrays or tensors, from any device. `path` holds the old checkpoint or all of the new.

    A tensor need not be contiguous, and tensors that share memory are each saved in full. With
    `max_shard_bytes`, a number or "5GB", `path` is the index, such as model.safetensors.index.json.
    Shards are named NAME-00001-of-0000N.safetensors, with a random tag if those names are taken,
    and old shards that are named so are deleted once the new index is durable.

    A replaced file keeps its mode, ACL and group. If the caller may not give it that group, the new
    group gets no more access than others. A symbolic link is replaced, not followed.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"the tensors come first, in a dict, not a {type(tensors).__name__}")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("metadata must map strings to strings")
    if os.fsdecode(path).endswith("/"):  # which Path would drop
        raise IsADirectoryError(errno.EISDIR, "name a file, not a folder", os.fsdecode(path))
    target = Path(os.fsdecode(path))
    items = [_describe(name, value) for name, value in tensors.items()]
    if target.name.endswith(INDEX_SUFFIX) != (max_shard_bytes is not None):
        raise ValueError(f"max_shard_bytes and a path that ends in {INDEX_SUFFIX} go together")
    meter = Meter(progress, "saved", sum(item.nbytes for item in items))
    if max_shard_bytes is not None:
        shards = _split(items, parse_size("max_shard_bytes", max_shard_bytes))
        _save_shards(shards, target, metadata, meter, require_direct)
        return
    with replacing(target, read_access(target), require_direct) as file:
        _write_tensors(file, items, metadata, meter)
    sync_folder(target.parent)
