"""Where the elements of an array lie, in memory or in a file."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Layout(NamedTuple):
    start: int  # the address or the offset of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int

    @classmethod
    def dense(cls, start: int, shape: Sequence[int], itemsize: int) -> "Layout":
        """Contiguous, in C order."""
        strides = tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
        return cls(start, tuple(shape), strides, itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def outer_axes(self) -> int:
        """How many axes come before those that are contiguous. 0 if the whole array is."""
        run_bytes = self.itemsize
        for axis in reversed(range(0 if 0 in self.shape else len(self.shape))):
            if self.shape[axis] != 1 and self.strides[axis] != run_bytes:
                return axis + 1
            run_bytes *= self.shape[axis]
        return 0

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address, and the one past the highest."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.start + below, self.start + above + self.itemsize

    @property
    def repeats_itself(self) -> bool:
        """Whether elements may share bytes, as those of an expanded tensor do."""
        reach_bytes = self.itemsize
        for axis in reversed(self.memory_order):
            if self.shape[axis] > 1 and abs(self.strides[axis]) < reach_bytes:
                return True
            reach_bytes += (self.shape[axis] - 1) * abs(self.strides[axis])
        return False

    def run_bytes(self, naxes: int) -> int:
        """The size of what is left when the first `naxes` are indexed."""
        return math.prod(self.shape[naxes:]) * self.itemsize

    def starts(self, naxes: int) -> Sequence[int]:
        """Where each such run starts, in C order."""
        starts = [self.start]
        for length, stride in zip(self.shape[:naxes], self.strides, strict=False):
            starts = [start + i * stride for start in starts for i in range(length)]
        return starts

    def permute(self, axes: Sequence[int]) -> "Layout":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Layout(self.start, shape, strides, self.itemsize)

    def select(self, index: Any) -> "Layout":
        """As `array[index]`, for integers, slices that go forwards, and one `...`."""
        keys = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, key in enumerate(keys) if key is ...), len(keys))
        before, after = keys[:at], keys[at + 1 :]
        if (nwhole := len(self.shape) - len(before) - len(after)) < 0:
            raise IndexError(f"the index has too many axes for the shape {self.shape}")
        start, shape, strides = self.start, [], []
        keys = [*before, *[slice(None)] * nwhole, *after]
        for key, length, stride in zip(keys, self.shape, self.strides, strict=True):
            if isinstance(key, slice):
                chosen = range(length)[key]
                if chosen.step < 0:
                    raise ValueError("a slice must go forwards")
                start += chosen.start * stride
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
            elif isinstance(key, bool) or not hasattr(key, "__index__"):
                raise TypeError(f"an index has integers, slices and one '...', not {key!r}")
            elif -length <= (position := operator.index(key)) < length:
                start += position % length * stride
            else:
                raise IndexError(f"{position} is outside an axis of length {length}")
        return Layout(start, tuple(shape), tuple(strides), self.itemsize)

    def split(self, max_bytes: int) -> Iterator[tuple[Any, ...]]:
        """Indices of parts that keep every axis, and that cover the array in C order."""
        if self.nbytes <= max_bytes or not self.shape:
            yield (...,)
            return
        last = len(self.shape) - 1
        axis = next((a for a in range(last) if self.run_bytes(a + 1) <= max_bytes), last)
        step = max(max_bytes // self.run_bytes(axis + 1), 1)
        for outer in itertools.product(*map(range, self.shape[:axis])):
            for first in range(0, self.shape[axis], step):
                yield (*(slice(i, i + 1) for i in outer), slice(first, first + step))
