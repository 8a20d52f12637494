"""Moves many arrays between memory and one file. Reads run in steps, on several threads."""

import collections
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import _strided
from ._arena import Stored as Stored
from ._arena import new_arrays
from ._errors import FormatError
from ._file import File
from ._frameworks import Framework
from ._layout import Layout
from ._memory import Memory, borrow
from ._progress import Meter

_BLOCK = 4096
_STEP_BYTES = 16 << 20  # through a stand-in; a step that needs none may be 16 times as long
_STEP_RUNS = 1 << 15
_MAX_THREADS = 8
_WORTH_REGISTERING = 4 << 20
_REGISTERED_AT_ONCE = 1 << 30  # it takes room in the GPU's BAR
_WRITTEN_AT_ONCE = 256 << 20  # which bounds the copies of arrays that are not contiguous


class Read(NamedTuple):
    source: Layout  # in the file
    target: Any  # of that shape, or else contiguous and of that size
    memory: Memory  # the target's
    convert_from: Any = None  # the source's dtype in the target's framework, if they differ


class _Step(NamedTuple):
    run: Callable[[], None]
    nbytes: int


def _read_ranges(file: File, ranges: Sequence[Sequence[int]], owners: object = None) -> None:
    """A step holds the `owners` of the addresses in `ranges`."""
    if not file._read_ranges([(address, nbytes, offset) for address, nbytes, offset in ranges]):
        raise FormatError(f"{file.name}: the file was cut off while it was being read")


def _read_runs(file: File, source: Layout, place: Layout, memory: Memory) -> None:
    """Short runs that lie close together are gathered, so that each block is read only once."""
    naxes = max(source.outer_axes, place.outer_axes)
    run_bytes = source.run_bytes(naxes)
    if naxes and not place.outer_axes and source.strides[naxes - 1] - run_bytes < _BLOCK:
        unit = math.gcd(*source.strides[:naxes])
        rows = Layout(0, source.shape, tuple(stride // unit for stride in source.strides), 1)
        out = memory.part(place.start, place.nbytes)
        file.gather(rows.starts(naxes), run_bytes, out, offset=source.start, stride=unit)
    else:
        starts = zip(place.starts(naxes), source.starts(naxes), strict=True)
        _read_ranges(file, [(address, run_bytes, offset) for address, offset in starts])


def _read_part(file: File, read: Read, array: Any, index: Any) -> None:
    """Through a stand-in if there is an `array` to copy that into, and otherwise directly."""
    source = read.source.select(index)
    if array is None:
        whole = Layout.dense(read.memory.address, read.source.shape, source.itemsize)
        _read_runs(file, source, (read.memory.layout or whole).select(index), read.memory)
        return
    stand_in = _strided.stand_in(array[index], read.convert_from)
    memory = borrow(stand_in, writable=True)
    _read_runs(file, source, Layout.dense(memory.address, source.shape, source.itemsize), memory)
    _strided.copy(array[index], stand_in)


def _is_copied(read: Read) -> bool:
    return read.memory.layout is not None or read.convert_from is not None


def _steps_in_parts(file: File, read: Read) -> Iterator[_Step]:
    array = _strided.as_array(read.target, read.memory) if _is_copied(read) else None
    naxes = read.source.outer_axes
    if array is None and read.memory.layout:
        naxes = max(naxes, read.memory.layout.outer_axes)
    for index in read.source.split(min(_STEP_BYTES, _STEP_RUNS * read.source.run_bytes(naxes))):
        run = functools.partial(_read_part, file, read, array, index)
        yield _Step(run, read.source.select(index).nbytes)


def _steps(file: File, reads: Sequence[Read], max_bytes: int) -> Iterator[_Step]:
    """Contiguous arrays share steps, and neighbours in the file and in host memory share ranges."""
    ranges: list[list[int]] = []
    step_bytes, ends = 0, None
    for read in reads:
        if _is_copied(read) or read.source.outer_axes:
            yield from _steps_in_parts(file, read) if read.source.nbytes else ()
            continue
        address, offset, left_bytes = read.memory.address, read.source.start, read.memory.nbytes
        while left_bytes:
            nbytes = min(left_bytes, max_bytes - offset % max_bytes)
            if ranges and ends == (address, offset) and not read.memory.on_device:
                ranges[-1][1] += nbytes
            else:
                ranges.append([address, nbytes, offset])
            address, offset, left_bytes = address + nbytes, offset + nbytes, left_bytes - nbytes
            step_bytes, ends = step_bytes + nbytes, (address, offset)
            if step_bytes >= max_bytes or offset % max_bytes == 0:
                yield _Step(functools.partial(_read_ranges, file, ranges, reads), step_bytes)
                ranges, step_bytes = [], 0
    if ranges:
        yield _Step(functools.partial(_read_ranges, file, ranges, reads), step_bytes)


def _count_threads() -> int:
    """One core cannot zero new pages, copy and convert as fast as many SSDs read. But each reader
    may keep a thread of the software controller busy too."""
    return min(max(len(os.sched_getaffinity(0)) // 2, 1), _MAX_THREADS)


def _run(file: File, reads: Sequence[Read], meter: Meter) -> None:
    """A thread's queue runs dry at the end of each step, so steps are as long as sharing allows."""
    nthreads = _count_threads()
    share = sum(read.source.nbytes for read in reads) // (2 * nthreads * _STEP_BYTES)
    todo = collections.deque(_steps(file, reads, min(max(share, 1), 16) * _STEP_BYTES))
    done: collections.deque[int] = collections.deque()
    errors: list[BaseException] = []

    def report() -> None:
        meter.add(sum(done.popleft() for _ in range(len(done))))

    def work(then: Callable[[], None] = lambda: None) -> None:
        while True:
            try:
                step = todo.popleft()
            except IndexError:
                return
            try:
                step.run()
                done.append(step.nbytes)
                then()
            except BaseException as error:
                errors.append(error)
                todo.clear()

    with contextlib.ExitStack() as threads:
        for _ in range(min(nthreads, len(todo)) - 1):
            thread = threading.Thread(target=work, name="gpunvme")
            with contextlib.suppress(RuntimeError):  # no more threads are to be had
                thread.start()
                threads.callback(thread.join)
        threads.callback(todo.clear)
        work(report)
    if errors:
        raise errors[0]
    report()


def fill(file: File, reads: Sequence[Read], meter: Meter | None = None) -> None:
    """No two targets may overlap. SSDs get to write large device memory themselves."""
    meter, on_ssd = meter or Meter(), file.path_name in ("direct", "relay")
    first = registered_bytes = 0
    with contextlib.ExitStack() as registrations:
        for i, read in enumerate(reads):
            memory = read.memory
            is_large = memory.on_device and memory.nbytes >= _WORTH_REGISTERING
            if on_ssd and is_large and not _is_copied(read):
                if registered_bytes + memory.nbytes > _REGISTERED_AT_ONCE:
                    _run(file, reads[first:i], meter)
                    registrations.close()
                    first, registered_bytes = i, 0
                with contextlib.suppress(FileExistsError):  # the caller has registered it
                    registrations.enter_context(file._register(memory))
                registered_bytes += memory.nbytes
        _run(file, reads[first:], meter)


def load(file: File, arrays: Sequence[Stored], framework: Framework) -> list[Any]:
    """New arrays with the contents of `arrays`, which are in the file's order."""
    with new_arrays(arrays, framework) as made:
        sources = [Layout.dense(array.offset, (array.nbytes,), 1) for array in arrays]
        pairs = zip(sources, made, strict=True)
        fill(file, [Read(source, new, borrow(new, writable=True)) for source, new in pairs])
    return made


class Appender:
    """Writes arrays one after the other from the start of a file, many in each call."""

    def __init__(self, file: File, meter: Meter) -> None:
        self._file, self._meter = file, meter
        self._pieces: list[Memory] = []
        self._written_bytes = self._metered_bytes = 0
        self.offset = 0  # of the next array

    def add(self, value: Any, *, metered: bool = True) -> int:
        """Returns its count of bytes. Its memory is in use until the next flush()."""
        start = self.offset
        for piece in _strided.pieces(value, _WRITTEN_AT_ONCE):
            self._pieces.append(piece)
            self.offset += piece.nbytes
            self._metered_bytes += piece.nbytes if metered else 0
            if self.offset - self._written_bytes >= _WRITTEN_AT_ONCE:
                self.flush()
        return self.offset - start

    def flush(self) -> None:
        self._file._write_all(self._pieces, self._written_bytes)
        self._meter.add(self._metered_bytes)
        self._pieces, self._written_bytes, self._metered_bytes = [], self.offset, 0
