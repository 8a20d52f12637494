"""Borrows the bytes of a buffer, an array or a tensor, for the length of a call."""

import ctypes
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _cuda, _dlpack


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: object  # the memory lasts as long as this does
    on_device: bool = False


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


def _check(*, contiguous: bool, read_only: bool = False, objects: bool = False) -> None:
    if read_only:
        raise TypeError("the destination is read-only")
    if objects:
        raise TypeError("the array holds Python objects, which have no bytes of their own")
    if not contiguous:
        raise ValueError("the memory is not contiguous in C order; use a contiguous copy")


def _in_c_order(shape: Sequence[int], strides: Sequence[int] | None, unit: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != unit:
            return False
        unit *= length
    return True


def _from_buffer(view: memoryview, writable: bool) -> Memory:
    _check(
        contiguous=view.c_contiguous,
        read_only=writable and view.readonly,
        objects="O" in re.sub(":[^:]*:", "", view.format),
    )
    raw = _PyBuffer()
    _get_buffer(view, ctypes.byref(raw), 0)
    address = raw.buf or 0
    _release_buffer(ctypes.byref(raw))
    return Memory(address, view.nbytes, view)


def _from_ndarray(array: Any, writable: bool) -> Memory:
    """Not by the buffer protocol, which lacks types such as bfloat16 and datetime64."""
    _check(
        contiguous=array.flags.c_contiguous,
        read_only=writable and not array.flags.writeable,
        objects=array.dtype.hasobject,
    )
    array = sys.modules["numpy"].asarray(array)
    return Memory(array.ctypes.data, array.nbytes, array)


def _from_tensor(tensor: Any, writable: bool) -> Memory:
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
    _check(contiguous=tensor.is_contiguous())
    address, nbytes = tensor.data_ptr(), tensor.numel() * tensor.element_size()
    storage = tensor.untyped_storage()
    if nbytes and (not address or storage.nbytes() < nbytes):
        raise TypeError("the tensor has no memory of its own; if it is sharded, gather it first")
    if tensor.device.type == "cuda":
        # The library follows only blocking streams, and PyTorch's own are not.
        with _cuda.beside_captures(True):
            stream = torch.cuda.current_stream(tensor.device)
            if not _cuda.is_default(stream.cuda_stream):
                stream.synchronize()
    if writable and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return Memory(address, nbytes, storage, tensor.device.type == "cuda")


def _from_cuda_array(array: object, interface: dict[str, Any], writable: bool) -> Memory:
    address, read_only = interface["data"]
    shape, kind = interface["shape"], interface["typestr"][1]
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask; use its data")
    _check(contiguous=True, read_only=writable and read_only, objects=kind == "O")
    itemsize = int(interface["typestr"][2:].partition("[")[0]) * (4 if kind == "U" else 1)
    _check(contiguous=_in_c_order(shape, interface.get("strides"), itemsize))
    if interface.get("stream") is not None:
        _cuda.wait_for(interface["stream"])
    return Memory(address or 0, math.prod(shape) * itemsize, array, True)


def _from_dlpack(array: object, writable: bool) -> Memory:
    export = _dlpack.export(array)
    _check(
        contiguous=_in_c_order(export.shape, export.strides, 1),
        read_only=writable and export.read_only,
    )
    return Memory(export.address, export.nbytes, (export.capsule, array), export.on_device)


def borrow(value: Any, *, writable: bool) -> Memory:
    """The memory of `value`, once its owner's work on it is done or ordered before ours."""
    if is_tensor(value):
        return _from_tensor(value, writable)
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
        return _from_cuda_array(value, interface, writable)
    if has_dlpack:
        return _from_dlpack(value, writable)
    raise TypeError(
        f"{type(value).__name__} has no buffer protocol, DLPack or __cuda_array_interface__"
    )
