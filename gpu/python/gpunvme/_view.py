"""Views, for kernels that CuPy or Numba compile."""

import ctypes
import errno
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from . import _cuda, _lib
from ._file import File, _in_range
from ._frameworks import NumPy
from ._lib import check, lib


def get_include() -> str:
    """The folder that has gpunvme_device.cuh, for a compiler's -I."""
    package = Path(__file__).resolve().parent
    bundled = package / "include"
    return str(bundled if bundled.exists() else package.parents[2] / "include")


class View:
    """A snapshot of files for the kernels of the current GPU, or a range that they write.

    Leaving a `with` block puts the view, or after an exception discards it.
    """

    __module__ = "gpunvme"

    def __init__(
        self,
        files: File | Sequence[File],
        *,
        read: tuple[int, int] | None = None,
        write: tuple[int, int] | None = None,
        cache_bytes: int = 0,
        stream: Any = None,
    ) -> None:
        """`read` or `write` is the offset and the length of a range. Putting the view waits for
        `stream`, and by default for all the GPU's work."""
        self._held: list[_lib.View] = []  # pop() hands it to one thread
        self._pid = os.getpid()
        self._stream = stream if stream is None else _cuda.stream_handle(stream)
        files = [files] if isinstance(files, File) else list(files)
        if (read and write) or ((read or write) and len(files) != 1):
            raise ValueError("a view of a range is of one file, and either reads or writes")
        view, options = _lib.View(), _lib.ViewOptions(ctypes.sizeof(_lib.ViewOptions))
        options.cache_bytes = _in_range("cache_bytes", cache_bytes)
        with ExitStack() as uses:
            handles = [uses.enter_context(file._use()) for file in files]
            if span := read or write:
                span = _in_range("the offset", span[0]), _in_range("the length", span[1])
                get = lib.gnv_view_get_range if read else lib.gnv_view_get_writable
                check(get(handles[0], *span, options, view), files[0].name)
            else:
                array = (ctypes.c_void_p * len(handles))(*handles)
                check(lib.gnv_view_get_many(array, len(handles), options, view))
        self._context = _cuda.current_context()
        self.size: int = view.size
        self.path_name: str = lib.gnv_view_path_name(view).decode()
        self.path_reason = os.fsdecode(lib.gnv_view_path_reason(view))
        self._held.append(view)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a view cannot be copied or pickled; take another")

    def __enter__(self) -> "View":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._end(lib.gnv_view_discard if kind else lib.gnv_view_put)

    def __del__(self) -> None:
        if getattr(self, "_held", None) and self._pid == os.getpid():
            warnings.warn("a gpunvme.View was never put", ResourceWarning, stacklevel=1)
            self.discard()

    def _view(self) -> _lib.View:
        if not self._held:
            raise ValueError("the view has been put")
        return self._held[0]

    def stats(self) -> dict[str, int]:
        """The counters of `struct gnv_stats`, for what its kernels have done so far."""
        stats = _lib.Stats()
        check(lib.gnv_view_get_stats(self._view(), stats))
        return stats.as_dict()

    @property
    def words(self) -> tuple[Any, ...]:
        """The argument for a Numba kernel, which hands it to the calls of gpunvme.numba."""
        view, uint64 = self._view(), NumPy().module.uint64
        return uint64(view.size), uint64(view.state), uint64(view.owner)

    @property
    def arg(self) -> Any:
        """The argument for a CuPy kernel's parameter of type gnv_view."""
        return NumPy().module.array([self.words], "u8,u8,u8")

    def _end(self, function: Any) -> None:
        if self._held and self._stream is None:
            _cuda.wait_for_context(self._context)
        try:
            view = self._held.pop()
        except IndexError:
            return
        result = function(view, self._stream)
        if result == -errno.EBUSY:  # a capture is in the way, and the view is still held
            self._held.append(view)
        check(result)

    def put(self) -> None:
        """Waits, and raises the first error of any thread. If there was none, what the kernels
        wrote becomes part of the file."""
        self._end(lib.gnv_view_put)

    def discard(self) -> None:
        """The same, but on a volume what they wrote is dropped."""
        self._end(lib.gnv_view_discard)
