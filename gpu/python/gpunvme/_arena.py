"""Makes the arrays that a load fills. On the host they lie in one mapping, as in the file."""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ._frameworks import Framework
from ._memory import borrow

_BLOCK = 4096
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_WORTH_A_BLOCK = 64 << 10  # of padding, so that an array can land in place
_POPULATE_STEP = 16 << 20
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


def _lay_out(arrays: Sequence[Stored]) -> list[int]:
    """Gives each array's place.

    Memory mirrors the file, so that whole blocks land in place and neighbours share one read,
    except where that would misalign an array.
    """
    places: list[int] = []
    end, file_end = 0, -1
    for array in arrays:
        can_mirror = array.offset % array.align == 0 and array.nbytes >= _WORTH_A_BLOCK
        if can_mirror:
            end += (array.offset - end) % _BLOCK
        elif array.offset != file_end or end % array.align:
            end += -end % _CACHE_LINE
        places.append(end)
        end, file_end = end + array.nbytes, array.offset + array.nbytes
    return places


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
        """Zeroing new pages is most of a reader's work, so a thread helps. It starts from the end:
        beside the reads, both would zero the same page."""
        places = range(0, self._nbytes - _POPULATE_STEP + 1, _POPULATE_STEP)[:0:-1]
        stop = threading.Event()
        thread = threading.Thread(target=self._populate, args=(places, stop), name="gpunvme")
        with contextlib.ExitStack() as stack:
            if places and len(os.sched_getaffinity(0)) > 1:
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


@contextlib.contextmanager
def new_arrays(arrays: Sequence[Stored], framework: Framework) -> Iterator[list[Any]]:
    """For the `with` block to fill. `arrays` are in the files' order."""
    if framework.on_device or not any(array.nbytes for array in arrays):
        yield [framework.empty(array.dtype, array.shape) for array in arrays]
        return
    places = _lay_out(arrays)
    arena = _Arena(places[-1] + arrays[-1].nbytes)
    with arena.filling():
        yield [
            framework.wrap(arena.carve(place, array.nbytes), array.dtype, array.shape)
            if array.nbytes
            else framework.empty(array.dtype, array.shape)
            for place, array in zip(places, arrays, strict=True)
        ]
