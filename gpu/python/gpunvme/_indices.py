"""Turns indices of any kind into what gnv_gather() takes: signed, contiguous, in host memory."""

import array
import errno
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


def _from_iterable(values: Any) -> "array.array[int]":
    if hasattr(values, "__cuda_array_interface__"):
        raise TypeError("the indices are on a GPU; copy them to the host, or use a PyTorch tensor")
    values = list(values)
    if values and isinstance(values[0], bool):
        raise TypeError("indices must be integers, not bool")
    try:
        return array.array("q", values)
    except OverflowError:
        raise _too_large() from None


def unnest(values: Any) -> Any:
    """Makes an array of a list of lists, such as a batch of token IDs."""
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], (list, tuple)):
        return NumPy().module.asarray(values)
    return values


def take_indices(values: Any) -> Indices:
    values = unnest(values)
    if is_tensor(values):
        values = _from_tensor(values)
        itemsize, shape = values.element_size(), tuple(values.shape)
    elif is_ndarray(values):
        values = _from_ndarray(values)
        itemsize, shape = values.itemsize, values.shape
    else:
        values = _from_iterable(values)
        itemsize, shape = values.itemsize, (len(values),)
    return Indices(borrow(values, writable=False), itemsize, shape)
