"""An open file."""

import contextlib
import ctypes
import errno
import importlib.util
import io
import itertools
import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from . import _lib, _strided
from ._buffers import Loan, iovecs, place, size_of
from ._cuda import beside_captures
from ._errors import RowIndexError
from ._indices import take_indices
from ._lib import check, lib
from ._memory import Memory, borrow, is_tensor

StrPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_MODES = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "w+": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "x+": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}


def _in_range(name: str, value: int, least: int = 0, bits: int = 63) -> int:
    """ctypes would drop the high bits in silence."""
    value = operator.index(value)
    if not least <= value < 1 << bits:
        raise OSError(errno.EINVAL, f"{name} is {value}, but must be from {least} to 2**{bits} - 1")
    return value


def open_flags(require_direct: bool, verify: bool = True, ordered: bool = True) -> int:
    flags = _lib.REQUIRE_DIRECT if require_direct else 0
    return flags | (0 if verify else _lib.NO_VERIFY) | (0 if ordered else _lib.UNORDERED)


def _new_rows(indices: Any, shape: tuple[int, ...]) -> Any:
    if is_tensor(indices):
        torch = sys.modules["torch"]
        with beside_captures(indices.is_cuda):
            return torch.empty(shape, dtype=torch.uint8, device=indices.device)
    if importlib.util.find_spec("numpy"):
        return importlib.import_module("numpy").empty(shape, "uint8")
    return bytearray(math.prod(shape))


class File(io.RawIOBase):
    """What open() returns: a binary file whose calls take memory of any kind, and an offset.

    A call that names an offset leaves the position alone, and threads may make such calls at once.
    """

    __module__ = "gpunvme"

    def __init__(
        self,
        path: StrPath | int,
        mode: str = "r",
        *,
        require_direct: bool = False,
        verify: bool = True,
        ordered: bool = True,
    ) -> None:
        # These two change only by append() and pop(), so no lock is there for a fork to strand.
        self._handles: list[ctypes.c_void_p] = []
        self._users: list[None] = []
        self._position = 0
        self.name = path if isinstance(path, int) else os.fsdecode(path)
        self.mode = mode
        oflags = _MODES.get(mode.replace("b", "", 1)) if isinstance(mode, str) else None
        if oflags is None:
            raise ValueError(f"the mode is {mode!r}, but must be one of {', '.join(_MODES)}")
        self._access = oflags & os.O_ACCMODE
        flags = open_flags(require_direct, verify, ordered)
        handle = ctypes.c_void_p()
        if isinstance(self.name, int):
            check(lib.gnv_fdopen(_in_range("the descriptor", self.name, -1, 31), flags, handle))
        elif "\0" in self.name:
            raise ValueError("the path has a null byte in it")
        else:
            check(lib.gnv_open(os.fsencode(self.name), oflags, flags, handle), self.name)
        self._handles.append(handle)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"path={self.path_name}"
        return f"<gpunvme.File name={self.name!r} mode={self.mode!r} {state}>"

    def __reduce__(self) -> NoReturn:
        """A copy would share the handle, and close it when it died."""
        raise TypeError(f"{self.name}: an open file cannot be copied or pickled; open it again")

    def _release_if_idle(self) -> None:
        if self.closed and not self._users:
            with contextlib.suppress(IndexError):
                lib.gnv_close(self._handles.pop())

    @contextlib.contextmanager
    def _use(self, barred_access: int | None = None) -> Iterator[ctypes.c_void_p]:
        self._users.append(None)
        try:
            if self.closed:
                raise ValueError("I/O operation on closed file")
            if self._access == barred_access:
                purpose = "reading" if barred_access == os.O_WRONLY else "writing"
                raise io.UnsupportedOperation(errno.EBADF, f"the file is not open for {purpose}")
            yield self._handles[0]
        finally:
            self._users.pop()
            self._release_if_idle()

    def _use_to(self, direction: int) -> contextlib.AbstractContextManager[ctypes.c_void_p]:
        return self._use(os.O_WRONLY if direction == _lib.READ else os.O_RDONLY)

    def close(self) -> None:
        """Calls that other threads have begun run to their end."""
        super().close()
        self._release_if_idle()

    def readable(self) -> bool:
        return self._access != os.O_WRONLY

    def writable(self) -> bool:
        return self._access != os.O_RDONLY

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence is {whence}, but must be 0, 1 or 2")
        with self._use():
            base = self.size if whence == os.SEEK_END else self._position if whence else 0
            self._position = _in_range("the position", base + offset)
        return self._position

    @property
    def size(self) -> int:
        """The size now, in bytes."""
        with self._use() as handle:
            return check(lib.gnv_size(handle), self.name)

    @property
    def path_name(self) -> str:
        """`direct`, `relay`, `proxy` or `local`."""
        with self._use() as handle:
            return os.fsdecode(lib.gnv_path_name(handle))

    @property
    def path_reason(self) -> str:
        """Why the path is not a better one, and the fix."""
        with self._use() as handle:
            return os.fsdecode(lib.gnv_path_reason(handle))

    def _start(self, offset: int | None) -> int:
        return self._position if offset is None else _in_range("offset", offset)

    def readinto(self, buffer: Any, offset: int | None = None) -> int:
        """Fills a buffer, or a list of them. The count of bytes is short only at the file's end."""
        with Loan(writable=True) as loan, self._use(os.O_WRONLY) as handle:
            iov = iovecs(loan.spans(buffer))
            count = check(lib.gnv_preadv(handle, iov, len(iov), self._start(offset)), self.name)
        if offset is None:
            self._position += count
        return count

    def read(self, size: int | None = -1, offset: int | None = None) -> bytes:
        """Up to `size` bytes, or by default all that are left."""
        left = max(self.size - self._start(offset), 0)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        return bytes(memoryview(buffer)[: self.readinto(buffer, offset)])

    def readall(self) -> bytes:
        return self.read()

    def write(self, buffer: Any, offset: int | None = None) -> int:
        """Writes all of a buffer, or of a list, and returns the count, or raises OSError."""
        with Loan(writable=False) as loan:
            spans = loan.spans(buffer)
            self._write_all(
                [Memory(*part[:2], loan) for part in place(spans, 0)], self._start(offset)
            )
        count = size_of(spans)
        if offset is None:
            self._position += count
        return count

    def _write_all(self, pieces: Sequence[Memory], offset: int) -> None:
        """A short write hides its error, which the attempt at the rest then gives."""
        with self._use(os.O_RDONLY) as handle:
            left = [(piece.address, piece.nbytes) for piece in pieces if piece.nbytes]
            while left:
                iov = (_lib.Iovec * len(left))(*itertools.starmap(_lib.Iovec, left))
                done = check(lib.gnv_pwritev(handle, iov, len(left), offset), self.name)
                offset += done
                rest = []
                for address, nbytes in left:
                    if done < nbytes:
                        rest.append((address + done, nbytes - done))
                    done = max(done - nbytes, 0)
                left = rest

    def read_ranges(self, ranges: Iterable[tuple[Any, int]]) -> list[int]:
        """As readinto() for each (buffer, offset), with all of them in flight together."""
        with Loan(writable=True) as loan:
            lists = [place(loan.spans(buffer), _in_range("offset", at)) for buffer, at in ranges]
            counts = iter(self._count_ranges(list(itertools.chain.from_iterable(lists))))
        return [sum(itertools.islice(counts, len(parts))) for parts in lists]

    def _count_ranges(self, ranges: Sequence[tuple[int, int, int]]) -> list[int]:
        listed = (_lib.Range * len(ranges))(*itertools.starmap(_lib.Range, ranges))
        with self._use(os.O_WRONLY) as handle:
            check(lib.gnv_pread_ranges(handle, listed, len(ranges)), self.name)
        return [entry.result for entry in listed]

    def _read_ranges(self, ranges: Sequence[tuple[int, int, int]]) -> bool:
        """Reads each (address, nbytes, offset), and returns whether the file had them all."""
        return self._count_ranges(ranges) == [nbytes for _, nbytes, _ in ranges]

    def fsync(self) -> None:
        """Makes durable every write that has returned."""
        with self._use() as handle:
            check(lib.gnv_fsync(handle), self.name)

    def gather(
        self,
        indices: Any,
        row_bytes: int,
        out: Any = None,
        *,
        offset: int = 0,
        stride: int | None = None,
        nrows: int | None = None,
    ) -> Any:
        """Reads the rows of a table that starts at `offset` into `out`, and returns that.

        By default `out` is new, of uint8, and shaped like the indices with one more axis.
        """
        taken = take_indices(indices)
        row_bytes = _in_range("row_bytes", row_bytes, 1)
        if out is None:
            out = _new_rows(indices, (*taken.shape, row_bytes))
        rows = _lib.Rows(
            size=ctypes.sizeof(_lib.Rows),
            index_bytes=taken.itemsize,
            indices=taken.memory.address,
            row_bytes=row_bytes,
            stride_bytes=row_bytes if stride is None else _in_range("stride", stride, 1),
            first_off=_in_range("offset", offset),
            nrows=_in_range("nrows", nrows or 0),
        )
        with _strided.filling(out) as pieces:
            if len(pieces) > 1:
                raise ValueError("on a GPU, out must be contiguous, or be PyTorch's or CuPy's")
            rows.dst, rows.nindices = pieces[0].address, taken.count_for(pieces[0], row_bytes)
            if rows.nindices and nrows == 0:  # to the library, 0 means all
                raise RowIndexError(errno.ERANGE, "the table has no rows", self.name)
            with self._use(os.O_WRONLY) as handle:
                _lib.check_rows(lib.gnv_gather(handle, rows), self.name)
        return out

    def _report(self, function: Any, report: _lib.Report) -> dict[str, int]:
        with self._use() as handle:
            check(function(handle, report), self.name)
        return report.as_dict()

    def stats(self) -> dict[str, int]:
        """The counters of `struct gnv_stats`, for the calls on this file."""
        return self._report(lib.gnv_get_stats, _lib.Stats())

    def volume_stats(self) -> dict[str, int]:
        """The counters of `struct gnv_volume_stats`, from the daemon."""
        return self._report(lib.gnv_get_volume_stats, _lib.VolumeStats())

    def settings(self) -> dict[str, int]:
        """What the environment set when the file was opened."""
        return self._report(lib.gnv_get_settings, _lib.Settings())

    def _alloc(self, nbytes: int, kind: int, wrap: Callable[[int], Any]) -> Any:
        nbytes, pointer = _in_range("nbytes", nbytes, 1), ctypes.c_void_p()
        with self._use() as handle:
            check(lib.gnv_mem_alloc(handle, nbytes, kind, pointer))
        memory = wrap(pointer.value or 0)
        weakref.finalize(memory, _free, pointer, os.getpid()).atexit = False
        return memory

    def alloc(self, nbytes: int) -> memoryview:
        """Host memory that this volume's files use with no copy. A forked child lacks it."""
        memory = self._alloc(
            nbytes, _lib.MEMORY_HOST, lambda at: (ctypes.c_ubyte * nbytes).from_address(at)
        )
        return memoryview(memory).cast("B")

    def alloc_device(self, nbytes: int) -> Any:
        """The same on the current GPU: bytes, for torch.as_tensor() or cupy.asarray()."""
        return self._alloc(nbytes, _lib.MEMORY_DEVICE, lambda at: _DeviceBytes(at, nbytes))

    def register(self, buffer: Any) -> contextlib.AbstractContextManager[None]:
        """Within the `with` block, SSDs reach this device memory with no copy, if they can."""
        return self._register(borrow(buffer, writable=False))

    @contextlib.contextmanager
    def _register(self, memory: Memory) -> Iterator[None]:
        with self._use() as handle:
            check(lib.gnv_mem_register(handle, memory.address, memory.nbytes))
        try:
            yield
        finally:
            lib.gnv_mem_free(memory.address)


class _DeviceBytes:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def device_pointer(buffer: Any) -> int:
    """The address by which kernels of the current GPU reach memory from File.alloc()."""
    memory, pointer = borrow(buffer, writable=False), ctypes.c_void_p()
    check(lib.gnv_mem_device_pointer(memory.address, pointer))
    return pointer.value or 0


def _free(pointer: ctypes.c_void_p, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # in a child, another buffer may be at that address
        lib.gnv_mem_free(pointer)


def open(
    path: StrPath | int,
    mode: str = "r",
    *,
    require_direct: bool = False,
    verify: bool = True,
    ordered: bool = True,
) -> File:
    """Opens a regular file on any file system, by its path or by a descriptor that stays yours.

    `mode` is r, r+, w, w+, x or x+, and always binary. With `require_direct`, any slower path is
    an OSError that gives the reason. `verify=False` skips the checksums, and with
    `ordered=False` calls on device memory do not wait for the default stream.
    """
    return File(path, mode, require_direct=require_direct, verify=verify, ordered=ordered)
