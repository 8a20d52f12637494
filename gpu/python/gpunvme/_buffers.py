"""Lists of buffers and pages, as the addresses that the library takes."""

import array
import contextlib
import ctypes
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _lib, _strided
from ._layout import Layout
from ._lib import check, lib
from ._memory import Memory, examine

Spans = list[int]  # an address, then a length, and so on: the words of a list of struct iovec

_MAX_RUNS = 1 << 20


class Chosen(NamedTuple):
    pools: tuple[Any, ...]
    ids: list[int]


class Pages:
    """Paged memory: arrays, such as each layer's keys and values, whose first axis counts pages.

    `pages[ids]` stands for a list of buffers: those pages of the first array, then of the next.
    """

    __module__ = "gpunvme"

    def __init__(self, *pools: Any) -> None:
        if not pools:
            raise ValueError("Pages needs at least one array")
        self._pools = pools
        self._count = min(map(_count_pages, pools))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, ids: Any) -> Chosen:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = range(self._count)[ids] if isinstance(ids, slice) else ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        if bool in map(type, ids):
            raise TypeError("pages are chosen by number, and not by a mask")
        ids = list(map(operator.index, ids))
        if ids and not 0 <= min(ids) <= max(ids) < self._count:
            outside = next(i for i in ids if not 0 <= i < self._count)
            raise IndexError(f"there is no page {outside} among {self._count:,}")
        return Chosen(self._pools, ids)


def _count_pages(pool: Any) -> int:
    shape = getattr(pool, "shape", None)
    if shape is None:
        shape = getattr(pool, "__cuda_array_interface__", {}).get("shape")
    if not shape:
        raise TypeError(
            f"pages lie along an array's first axis, and {type(pool).__name__} has none"
        )
    return int(shape[0])


def _runs(layout: Layout) -> tuple[Sequence[int], int]:
    """The start of each contiguous run, and the length that they all have."""
    run_bytes = layout.run_bytes(layout.outer_axes)
    if layout.nbytes > _MAX_RUNS * run_bytes:
        raise ValueError(f"the memory is in over {_MAX_RUNS:,} runs; use a contiguous copy")
    return layout.starts(layout.outer_axes), run_bytes


def _spans(starts: Sequence[int], nbytes: int) -> Spans:
    spans = [nbytes] * (2 * len(starts))
    spans[::2] = starts
    return spans


class _Pool(NamedTuple):
    npages: int
    stride_bytes: int
    starts: Sequence[int]  # of the first page's runs
    run_bytes: int


class Loan(contextlib.ExitStack):
    """Keeps memory alive until it is closed, and then completes the filling of what is strided.

    With `on_stream` it waits for nothing and copies nothing, since a stream gives the order.
    """

    def __init__(self, *, writable: bool, on_stream: bool = False) -> None:
        super().__init__()
        self._writable, self._on_stream = writable, on_stream
        self._held: list[object] = []
        self._pools: dict[int, _Pool] = {}
        self.callback(self._held.clear)

    def spans(self, value: Any) -> Spans:
        """`value` is a buffer, some pages, or a list of those."""
        if isinstance(value, Chosen):
            return self._pages(value)
        if isinstance(value, list | tuple) and not isinstance(value, Memory):
            return [word for item in value for word in self.spans(item)]
        memory = self._examine(value)
        if not memory.layout:
            return [memory.address, memory.nbytes]
        if self._on_stream:
            return _spans(*_runs(memory.layout))
        if self._writable:
            pieces = self.enter_context(_strided.filling(value))
        else:
            pieces = list(_strided.pieces(value))
        self._held.append(pieces)
        return [word for piece in pieces for word in piece[:2]]

    def _examine(self, value: Any) -> Memory:
        memory = examine(value, writable=self._writable, waits=not self._on_stream)
        self._held.append((value, memory))
        return memory

    def _pool(self, pool: Any) -> _Pool:
        memory, npages = self._examine(pool), _count_pages(pool)
        if memory.layout and npages:
            return _Pool(npages, memory.layout.strides[0], *_runs(memory.layout.select(0)))
        page_bytes = memory.nbytes // max(npages, 1)
        return _Pool(npages, page_bytes, [memory.address], page_bytes)

    def _pages(self, chosen: Chosen) -> Spans:
        spans, last = [], max(chosen.ids, default=-1)
        for pool in chosen.pools:
            if id(pool) not in self._pools:
                self._pools[id(pool)] = self._pool(pool)
            npages, stride_bytes, starts, run_bytes = self._pools[id(pool)]
            if last >= npages:
                raise IndexError(f"there is no page {last}: an array has shrunk to {npages:,}")
            spans += _spans([at + i * stride_bytes for i in chosen.ids for at in starts], run_bytes)
        return spans


def size_of(spans: Spans) -> int:
    return sum(spans[1::2])


def place(spans: Spans, offset: int) -> list[tuple[int, int, int]]:
    """The (address, nbytes, offset) of each span, when they follow each other in a file."""
    placed = []
    for address, nbytes in zip(spans[::2], spans[1::2], strict=True):
        placed.append((address, nbytes, offset))
        offset += nbytes
    return placed


def iovecs(spans: Spans) -> Any:
    return (_lib.Iovec * (len(spans) // 2)).from_buffer(array.array("Q", spans))


def checksum(spans: Spans, value: int = 0, flags: int = 0) -> int:
    crc = ctypes.c_uint32(value)
    check(lib.gnv_crc32c(iovecs(spans), len(spans) // 2, flags, crc))
    return crc.value


def crc32c(buffer: Any, value: int = 0) -> int:
    """Of a buffer of any kind, or of a list of them. `value` is that of what came before."""
    with Loan(writable=False) as loan:
        return checksum(loan.spans(buffer), value)
