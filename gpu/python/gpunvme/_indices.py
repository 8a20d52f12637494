"""Turns indices of any kind into what the library takes: signed, contiguous, in host memory."""

import array
import errno
import math
import sys
from typing import Any, NamedTuple

from ._cuda import beside_captures
from ._errors import RowIndexError
from ._frameworks import NumPy
from ._memory import Memory, borrow, is_ndarray, is_tensor


class Indices(NamedTuple):
    memory: Memory
    itemsize: int
    shape: tuple[int, ...]

    def count_for(self, memory: Memory, row_bytes: int) -> int:
        """How many there are, which must be how many rows `memory` holds."""
        count = math.prod(self.shape)
        if memory.nbytes != count * row_bytes:
            raise ValueError(
                f"out has {memory.nbytes:,} bytes, but {count:,} rows of {row_bytes:,} bytes need "
                f"{count * row_bytes:,}"
            )
        return count


def _too_large() -> RowIndexError:
    return RowIndexError(errno.ERANGE, "an index is outside every table: it needs over 63 bits")


def _from_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.numel() and (
        tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    ):
        raise TypeError(f"indices must be integers, not {tensor.dtype}")
    dtype = torch.int32 if tensor.dtype == torch.int32 else torch.int64
    with beside_captures(tensor.is_cuda):
        return tensor.to("cpu", dtype).contiguous()


def _from_ndarray(values: Any) -> Any:
    numpy = sys.modules["numpy"]
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {values.dtype}")
    if values.size and values.dtype.kind == "u" and int(values.max()) >= 1 << 63:
        raise _too_large()
    return numpy.require(values, numpy.int32 if values.dtype == numpy.int32 else numpy.int64, "CA")


def _from_list(values: list[Any]) -> "array.array[int]":
    if _is_mask(values):
        raise TypeError("indices must be integers, not bool")
    try:
        return array.array("q", values)
    except OverflowError:
        raise _too_large() from None


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [item if type(item) is int else _plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize(values: Any) -> Any:
    """Gives a tensor, an array, or a flat list of Python's own numbers. A tensor or a NumPy scalar
    in a list would pass for an integer even if it were a truth value."""
    if is_tensor(values) or is_ndarray(values):
        return values
    if hasattr(values, "__cuda_array_interface__"):
        raise TypeError("the indices are on a GPU; copy them to the host, or use a PyTorch tensor")
    values = _plain(list(values))
    return NumPy().module.asarray(values) if values and isinstance(values[0], list) else values


def _is_mask(values: Any) -> bool:
    if isinstance(values, list):
        return bool(values) and all(isinstance(value, bool) for value in values)
    return str(values.dtype).endswith("bool")


def _from_mask(mask: Any, nrows: int) -> Any:
    if getattr(mask, "ndim", 1) != 1:
        raise TypeError("a table is indexed by rows only, so a mask has one dimension")
    if len(mask) != nrows:
        raise RowIndexError(errno.ERANGE, f"the mask has {len(mask)} entries, for {nrows} rows")
    if isinstance(mask, list):
        return [row for row, chosen in enumerate(mask) if chosen]
    return mask.cpu().nonzero()[:, 0] if is_tensor(mask) else mask.nonzero()[0]


def take_indices(values: Any) -> Indices:
    values = _normalize(values)
    if is_tensor(values):
        values = _from_tensor(values)
        itemsize, shape = values.element_size(), tuple(values.shape)
    elif is_ndarray(values):
        values = _from_ndarray(values)
        itemsize, shape = values.itemsize, values.shape
    else:
        values = _from_list(values)
        itemsize, shape = values.itemsize, (len(values),)
    return Indices(borrow(values, writable=False), itemsize, shape)


def take_key(key: Any, nrows: int) -> Indices:
    """The rows that NumPy's array[key] would give."""
    if isinstance(key, (tuple, bool)) or key is None:
        raise TypeError("a table is indexed by rows only; write table[rows][:, columns]")
    if isinstance(key, int):
        return take_key([key], nrows)._replace(shape=())
    if isinstance(key, slice) or key is Ellipsis:
        rows = array.array("q", range(nrows)[slice(None) if key is Ellipsis else key])
        return Indices(borrow(rows, writable=False), rows.itemsize, (len(rows),))
    key = _normalize(key)
    if is_tensor(key):
        with beside_captures(key.is_cuda):
            key = key.cpu()
    if _is_mask(key):
        key = _from_mask(key, nrows)
    elif isinstance(key, list):
        key = [row + nrows if -nrows <= row < 0 else row for row in key]
    elif str(key.dtype).removeprefix("torch.").startswith(("int", ">i")) and (key < 0).any():
        key = key.long() if is_tensor(key) else key.astype("int64")
        key = key + nrows * ((key < 0) & (key >= -nrows))
    return take_indices(key)
