"""Many ranges of many files in one call, at once or in order on a CUDA stream."""

import array
import collections
import contextlib
import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from . import _cuda, _lib
from ._batch import Segment
from ._buffers import Loan, place
from ._file import File, _in_range
from ._lib import check, lib

Results = dict[File, Any]  # a count of bytes; or with return_exceptions, that or an OSError


class ScatterList:
    """A struct gnv_scatter_list."""

    def __init__(self, direction: int) -> None:
        self.direction = direction
        self.files: dict[File, int] = {}
        self._words = array.array("Q")  # four for each struct gnv_segment

    def add(self, file: File, ranges: Iterable[Sequence[int]]) -> None:
        """Each range is (address, nbytes, offset)."""
        index = self.files.setdefault(file, len(self.files))
        for address, nbytes, offset in ranges:
            self._words.extend((index, offset, nbytes, address))

    def call(self, function: Any, *arguments: object) -> Any:
        """Returns the place of the results."""
        results = (ctypes.c_ssize_t * len(self.files))(*[_lib.UNSET] * len(self.files))
        with contextlib.ExitStack() as uses:
            handles = [uses.enter_context(file._use_to(self.direction)) for file in self.files]
            listed = _lib.ScatterList(
                size=ctypes.sizeof(_lib.ScatterList),
                direction=self.direction,
                files=(ctypes.c_void_p * len(handles))(*handles),
                nfiles=len(handles),
                segments=self._words.buffer_info()[0],
                nsegments=len(self._words) // 4,
                results=results,
            )
            result = function(listed, *arguments)
        if result < 0 and (arguments or _lib.UNSET in results):  # the whole list was refused
            check(result)
        return results


def _list(segments: Iterable[Segment], direction: int, loan: Loan) -> ScatterList:
    listed = ScatterList(direction)
    for file, buffer, offset in segments:
        listed.add(file, place(loan.spans(buffer), _in_range("offset", offset)))
    return listed


def _scatter(segments: Iterable[Segment], direction: int, return_exceptions: bool) -> Results:
    with Loan(writable=direction == _lib.READ) as loan:
        listed = _list(segments, direction, loan)
        results = listed.call(lib.gnv_scatter)
        names = [file.name for file in listed.files]
        outcomes = _lib.outcomes(results, names, _lib.last_error())
    return _lib.deliver(listed.files, outcomes, return_exceptions)


def read_scatter(segments: Iterable[Segment], *, return_exceptions: bool = False) -> Results:
    """Reads each (file, buffer, offset), and returns the count of bytes for each file.

    One file's failure stops no other. It is raised, or with `return_exceptions` is its result.
    """
    return _scatter(segments, _lib.READ, return_exceptions)


def write_scatter(segments: Iterable[Segment], *, return_exceptions: bool = False) -> Results:
    """The same for writes. On a volume, each file takes all its segments in one step, or none."""
    return _scatter(segments, _lib.WRITE, return_exceptions)


class Transfer:
    """A read or a write on a stream. Its buffers are held until it ends, even if it is dropped."""

    __module__ = "gpunvme"

    def __init__(self, files: Iterable[File], results: Any, stream: int, held: object) -> None:
        self._files, self._results, self._held = list(files), results, held
        self._end: _cuda.Event | None = None
        for _ in range(min(len(_running), 4)):  # lets go of a few that have ended
            with contextlib.suppress(IndexError):
                if not (other := _running.popleft())._has_ended():
                    _running.append(other)
        _running.append(self)
        self._end = _cuda.Event(stream)

    def _has_ended(self) -> bool:
        """After an error of CUDA's nobody can say that the memory is out of use."""
        try:
            return self.done()
        except OSError:
            return False

    def done(self) -> bool:
        """Whether the stream has passed it."""
        if self._held is not None and self._end and self._end.has_happened():
            self._held = None
        return self._held is None

    def result(self, *, return_exceptions: bool = False) -> Results:
        """Waits, and then returns or raises as read_scatter() does."""
        if self._held is not None and self._end:
            self._end.wait()
            self._held = None
        outcomes = _lib.outcomes(self._results, [file.name for file in self._files])
        return _lib.deliver(self._files, outcomes, return_exceptions)


_running: collections.deque[Transfer] = collections.deque()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_running))  # streams run on while Python shuts down


def enqueue(listed: ScatterList, stream: Any, held: object = ()) -> Transfer:
    handle = _cuda.stream_handle(stream)
    return Transfer(listed.files, listed.call(lib.gnv_stream_scatter, handle), handle, held)


def _enqueue_late(segment: tuple[File, Any, Any], direction: int, stream: Any) -> Transfer:
    file, buffer, offset = segment
    loan = Loan(writable=direction == _lib.READ, on_stream=True)
    handle = _cuda.stream_handle(stream)
    if len(spans := loan.spans(buffer)) != 2:
        raise ValueError("with an offset that is read later, the buffer must be contiguous")
    nbytes, results = ctypes.c_size_t(spans[1]), (ctypes.c_ssize_t * 1)(_lib.UNSET)
    with file._use_to(direction) as opened:
        io = _lib.StreamIo(ctypes.sizeof(_lib.StreamIo), direction, opened, spans[0])
        io.n, io.off, io.result = ctypes.pointer(nbytes), ctypes.pointer(offset), results
        check(lib.gnv_stream_enqueue(io, handle), file.name)
    return Transfer([file], results, handle, (loan, nbytes, offset))


def _enqueue(segments: list[Segment], direction: int, stream: Any) -> Transfer:
    if len(segments) == 1 and isinstance(segments[0][2], ctypes.c_int64):
        return _enqueue_late(segments[0], direction, stream)
    loan = Loan(writable=direction == _lib.READ, on_stream=True)
    return enqueue(_list(segments, direction, loan), stream, loan)


def stream_read(segments: Iterable[Segment], stream: Any) -> Transfer:
    """As read_scatter(), by one kernel, when `stream` gets there. It waits for nothing.

    The offset of a lone segment may be a ctypes.c_int64, whose value is then read at that time.
    """
    return _enqueue(list(segments), _lib.READ, stream)


def stream_write(segments: Iterable[Segment], stream: Any) -> Transfer:
    """The same for writes."""
    return _enqueue(list(segments), _lib.WRITE, stream)
