"""Lists and loads safetensors checkpoints."""

import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import _ties
from ._arena import Stored, new_arrays
from ._bulk import Read
from ._catalog import Catalog, Files, Wanted, read_catalog
from ._errors import brief
from ._file import File, StrPath
from ._frameworks import Framework, FrameworkName, NumPy, Torch, choose, dtype_name
from ._header import CODES, DTYPES, Dtype, read_header
from ._layout import Layout
from ._memory import Memory, borrow, examine, is_ndarray, is_tensor
from ._progress import Progress


class TensorInfo(NamedTuple):
    """What list_safetensors() says of a tensor. `offset` is that of its bytes in `file`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    file: Path
    offset: int

    def shard(self, dim: int, rank: int, nranks: int) -> tuple[slice, ...]:
        """The index of one rank's part, cut as by torch.chunk() and DTensor's Shard(dim)."""
        if not -len(self.shape) <= dim < len(self.shape):
            raise IndexError(f"{brief(self.name)} has the shape {self.shape}, and no axis {dim}")
        if not 0 <= rank < nranks:
            raise ValueError(f"the rank is {rank}, but must be from 0 to {nranks - 1}")
        length = -(-self.shape[dim] // nranks)
        return *[slice(None)] * (dim % len(self.shape)), slice(rank * length, (rank + 1) * length)


class Part(NamedTuple):
    """What is to be read of a tensor."""

    path: Path
    source: Layout
    stored_as: Dtype
    dtype: Dtype


def choose_part(catalog: Catalog, name: str, index: Any = ..., dtype: Dtype | None = None) -> Part:
    path, entry = catalog[name]
    source = Layout.dense(entry.offset, entry.shape, entry.dtype.itemsize)
    try:
        source = source if index is ... else source.select(index)
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(f"{brief(name)}: {error}") from None
    return Part(path, source, entry.dtype, dtype if dtype and entry.dtype.converts else entry.dtype)


def _read_of(part: Part, target: Any, memory: Memory) -> Read:
    if part.dtype == part.stored_as:
        return Read(part.source, target, memory)
    framework = Torch(None) if is_tensor(target) else NumPy()
    return Read(part.source, target, memory, framework.dtype(part.stored_as.name))


def load_new(
    files: Files, parts: Mapping[str, Part], framework: Framework, progress: Progress = None
) -> dict[str, Any]:
    dtypes = {dtype: framework.dtype(dtype.name) for dtype in {p.dtype for p in parts.values()}}
    arrays = []
    for _, source, _, dtype in parts.values():
        nbytes = source._replace(itemsize=dtype.itemsize).nbytes
        arrays.append(Stored(source.start, nbytes, dtypes[dtype], source.shape, dtype.itemsize))
    with new_arrays(arrays, framework) as made:
        wanted = [
            Wanted(name, part.path, _read_of(part, new, borrow(new, writable=True)))
            for (name, part), new in zip(parts.items(), made, strict=True)
        ]
        files.fill(wanted, progress)
    return dict(zip(parts, made, strict=True))


def _check_fit(name: str, part: Part, target: Any, memory: Memory) -> None:
    """A plain buffer has no dtype, and need only be of the right size."""
    shape, itemsize = part.source.shape, part.dtype.itemsize
    if hasattr(target, "dtype") and hasattr(target, "shape"):
        given = dtype_name(target.dtype), tuple(target.shape)
        if given != (part.dtype.name, shape):
            raise ValueError(
                f"{brief(name)} is {part.dtype.name} {shape} in the checkpoint, "
                f"but {given[0]} {given[1]} in out"
            )
    if part.dtype != part.stored_as and not is_tensor(target) and not is_ndarray(target):
        raise TypeError(f"{brief(name)}: only NumPy arrays and PyTorch tensors take a conversion")
    if memory.nbytes != (nbytes := part.source._replace(itemsize=itemsize).nbytes):
        raise ValueError(
            f"{brief(name)} has {nbytes:,} bytes in the checkpoint, but {memory.nbytes:,} in out"
        )
    if memory.layout and memory.layout.shape != shape:
        raise ValueError(f"{brief(name)} is not contiguous in out, so its shape must be {shape}")


def _load_into(
    files: Files, parts: Mapping[str, Part], out: Mapping[str, Any], progress: Progress
) -> None:
    memories, wanted = {}, []
    for name, target in out.items():
        try:
            memory = memories[name] = examine(target, writable=True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{brief(name)}: {error}") from None
        if part := parts.get(name):
            _check_fit(name, part, target, memory)
            wanted.append(Wanted(name, part.path, _read_of(part, target, memory)))
    # Tied weights are one memory under several names, of which a checkpoint may hold any.
    filled = {_ties.footprint(memories[name]) for name in parts if memories[name].nbytes}
    unfilled = (name for name in out if _ties.footprint(memories[name]) not in filled)
    _check_names(unfilled, parts, "; for a transformers model, use gpunvme.from_pretrained()")
    wanted = _ties.untie(files, wanted)
    for i, j in _ties.overlaps(wanted):
        raise ValueError(f"{brief(wanted[i].name)} and {brief(wanted[j].name)} overlap in out")
    files.fill(wanted, progress)


def _check_names(names: Iterable[str], known: Collection[str], fix: str = "") -> None:
    if missing := sorted(name for name in names if name not in known):
        raise KeyError(f"the checkpoint lacks {brief(missing)}{fix}")


def _floating(dtype: Any) -> Dtype:
    code = CODES.get(dtype_name(dtype))
    if not code or not DTYPES[code].converts:
        raise ValueError(f"the dtype is {dtype!r}, but must be a floating one, such as 'bfloat16'")
    return DTYPES[code]


def load_safetensors(
    path: StrPath | Iterable[StrPath],
    device: Any = None,
    *,
    framework: FrameworkName | None = None,
    keys: Iterable[str] | None = None,
    slices: Mapping[str, Any] | None = None,
    dtype: Any = None,
    out: Mapping[str, Any] | None = None,
    progress: Progress = None,
    require_direct: bool = False,
    verify: bool = True,
) -> dict[str, Any]:
    """Loads a file, an index of shards, a folder that holds either, or a list of those.

    It gives NumPy arrays, or PyTorch tensors if `device` is named. `keys` picks some of the
    tensors, `slices` maps names to the index of the only part to read, and floating tensors are
    converted to `dtype`. `out`, such as a model's state_dict(), is filled instead of new memory.
    Every header is checked before any tensor is read.
    """
    if out is not None and not (device is None and framework is None):
        raise ValueError("out has its own device and framework; leave those out")
    if framework is None and isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        framework = "torch"
    maker = choose(framework, device) if out is None else None
    floating, slices = None if dtype is None else _floating(dtype), slices or {}
    names = None if keys is None else {keys} if isinstance(keys, str) else set(keys)
    with Files(require_direct=require_direct, verify=verify) as files:
        catalog = read_catalog(files, path, names)
        if out is None:
            _check_names(slices if names is None else names, catalog)
            chosen: Collection[str] = catalog if names is None else names
        else:
            chosen = out = dict(out) if names is None else {name: out[name] for name in names}
            _check_names(slices.keys() - out.keys() if names is None else (), catalog)
        parts = {
            name: choose_part(catalog, name, slices.get(name, ...), floating)
            for name in catalog
            if name in chosen
        }
        if maker:
            return load_new(files, parts, maker, progress)
        assert isinstance(out, dict)
        _load_into(files, parts, out, progress)
        return out


def list_safetensors(path: StrPath | Iterable[StrPath]) -> dict[str, TensorInfo]:
    """Describes each tensor that load_safetensors() would give. It reads only the headers."""
    with Files() as files:
        return {
            name: TensorInfo(name, entry.dtype.name, entry.shape, entry.nbytes, file, entry.offset)
            for name, (file, entry) in read_catalog(files, path).items()
        }


def safetensors_metadata(path: StrPath) -> dict[str, str]:
    """The metadata in the header of one safetensors file."""
    with File(path) as file:
        return read_header(file).metadata
