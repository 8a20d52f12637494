"""Device calls for Numba-CUDA kernels. Their `view` is a gpunvme.View's `words`.

As in gpunvme_device.cuh, each returns a count of bytes or -errno, and putting the view raises the
first error of any thread.
"""

from collections.abc import Callable
from typing import Any

from numba import cuda
from numba.cuda import types
from numba.cuda.extending import overload

from ._view import get_include

__all__ = ["read", "write"]

_SOURCE = """
#include "{include}/gpunvme_device.cuh"

extern "C" __device__ int gnv_numba_{call}(int64_t *result, const gnv_file_state *state,
                                           uint64_t file, void *buf, uint64_t n, int64_t off)
{{
    gnv_view view = {{ 0, state, nullptr }};

    *result = gnv_{call}(file ? gnv_view_file(view, file) : view, buf, n, off);
    return 0;
}}
"""


def read(view: Any, out: Any, offset: int, file: int = 0) -> int:
    """Fills the contiguous array `out` from `offset` in one of the view's files."""
    raise TypeError("gpunvme.numba.read() is for kernels; on the host use File.readinto()")


def write(view: Any, source: Any, offset: int, file: int = 0) -> int:
    """Writes the contiguous array `source` at `offset`. Each end is a multiple of 4096, or an end
    of the view's range."""
    raise TypeError("gpunvme.numba.write() is for kernels; on the host use File.write()")


def _bind(function: Callable[..., int]) -> None:
    name, word = function.__name__, types.uint64
    call = cuda.declare_device(
        f"gnv_numba_{name}",
        types.int64(word, word, word, word, types.int64),
        link=cuda.CUSource(_SOURCE.format(include=get_include(), call=name), f"gnv_{name}.cu"),
    )

    def choose(view: Any, array: Any, offset: Any, file: Any = 0) -> Any:
        if not isinstance(array, types.Array) or array.layout != "C":
            raise cuda.core.errors.TypingError(f"{name}() needs a contiguous array, not {array}")
        return lambda view, array, offset, file=0: call(
            view[1], file, array.ctypes.data, array.nbytes, offset
        )

    overload(function, target="cuda", strict=False)(choose)


_bind(read)
_bind(write)
