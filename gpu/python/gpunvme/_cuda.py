"""The package's own use of the CUDA driver."""

import contextlib
import ctypes
import errno
import functools
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

_CAPTURE_RELAXED = 2
_THREAD_STREAM = 2
_EVENT_SLEEPS_UNTIMED = 3
_NOT_READY = 600


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def _exempt() -> Iterator[None]:
    exchange, mode = _driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_CAPTURE_RELAXED)
    failed = exchange(ctypes.byref(mode))  # before cuInit(), when there can be no capture
    try:
        yield
    finally:
        if not failed:
            exchange(ctypes.byref(mode))


def beside_captures(on_device: bool) -> contextlib.AbstractContextManager[None]:
    """Lets a framework allocate or wait without spoiling a graph that another thread captures."""
    return _exempt() if on_device else contextlib.nullcontext()


def is_default(stream: int) -> bool:
    """The library waits for the default streams itself, in the memory's own context."""
    return stream <= _THREAD_STREAM


def wait_for(stream: int) -> None:
    if is_default(stream):
        return
    with _exempt():
        result = _driver().cuStreamSynchronize(ctypes.c_void_p(stream))
    if result:
        raise OSError(errno.EIO, f"cannot wait for the array's stream: CUDA error {result}")


def stream_handle(stream: Any) -> int:
    """Of PyTorch's stream, CuPy's or any with __cuda_stream__; or the handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not hasattr(stream, "__index__") or not 0 <= operator.index(stream) < 1 << 64:
        raise TypeError(f"{stream!r} is not a CUDA stream; the default stream is 0")
    return operator.index(stream)


def _call(name: str, *arguments: object) -> bool:
    """False if it is not ready."""
    with _exempt():
        result = getattr(_driver(), name)(*arguments)
    if result not in (0, _NOT_READY):
        raise OSError(errno.EIO, f"{name}: CUDA error {result}")
    return not result


def _destroy_event(event: ctypes.c_void_p, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        _driver().cuEventDestroy_v2(event)


class Event:
    """Marks the work that is on a stream now."""

    def __init__(self, stream: int) -> None:
        self._handle, context = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
        _call("cuCtxPushCurrent_v2", context)
        try:
            _call("cuEventCreate", ctypes.byref(self._handle), _EVENT_SLEEPS_UNTIMED)
            weakref.finalize(self, _destroy_event, self._handle, os.getpid()).atexit = False
            _call("cuEventRecord", self._handle, ctypes.c_void_p(stream))
        finally:
            _driver().cuCtxPopCurrent_v2(ctypes.byref(context))

    def has_happened(self) -> bool:
        return _call("cuEventQuery", self._handle)

    def wait(self) -> None:
        _call("cuEventSynchronize", self._handle)


def current_context() -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    return context


def wait_for_context(context: ctypes.c_void_p) -> None:
    """A failure lasts, so the library's next call in that context reports it."""
    if not _driver().cuCtxPushCurrent_v2(context):
        _driver().cuCtxSynchronize()
        _driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
