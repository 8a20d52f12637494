"""The header of a safetensors file: a 64-bit length, then JSON that places every tensor."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import FormatError, brief, cut_off, lookalike
from ._file import File

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA = "__metadata__"
_LENGTH_BYTES = 8
_BLOCK = 4096


class Dtype(NamedTuple):
    name: str  # as PyTorch has it
    itemsize: int
    packed: int = 1  # so many of the header's elements make one of PyTorch's

    @property
    def converts(self) -> bool:
        """Whether it is one of the floating types that a framework turns into each other."""
        return "float" in self.name and self.packed == 1


DTYPES = {
    "BOOL": Dtype("bool", 1),
    **{f"U{bits}": Dtype(f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": Dtype(f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": Dtype(f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": Dtype("bfloat16", 2),
    "C64": Dtype("complex64", 8),
    "F8_E4M3": Dtype("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": Dtype("float8_e4m3fnuz", 1),
    "F8_E5M2": Dtype("float8_e5m2", 1),
    "F8_E5M2FNUZ": Dtype("float8_e5m2fnuz", 1),
    "F8_E8M0": Dtype("float8_e8m0fnu", 1),
    "F4": Dtype("float4_e2m1fn_x2", 1, packed=2),
}
# No framework has these, but the other tensors of their file can be loaded.
_SIX_BITS = {f"F6_{kind}": Dtype(f"float6_{kind.lower()}_x4", 3, 4) for kind in ("E2M3", "E3M2")}
_FIELDS = ("dtype", "shape", "data_offsets")
CODES = {dtype.name: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    offset: int  # in the file
    nbytes: int
    name: str
    dtype: Dtype
    shape: tuple[int, ...]  # as PyTorch has it


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the file's order
    metadata: dict[str, str]


def is_shape(value: Any, itemsize: int) -> bool:
    """Whether these are lengths that an array can have, even an empty one."""
    return (
        isinstance(value, (list, tuple))
        and len(value) <= 64
        and all(type(length) is int and length >= 0 for length in value)
        and math.prod(length or 1 for length in value) * itemsize < 1 << 63
    )


def parse_json(data: bytes, what: str) -> dict[str, Any]:
    """Of a key that is there twice the last value counts, as in safetensors and transformers."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{what} is not a JSON object")
    return value


def _parse_entry(name: str, fields: Any, data_offset: int) -> Entry:
    """The reference reader also takes an entry as a list, and a dtype as an object's only key."""
    if isinstance(fields, dict) and fields.keys() >= set(_FIELDS):
        fields = [fields[key] for key in _FIELDS]
    if not isinstance(fields, list) or len(fields) != len(_FIELDS):
        raise ValueError("lacks one of dtype, shape and data_offsets")
    code, shape, span = fields
    if isinstance(code, dict) and list(code.values()) == [None]:
        [code] = code
    dtype = DTYPES.get(code) or _SIX_BITS.get(code) if isinstance(code, str) else None
    if not dtype:
        raise ValueError(f"has the unknown dtype {brief(code)}")
    if not is_shape(shape, dtype.itemsize):
        raise ValueError(f"has the impossible shape {brief(shape)}")
    if dtype.packed > 1:
        if math.prod(shape) % dtype.packed:
            raise ValueError(f"is {code}, but is not whole bytes")
        if shape[-1] % dtype.packed:  # rows share bytes, so only the whole has a shape
            shape = [math.prod(shape)]
        shape = [*shape[:-1], shape[-1] // dtype.packed]
    if not (isinstance(span, list) and len(span) == 2 and all(is_shape([at], 1) for at in span)):
        raise ValueError(f"has the impossible data_offsets {brief(span)}")
    nbytes = math.prod(shape) * dtype.itemsize
    if span[1] - span[0] != nbytes:
        raise ValueError(f"needs {nbytes:,} bytes for its shape, but has {span[1] - span[0]:,}")
    return Entry(data_offset + span[0], nbytes, name, dtype, tuple(shape))


def _check_tiling(file: File, size: int, entries: Sequence[Entry], end: int) -> None:
    for entry in entries:
        if entry.offset != end:
            fault = "overlaps the one before" if entry.offset < end else "comes after a gap"
            raise FormatError(f"{file.name}: tensor {brief(entry.name)} {fault}")
        end += entry.nbytes
    if end > size:
        raise cut_off(file.name, size, end)
    if end < size:
        raise FormatError(f"{file.name}: {size - end:,} bytes follow the last tensor")


def _read_text(file: File, size: int) -> bytes:
    head = file.read(_BLOCK, 0)
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    is_json = head[_LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if (not is_json or not head) and (words := lookalike(head)):
        raise FormatError(f"{file.name}: not a safetensors file: {words}")
    if not is_json and length <= MAX_HEADER_BYTES:
        raise FormatError(f"{file.name}: not a safetensors file: it starts with {head[:16]!r}")
    if length > MAX_HEADER_BYTES and size >= _LENGTH_BYTES:
        raise FormatError(
            f"{file.name}: the header is too large: it claims {length:,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}; this is not a safetensors file, or it is damaged"
        )
    if _LENGTH_BYTES + length > size:
        raise cut_off(file.name, size, _LENGTH_BYTES + length)
    return file.read(length, _LENGTH_BYTES)


def read_header(file: File) -> Header:
    """Every entry that it returns lies within the file."""
    size = file.size
    text = _read_text(file, size)
    data_offset = _LENGTH_BYTES + len(text)
    fields = parse_json(text, f"{file.name}: the header")
    metadata = fields.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"{file.name}: {METADATA} must map strings to strings")
    entries = []
    for name, value in fields.items():
        try:
            entries.append(_parse_entry(name, value, data_offset))
        except ValueError as error:
            raise FormatError(f"{file.name}: tensor {brief(name)} {error}") from None
    entries.sort()
    _check_tiling(file, size, entries, data_offset)
    return Header({entry.name: entry for entry in entries}, metadata)


def build_header(
    tensors: Sequence[tuple[str, Dtype, tuple[int, ...]]], metadata: Mapping[str, str] | None
) -> bytes:
    """For tensors that follow in that order. It fills whole blocks, so that they start on one."""
    fields: dict[str, Any] = {} if metadata is None else {METADATA: dict(metadata)}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        fields[name] = {
            "dtype": CODES[dtype.name],
            "shape": [*shape[:-1], *(length * dtype.packed for length in shape[-1:])],
            "data_offsets": [start, end],
        }
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _BLOCK)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header needs {len(text):,} bytes, over {MAX_HEADER_BYTES:,}")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
