"""Moves memory that is not contiguous.

An array's own framework copies it to or from a contiguous one, on its own device. An array on a
GPU whose framework is unknown is handed to the library as a list of its contiguous runs instead.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from ._cuda import beside_captures
from ._frameworks import NumPy
from ._layout import Layout
from ._memory import Memory, borrow, examine, is_ndarray, is_tensor


def _is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def as_ndarray(layout: Layout, owner: object = None) -> Any:
    """A NumPy array of untyped elements at those addresses."""
    interface = {
        "version": 3,
        "data": (layout.start, False),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.itemsize}",
    }
    return NumPy().module.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def as_array(value: Any, memory: Memory) -> Any:
    """`value` as something that stand_in() and copy() take, or None."""
    if is_tensor(value):
        return value.detach()
    if is_ndarray(value):
        return memory.owner
    if _is_cupy(value):
        return value
    if memory.layout and not memory.on_device:
        return as_ndarray(memory.layout, memory.owner)
    return None


def stand_in(array: Any, dtype: Any = None) -> Any:
    """A new contiguous array of the same shape, on the same device."""
    dtype = array.dtype if dtype is None else dtype
    if is_tensor(array):
        with beside_captures(array.is_cuda):
            return array.new_empty(array.shape, dtype=dtype)
    if _is_cupy(array):
        with beside_captures(True), array.device:
            return sys.modules["cupy"].empty(array.shape, dtype)
    return sys.modules["numpy"].empty(array.shape, dtype)


def copy(target: Any, source: Any) -> None:
    """Converts if the dtypes differ. The copy is complete on return, for every stream."""
    if is_tensor(target):
        torch = sys.modules["torch"]
        with beside_captures(target.is_cuda), torch.inference_mode():
            if target.dtype == source.dtype and target.element_size() == 1:
                target, source = target.view(torch.uint8), source.view(torch.uint8)  # for float4
            target.copy_(source)
            if target.is_cuda:
                torch.cuda.current_stream(target.device).synchronize()
    elif _is_cupy(target):
        with beside_captures(True), target.device:
            target[...] = source
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    else:
        target[...] = source


def _runs(memory: Memory, layout: Layout) -> list[Memory]:
    naxes = layout.outer_axes
    run_bytes = layout.run_bytes(naxes)
    return [memory.part(start, run_bytes) for start in layout.starts(naxes)]


def _packed(array: Any) -> Any:
    packed = stand_in(array)
    copy(packed, array)
    return packed


def pieces(value: Any, max_bytes: int = sys.maxsize) -> Iterator[Memory]:
    """Contiguous memory that holds the elements of `value` in C order. Copies are made lazily."""
    memory = examine(value, writable=False)
    if not memory.layout:
        for at in range(0, memory.nbytes, max_bytes):
            yield memory.part(memory.address + at, min(max_bytes, memory.nbytes - at))
        return
    array = as_array(value, memory)
    for index in memory.layout.split(max_bytes):
        if array is None:
            yield from _runs(memory, memory.layout.select(index))
        else:
            yield borrow(_packed(array[index]), writable=False)


@contextlib.contextmanager
def filling(value: Any) -> Iterator[list[Memory]]:
    """Contiguous memory through which to fill `value` in C order, wholly or in part."""
    memory = examine(value, writable=True)
    if not memory.layout:
        yield [memory]
    elif (array := as_array(value, memory)) is None:
        yield _runs(memory, memory.layout)
    else:
        packed = _packed(array)
        yield [borrow(packed, writable=True)]
        copy(array, packed)
