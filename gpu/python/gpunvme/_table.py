"""An array that stays in its files, and is read and written by rows."""

import contextlib
import ctypes
import errno
import math
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _lib
from ._cuda import beside_captures
from ._file import File, _in_range
from ._frameworks import Framework, NumPy, dtype_name
from ._indices import Indices, take_indices, take_key
from ._lib import lib
from ._memory import Memory, borrow, is_tensor
from ._npy import swap_words
from ._strided import filling


class Part(NamedTuple):
    file: File
    offset: int
    nrows: int


class Contents(NamedTuple):
    """Where a table's rows are, and what they hold."""

    parts: Sequence[Part]
    dtype: Any  # the framework's
    row_shape: tuple[int, ...]
    swap_bytes: int = 0  # the width of the words whose bytes are to be reversed


class _Handle(ctypes.c_void_p):
    """A gnv_table. Each call holds a reference, so closing the table lets calls finish."""


def _destroy(address: int | None, name: object) -> None:
    if lib.gnv_table_destroy(address):
        warnings.warn(f"{name}: {_lib.last_error()}", RuntimeWarning, stacklevel=1)


def _create(parts: Sequence[Part], row_bytes: int, cache_bytes: int) -> _Handle:
    handle, array = _Handle(), (_lib.TablePart * len(parts))()
    layout = _lib.TableLayout(ctypes.sizeof(_lib.TableLayout), 0, array, len(parts))
    layout.row_bytes, layout.cache_bytes = row_bytes, _in_range("cache_bytes", cache_bytes)
    with contextlib.ExitStack() as uses:
        for i, part in enumerate(parts):
            array[i] = _lib.TablePart(uses.enter_context(part.file._use()), part.offset, part.nrows)
        _lib.check(lib.gnv_table_create(layout, ctypes.byref(handle)), parts[0].file.name)
    weakref.finalize(handle, _destroy, handle.value, parts[0].file.name).atexit = False
    return handle


def _reopen(opener: Callable[[], "Table"], shape: tuple[int, ...], dtype: str) -> "Table":
    table = opener()
    if (table.shape, dtype_name(table.dtype)) != (shape, dtype):
        table.close()
        raise ValueError(f"{table.file.name}: it was {dtype} {shape} when pickled, but has changed")
    return table


class Table:
    """What open_table() returns: an array that stays in its files, and is indexed by rows."""

    __module__ = "gpunvme"

    def __init__(
        self,
        contents: Contents,
        framework: Framework,
        cache_bytes: int,
        opener: Callable[[], "Table"] | None,
    ) -> None:
        self.files = list(dict.fromkeys(part.file for part in contents.parts))
        self.file = self.files[0]
        self.shape = (sum(part.nrows for part in contents.parts), *contents.row_shape)
        self.dtype = contents.dtype
        self._framework, self._swap_bytes, self._opener = framework, contents.swap_bytes, opener
        self._row_bytes: int = math.prod(contents.row_shape) * self.dtype.itemsize
        self._gpus: dict[Any, int] = {}  # that have had lookups, and in which process
        # Rows of no bytes never reach the library.
        parts = contents.parts if self._row_bytes else [Part(self.file, 0, 0)]
        self._handle: _Handle | None = _create(parts, self._row_bytes or 1, cache_bytes)

    def __repr__(self) -> str:
        return f"<gpunvme.Table {dtype_name(self.dtype)} {self.shape} in {self.file.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the files again, by their names, and has a cache of its own."""
        if self._opener is None:
            raise TypeError("a table that was opened by a descriptor cannot be copied or pickled")
        return _reopen, (self._opener, self.shape, dtype_name(self.dtype))

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Like check(), it raises any error of a lookup on a GPU."""
        try:
            if self._handle:
                self.check()
        finally:
            self._handle = None
            for file in self.files:
                file.close()

    def __len__(self) -> int:
        return self.shape[0]

    def _call(self, function: Any, *arguments: Any) -> None:
        handle = self._handle
        if handle is None:
            raise ValueError("I/O operation on closed file")
        _lib.check_rows(function(handle, *arguments), self.file.name)

    def _move(self, function: Any, indices: Indices, memory: Memory) -> None:
        count = indices.count_for(memory, self._row_bytes)
        count = count if self._row_bytes else 0
        self._call(function, indices.memory.address, indices.itemsize, count, memory.address)

    def _read(self, indices: Indices, out: Any) -> Any:
        if out is None:
            out = self._framework.empty(self.dtype, (*indices.shape, *self.shape[1:]))
        elif hasattr(out, "dtype") and dtype_name(out.dtype) != dtype_name(self.dtype):
            raise TypeError(f"the table is {self.dtype}, but out is {out.dtype}")
        if self._swap_bytes > 1 and not is_tensor(out):
            raise TypeError("the table is big-endian, so out must be a PyTorch tensor")
        with filling(out) as pieces:
            if len(pieces) > 1:
                raise ValueError("out is strided, so it must be a NumPy array or a PyTorch tensor")
            self._move(lib.gnv_table_read, indices, pieces[0])
        return swap_words(out, self._swap_bytes)

    def gather(self, indices: Any, out: Any = None) -> Any:
        """Reads the rows at `indices`, none of them negative, into `out` or a new array."""
        return self._read(take_indices(indices), out)

    def __getitem__(self, key: Any) -> Any:
        """As in NumPy, for an integer, a slice, a mask, or a list or array of integers."""
        rows = self._read(take_key(key, len(self)), None)
        return rows[()] if isinstance(key, int) else rows

    def _as_stored(self, rows: Any, shape: tuple[int, ...]) -> Any:
        """Converts and broadcasts, as an assignment does, into contiguous host memory."""
        module = self._framework.module
        if is_tensor(rows):
            with beside_captures(rows.is_cuda):
                rows = rows.detach().cpu().resolve_conj().resolve_neg()
        if not isinstance(self._framework, NumPy):
            rows = module.as_tensor(rows, dtype=self.dtype, device="cpu").broadcast_to(shape)
            rows = rows.contiguous()
            return swap_words(rows.clone(), self._swap_bytes) if self._swap_bytes > 1 else rows
        if is_tensor(rows):  # PyTorch gives NumPy no bfloat16 or float8
            rows = (
                rows.float() if rows.is_floating_point() and rows.itemsize < 4 else rows
            ).numpy()
        return module.require(
            module.broadcast_to(module.asarray(rows, self.dtype), shape), None, "C"
        )

    def __setitem__(self, key: Any, rows: Any) -> None:
        """As in NumPy. On a volume, the rows of each file change in one step."""
        if not self.file.writable():
            raise OSError(errno.EBADF, "the table is read-only; open it with mode='r+'")
        indices = take_key(key, len(self))
        rows = self._as_stored(rows, (*indices.shape, *self.shape[1:]))
        self._wait()  # earlier lookups get the old rows
        self._move(lib.gnv_table_write, indices, borrow(rows, writable=False))

    def fsync(self) -> None:
        """Makes durable every update that has returned."""
        for file in self.files:
            file.fsync()

    def _enqueue(self, ids: Any, out: Any) -> None:
        """For contiguous CUDA tensors, on PyTorch's current stream."""
        if not ids.numel() or not self._row_bytes:  # `out` has no address to tell its GPU by
            return self.check(wait=False)
        stream = sys.modules["torch"].cuda.current_stream(ids.device).cuda_stream
        self._gpus[ids.device] = os.getpid()
        indices = ids.data_ptr(), ids.element_size(), ids.numel()
        self._call(lib.gnv_table_enqueue, *indices, out.data_ptr(), stream)

    def _wait(self) -> None:
        for device, pid in list(self._gpus.items()):
            if pid == os.getpid():
                with beside_captures(True):
                    sys.modules["torch"].cuda.current_stream(device).synchronize()

    def check(self, wait: bool = True) -> None:
        """Raises any error that a lookup on a GPU has met. It first waits for PyTorch's current
        stream; with `wait=False` it costs next to nothing, and covers the lookups that have run."""
        if wait:
            self._wait()
        self._call(lib.gnv_table_check)

    def stats(self) -> dict[str, int]:
        """The counters of `struct gnv_table_stats`."""
        stats = _lib.TableStats()
        self._call(lib.gnv_table_get_stats, stats)
        return stats.as_dict()
