"""Borrows the bytes of a buffer, an array or a tensor, for the length of a call."""

import ctypes
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _cuda, _dlpack
from ._layout import Layout

_WITH_STRIDES = 0x18  # PyBUF_STRIDES


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: object  # the memory lasts as long as this does
    on_device: bool = False
    layout: Layout | None = None  # unless it is contiguous in C order

    def part(self, address: int, nbytes: int) -> "Memory":
        return Memory(address, nbytes, self.owner, self.on_device)


class _PyBuffer(ctypes.Structure):
    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 10))


# Prototypes of our own, since the attributes of ctypes.pythonapi are shared with other packages.
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_ndarray(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _check(*, read_only: bool, objects: bool = False) -> None:
    if read_only:
        raise TypeError("the destination is read-only")
    if objects:
        raise TypeError("the array holds Python objects, which have no bytes of their own")


def _strided(
    memory: Memory, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int
) -> Memory:
    if strides is None:
        return memory
    layout = Layout(memory.address, tuple(shape), tuple(strides), itemsize)
    return memory._replace(layout=layout) if layout.outer_axes else memory


def _from_buffer(view: memoryview, writable: bool) -> Memory:
    _check(read_only=writable and view.readonly, objects="O" in re.sub(":[^:]*:", "", view.format))
    raw = _PyBuffer()
    _get_buffer(view, ctypes.byref(raw), _WITH_STRIDES)
    memory = Memory(raw.buf or 0, view.nbytes, view)
    _release_buffer(ctypes.byref(raw))
    strides = None if view.c_contiguous else view.strides
    return _strided(memory, view.shape or (), strides, view.itemsize)


def _from_ndarray(array: Any, writable: bool) -> Memory:
    """Not by the buffer protocol, which lacks types such as bfloat16 and datetime64."""
    _check(read_only=writable and not array.flags.writeable, objects=array.dtype.hasobject)
    array = sys.modules["numpy"].asarray(array)
    memory = Memory(array.ctypes.data, array.nbytes, array)
    strides = None if array.flags.c_contiguous else array.strides
    return _strided(memory, array.shape, strides, array.itemsize)


def _from_tensor(tensor: Any, writable: bool, waits: bool) -> Memory:
    """Not by DLPack, which refuses parameters."""
    torch = sys.modules["torch"]
    if tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(
            f"the tensor is on {tensor.device}, but must be on the CPU or a CUDA device"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("the tensor is sparse, quantized or nested; use a dense one")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view; use resolve_conj() and resolve_neg()")
    address, itemsize = tensor.data_ptr(), tensor.element_size()
    storage = tensor.untyped_storage()
    memory = Memory(address, tensor.numel() * itemsize, storage, tensor.device.type == "cuda")
    if not tensor.is_contiguous():
        memory = _strided(memory, tensor.shape, [s * itemsize for s in tensor.stride()], itemsize)
    reach_bytes = memory.layout.bounds[1] - address if memory.layout else memory.nbytes
    if memory.nbytes and (not address or storage.nbytes() < reach_bytes):
        raise TypeError("the tensor has no memory of its own; if it is sharded, gather it first")
    if waits and tensor.device.type == "cuda":
        # The library follows only blocking streams, and PyTorch's own are not.
        with _cuda.beside_captures(True):
            stream = torch.cuda.current_stream(tensor.device)
            if not _cuda.is_default(stream.cuda_stream):
                stream.synchronize()
    if writable and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return memory


def _from_cuda_array(
    array: object, interface: dict[str, Any], writable: bool, waits: bool
) -> Memory:
    address, read_only = interface["data"]
    shape, kind = interface["shape"], interface["typestr"][1]
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask; use its data")
    _check(read_only=writable and read_only, objects=kind == "O")
    itemsize = int(interface["typestr"][2:].partition("[")[0]) * (4 if kind == "U" else 1)
    if waits and interface.get("stream") is not None:
        _cuda.wait_for(interface["stream"])
    memory = Memory(address or 0, math.prod(shape) * itemsize, array, True)
    return _strided(memory, shape, interface.get("strides"), itemsize)


def _from_dlpack(array: object, writable: bool) -> Memory:
    export = _dlpack.export(array)
    _check(read_only=writable and export.read_only)
    memory = Memory(export.address, export.nbytes, (export.capsule, array), export.on_device)
    itemsize, odd_bits = divmod(export.bits, 8)
    if odd_bits and _strided(memory, export.shape, export.strides, 1).layout:
        raise ValueError("the elements are not whole bytes, so they must be contiguous")
    strides = None if odd_bits or not export.strides else [s * itemsize for s in export.strides]
    return _strided(memory, export.shape, strides, itemsize)


def _find(value: Any, writable: bool, waits: bool) -> Memory:
    if isinstance(value, Memory):
        return value
    if is_tensor(value):
        return _from_tensor(value, writable, waits)
    if is_ndarray(value):
        return _from_ndarray(value, writable)
    try:
        view = memoryview(value)
    except (TypeError, BufferError):
        pass
    else:
        return _from_buffer(view, writable)
    interface = getattr(value, "__cuda_array_interface__", None)
    has_dlpack = hasattr(value, "__dlpack__")
    # Before version 3 the interface names no stream, and old DLPack has no read-only flag.
    if interface and (
        not has_dlpack or interface.get("version", 0) >= 3 or (writable and interface["data"][1])
    ):
        return _from_cuda_array(value, interface, writable, waits)
    if has_dlpack:
        return _from_dlpack(value, writable)
    raise TypeError(
        f"{type(value).__name__} has no buffer protocol, DLPack or __cuda_array_interface__"
    )


def examine(value: Any, *, writable: bool, waits: bool = True) -> Memory:
    """The memory of `value`, once its owner's work on it is done or ordered before ours.

    It may be strided. The module _strided moves such memory. Without `waits`, it may be in use.
    """
    memory = _find(value, writable, waits)
    if writable and memory.layout and memory.layout.repeats_itself:
        raise ValueError("the destination's elements share memory, as if expanded; use a copy")
    return memory


def borrow(value: Any, *, writable: bool) -> Memory:
    """As examine(), for a use that needs one range of addresses."""
    memory = examine(value, writable=writable)
    if memory.layout:
        raise ValueError("the memory is not contiguous in C order; use a contiguous copy")
    return memory
