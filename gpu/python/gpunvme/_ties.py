"""Finds destinations that share memory, such as a model's tied weights."""

from collections.abc import Iterator, Sequence

from . import _bulk
from ._catalog import Files, Wanted
from ._errors import brief
from ._frameworks import NumPy
from ._layout import Layout
from ._memory import Memory, examine
from ._strided import as_ndarray

_COMPARED_AT_ONCE = 64 << 20


def _layout_of(memory: Memory) -> Layout:
    return memory.layout or Layout(memory.address, (memory.nbytes,), (1,), 1)


def footprint(memory: Memory) -> object:
    """Equal for two views of the same bytes, even if one is the other transposed."""
    if memory.layout and (layout := memory.layout.permute(memory.layout.memory_order)).outer_axes:
        return layout
    return memory.address, memory.nbytes


def _order_of(read: _bulk.Read) -> Sequence[int]:
    return read.memory.layout.memory_order if read.memory.layout else range(len(read.source.shape))


def _contents(files: Files, wanted: Wanted, max_bytes: int) -> Iterator[bytearray]:
    """The stored elements, in the order in which they would lie in memory."""
    order = _order_of(wanted.read)
    back = sorted(range(len(order)), key=order.__getitem__)
    source = wanted.read.source.permute(order)
    for index in source.split(max_bytes):
        part = source.select(index)
        data = bytearray(part.nbytes)
        memory = examine(data, writable=True)
        place = Layout.dense(memory.address, part.shape, part.itemsize).permute(back)
        memory = memory._replace(layout=place if place.outer_axes else None)
        with files.use(wanted.path) as file:
            _bulk.fill(file, [_bulk.Read(part.permute(back), memory, memory)])
        yield data


def _agree(files: Files, *pair: Wanted) -> bool:
    one, other = (each.read.source.permute(_order_of(each.read)) for each in pair)
    if one.nbytes != other.nbytes:
        return False
    max_bytes = _COMPARED_AT_ONCE if one.shape == other.shape else one.nbytes
    parts = zip(*(_contents(files, each, max_bytes) for each in pair), strict=True)
    return all(ours == theirs for ours, theirs in parts)


def untie(files: Files, wanted: Sequence[Wanted]) -> list[Wanted]:
    """Keeps one read for each memory, having checked that the others would put the same there."""
    firsts: dict[object, Wanted] = {}
    for each in wanted:
        if not each.read.memory.nbytes:
            continue
        first = firsts.setdefault(footprint(each.read.memory), each)
        if first is not each and not _agree(files, first, each):
            raise ValueError(
                f"{brief(first.name)} and {brief(each.name)} are tied in memory, but differ in "
                "the checkpoint; untie them, or for transformers use gpunvme.from_pretrained()"
            )
    return list(firsts.values())


def overlaps(wanted: Sequence[Wanted]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs of different names whose memories share a byte."""
    layouts = [_layout_of(each.read.memory) for each in wanted]
    reaching: list[tuple[int, int]] = []
    for (low, high), i in sorted((layout.bounds, i) for i, layout in enumerate(layouts)):
        reaching = [(end, j) for end, j in reaching if end > low]
        for _, j in reaching:
            if wanted[i].name != wanted[j].name and _share_a_byte(layouts[i], layouts[j]):
                yield j, i
        reaching.append((high, i))


def _share_a_byte(one: Layout, other: Layout) -> bool:
    """For two whose bounds overlap. NumPy looks only at the addresses, so they may be a GPU's."""
    if not one.outer_axes and not other.outer_axes:
        return True
    return bool(NumPy().module.shares_memory(as_ndarray(one), as_ndarray(other)))
