"""Device memory, streams and graphs of the CUDA test double, and tensors that claim to be there."""

import contextlib
import ctypes
import os
import types
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
from volume import BUILD

driver = ctypes.CDLL(BUILD / "simt/libcuda.so.1")


# The starts of simt.h's structs.
class Options(ctypes.Structure):
    _fields_ = [("seed", c_uint64), ("divergence", ctypes.c_uint), ("blocks", ctypes.c_uint)]
    _fields_ += [("rest", c_uint64 * 32)]


class Counters(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in ("calls", "launches", "copies", "host_functions")]
    _fields_ += [("in_kernels", c_uint64 * 4)]
    _fields_ += [(name, c_uint64) for name in ("allocations", "registrations", "streams")]
    _fields_ += [("rest", c_uint64 * 32)]


driver.simt_get_counters.restype = Counters


def cuda(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def enter_context(device=0):
    primary = c_void_p()
    os.environ["GNV_SIMT_KERNELS"] = str(BUILD / "tests/python/libkernels.so")
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(primary), device)
    cuda("cuCtxSetCurrent", primary)


@pytest.fixture(autouse=True)
def current_context():
    enter_context()
    yield
    set_schedule(1, 0, 32)


def set_schedule(seed, divergence, resident_blocks):
    driver.simt_set_options(byref(Options(seed, divergence, resident_blocks)))


def new_stream():
    stream = c_void_p()
    cuda("cuStreamCreate", byref(stream), 1)  # non-blocking, as PyTorch's are
    return stream


class Array:
    """An allocation, with the members of a CUDA tensor that a lookup uses."""

    is_cuda, device = True, "cuda:0"

    def __init__(self, shape, dtype):
        self.like = np.empty(shape, dtype)
        self.shape, self.size, address = self.like.shape, self.like.size, c_uint64()
        cuda("cuMemAlloc_v2", byref(address), c_size_t(max(self.like.nbytes, 1)))
        self.address = address.value

    @classmethod
    def of(cls, values):
        values = np.asarray(values)
        return cls(values.shape, values.dtype).store(values)

    def store(self, values):
        self.like[...] = values
        source = c_void_p(self.like.ctypes.data)
        cuda("cuMemcpyHtoD_v2", c_uint64(self.address), source, c_size_t(self.like.nbytes))
        cuda("cuStreamSynchronize", None)
        return self

    def fetch(self):
        values = np.empty_like(self.like)
        cuda("cuCtxSynchronize")
        target = c_void_p(values.ctypes.data)
        cuda("cuMemcpyDtoH_v2", target, c_uint64(self.address), c_size_t(values.nbytes))
        return values

    @property
    def __cuda_array_interface__(self):
        return self.like.__array_interface__ | {"data": (self.address, False)}

    def data_ptr(self):
        return self.address

    def numel(self):
        return self.size

    def element_size(self):
        return self.like.itemsize


def torch_stream(stream):
    """What torch.cuda.current_stream() gives."""
    return types.SimpleNamespace(
        cuda_stream=stream.value, synchronize=lambda: cuda("cuStreamSynchronize", stream)
    )


@contextlib.contextmanager
def capture(stream):
    """In global mode, as PyTorch does. It gives a function that replays the graph afterwards."""
    graph, runnable = c_void_p(), c_void_p()
    cuda("cuStreamBeginCapture_v2", stream, 0)
    try:
        yield lambda: cuda("cuGraphLaunch", runnable, stream)
    finally:
        cuda("cuStreamEndCapture", stream, byref(graph))
    cuda("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
    cuda("cuGraphDestroy", graph)
