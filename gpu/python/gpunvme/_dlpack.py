"""Reads a DLPack capsule. It is never marked as used, so its own destructor frees the export."""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_LEGACY_STREAM = 1
_READ_ONLY, _IS_COPIED, _SUBBYTE_PADDED = 1, 2, 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    capsule: object
    address: int
    nbytes: int
    shape: list[int]
    strides: list[int] | None  # in elements
    bits: int  # of an element
    read_only: bool
    on_device: bool


def _open_capsule(capsule: object) -> tuple[_Tensor, int]:
    if _name_of(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer_of(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"the array speaks DLPack {managed.major}, and gpunvme only DLPack 1")
    return managed.tensor, managed.flags


def export(array: Any) -> Export:
    """The producer puts its work before the legacy stream, which the library follows."""
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise TypeError(f"DLPack device type {device_type} is neither the CPU nor a CUDA device")
    on_device = device_type in (_CUDA, _CUDA_MANAGED)
    stream = _LEGACY_STREAM if on_device else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # from before DLPack 1
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open_capsule(capsule)
    shape = tensor.shape[: tensor.ndim]
    bits = tensor.bits * tensor.lanes
    if flags & _SUBBYTE_PADDED:
        bits += -bits % 8
    return Export(
        capsule,
        (tensor.data or 0) + tensor.byte_offset,
        (math.prod(shape) * bits + 7) // 8,
        shape,
        tensor.strides[: tensor.ndim] if tensor.strides else None,
        bits,
        bool(flags & (_READ_ONLY | _IS_COPIED)),
        on_device,
    )
