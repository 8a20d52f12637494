"""The package's own use of the CUDA driver."""

import contextlib
import ctypes
import errno
import functools
from collections.abc import Iterator

_CAPTURE_RELAXED = 2
_THREAD_STREAM = 2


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
