"""Reads many arrays of one file at once, into new host memory or into memory that exists."""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ._errors import FormatError
from ._file import File
from ._frameworks import Framework
from ._memory import Memory, borrow

_BLOCK = 4096
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_WORTH_A_BLOCK = 64 << 10  # of padding, so that an array can land in place
_WORTH_REGISTERING = 4 << 20
_REGISTERED_AT_ONCE = 1 << 30  # it takes room in the GPU's BAR
_POPULATE_STEP = 16 << 20
_POPULATE_THREADS = 4
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class Stored(NamedTuple):
    """An array in a file."""

    offset: int
    nbytes: int
    dtype: Any  # the framework's
    shape: tuple[int, ...]
    align: int


def _read(file: File, ranges: Sequence[tuple[int, int, int]]) -> None:
    if not file._read_ranges(ranges):
        raise FormatError(f"{file.name}: the file was cut off while it was being read")


def _lay_out(arrays: Sequence[Stored]) -> tuple[list[int], list[tuple[int, int, int]]]:
    """Gives each array's place, and the (place, nbytes, offset) to read.

    Memory mirrors the file, so that whole blocks land in place and neighbours share one read,
    except where that would misalign an array.
    """
    places: list[int] = []
    ranges: list[tuple[int, int, int]] = []
    end, file_end = 0, -1
    for array in arrays:
        can_mirror = array.offset % array.align == 0 and array.nbytes >= _WORTH_A_BLOCK
        mirrors = (end - array.offset) % _BLOCK == 0
        if array.offset == file_end and end % array.align == 0 and (mirrors or not can_mirror):
            ranges[-1] = (ranges[-1][0], ranges[-1][1] + array.nbytes, ranges[-1][2])
        else:
            end += (array.offset - end) % _BLOCK if can_mirror else -end % _CACHE_LINE
            ranges.append((end, array.nbytes, array.offset))
        places.append(end)
        end, file_end = end + array.nbytes, array.offset + array.nbytes
    return places, ranges


class _Arena:
    """One private mapping on huge pages. It is private so that fork() treats it like the heap."""

    def __init__(self, nbytes: int) -> None:
        slack = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 0
        self._map = mmap.mmap(-1, nbytes + slack, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        mapped_at = borrow(self._map, writable=True).address
        self._start = -mapped_at % _HUGE_PAGE if slack else 0
        self.address = mapped_at + self._start
        self._nbytes = nbytes
        self._advise(mmap.MADV_HUGEPAGE, 0, nbytes)

    def _advise(self, advice: int, place: int, nbytes: int) -> None:
        """Of the whole pages in a range. A kernel may lack the advice, or the pages be locked."""
        start = place + -place % mmap.PAGESIZE
        end = place + nbytes - (place + nbytes) % mmap.PAGESIZE
        if start < end:
            with contextlib.suppress(OSError):
                self._map.madvise(advice, self._start + start, end - start)

    def _populate(self, places: range, stop: threading.Event) -> None:
        """By libc, since mmap.madvise() keeps the GIL. A kernel before 5.14 just refuses."""
        for place in places:
            if stop.is_set() or _madvise(self.address + place, _POPULATE_STEP, _POPULATE_WRITE):
                return

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Zeroing new pages can be most of the work, so other cores share it. They start from the
        end: beside the reads, both would zero the same page."""
        places = range(0, self._nbytes - _POPULATE_STEP + 1, _POPULATE_STEP)[:0:-1]
        nthreads = min(len(os.sched_getaffinity(0)) - 1, _POPULATE_THREADS, len(places))
        stop = threading.Event()
        with contextlib.ExitStack() as stack:
            for i in range(nthreads):
                args = places[i::nthreads], stop
                thread = threading.Thread(target=self._populate, args=args, name="gpunvme")
                with contextlib.suppress(RuntimeError):  # no more threads are to be had
                    thread.start()
                    stack.callback(thread.join)
            stack.callback(stop.set)
            yield
        # Or else the kernel would make huge pages of freed parts again.
        self._advise(mmap.MADV_NOHUGEPAGE, 0, self._nbytes)

    def carve(self, place: int, nbytes: int) -> object:
        """A buffer that gives its pages back when it dies. The last one takes the mapping along."""
        part = (ctypes.c_ubyte * nbytes).from_address(self.address + place)
        weakref.finalize(part, self._advise, mmap.MADV_DONTNEED, place, nbytes).atexit = False
        return part


def _load_to_host(file: File, arrays: Sequence[Stored], framework: Framework) -> list[Any]:
    places, ranges = _lay_out(arrays)
    arena = _Arena(places[-1] + arrays[-1].nbytes)
    with arena.filling():
        _read(file, [(arena.address + place, nbytes, offset) for place, nbytes, offset in ranges])
    return [
        framework.wrap(arena.carve(place, array.nbytes), array.dtype, array.shape)
        for place, array in zip(places, arrays, strict=True)
    ]


def fill(file: File, targets: Sequence[tuple[Memory, int]]) -> None:
    """Reads into each memory from its offset. SSDs get to write large device memory themselves."""
    on_ssd = file.path_name in ("direct", "relay")
    ranges: list[tuple[int, int, int]] = []
    registered_bytes = 0
    with contextlib.ExitStack() as registrations:
        for memory, offset in targets:
            if on_ssd and memory.on_device and memory.nbytes >= _WORTH_REGISTERING:
                if registered_bytes + memory.nbytes > _REGISTERED_AT_ONCE:
                    _read(file, ranges)
                    registrations.close()
                    ranges, registered_bytes = [], 0
                with contextlib.suppress(FileExistsError):  # the caller has registered it
                    registrations.enter_context(file._register(memory))
                registered_bytes += memory.nbytes
            ranges.append((memory.address, memory.nbytes, offset))
        _read(file, ranges)


def load(file: File, arrays: Sequence[Stored], framework: Framework) -> list[Any]:
    """New arrays with the contents of `arrays`, which are in the file's order."""
    if framework.on_device:
        made = [framework.empty(array.dtype, array.shape) for array in arrays]
        pairs = zip(made, arrays, strict=True)
        fill(file, [(borrow(tensor, writable=True), array.offset) for tensor, array in pairs])
        return made
    with_bytes = [array for array in arrays if array.nbytes]
    loaded = iter(_load_to_host(file, with_bytes, framework) if with_bytes else ())
    return [next(loaded) if a.nbytes else framework.empty(a.dtype, a.shape) for a in arrays]
