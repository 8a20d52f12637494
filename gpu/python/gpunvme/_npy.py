"""Reads .npy files, and makes their headers."""

import ast
import math
import re
import sys
from typing import Any, NamedTuple

from . import _bulk
from ._cuda import beside_captures
from ._errors import FormatError, brief, cut_off, lookalike
from ._file import File, StrPath
from ._frameworks import Framework, FrameworkName, NumPy, choose
from ._header import is_shape

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 18
_BLOCK = 4096
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class NpyLayout(NamedTuple):
    stored: _bulk.Stored  # its shape is the array's, whatever the order
    fortran: bool
    swap_bytes: int  # the width of the words whose bytes are to be reversed, or 0


def _read_text(file: File, size: int) -> tuple[str, int]:
    """Gives the header and the offset of the data."""
    head = file.read(64, 0)
    if not head or not _MAGIC.startswith(head[: len(_MAGIC)]):
        words = lookalike(head) or f"it starts with {head[:16]!r}"
        raise FormatError(f"{file.name}: not a .npy file: {words}")
    if len(head) < 12:
        raise cut_off(file.name, size, 12)
    major, minor = head[6:8]
    if major not in (1, 2, 3) or minor:
        raise FormatError(f"{file.name}: .npy version {major}.{minor} is unknown; 1.0 to 3.0 work")
    start = 10 if major == 1 else 12
    length = int.from_bytes(head[8:start], "little")
    if length > _MAX_HEADER_BYTES:
        raise FormatError(
            f"{file.name}: the header is too large: it claims {length:,} bytes, "
            f"and the limit is {_MAX_HEADER_BYTES:,}"
        )
    if start + length > size:
        raise cut_off(file.name, size, start + length)
    return file.read(length, start).decode("utf-8" if major == 3 else "latin-1"), start + length


def _evaluate(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError:  # Python 2 wrote long integers as 3L
        return ast.literal_eval(re.sub(r"\b(\d+)L\b", r"\1", text))


def _torch_dtype(descr: object, framework: Framework) -> tuple[Any, int]:
    parts = re.fullmatch(
        r"([<>|=]?)(?:b1|([iufc])(\d\d?))", descr if isinstance(descr, str) else ""
    )
    if not parts or descr in ("<f16", ">f16", "<c32", ">c32"):
        raise TypeError(f"PyTorch has no dtype for {brief(descr)}; load it with NumPy")
    order, kind, width = parts[1], parts[2], int(parts[3] or 1)
    dtype = framework.dtype(f"{_KINDS[kind]}{width * 8}" if kind else "bool")
    return dtype, (width // 2 if kind == "c" else width) if order == ">" else 0


def read_layout(file: File, framework: Framework) -> NpyLayout:
    size, swap_bytes = file.size, 0
    try:
        text, offset = _read_text(file, size)
        fields = _evaluate(text)
        descr, fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
        if isinstance(framework, NumPy):
            dtype = framework.module.lib.format.descr_to_dtype(descr)
    except OSError:
        raise
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError) as error:
        raise FormatError(f"{file.name}: the header is damaged: {brief(error)}") from None
    if not isinstance(framework, NumPy):
        dtype, swap_bytes = _torch_dtype(descr, framework)
    elif dtype.hasobject:
        raise FormatError(f"{file.name}: it holds pickled Python objects; use numpy.load()")
    if not isinstance(fortran, bool) or not is_shape(shape, dtype.itemsize or 1):
        raise FormatError(f"{file.name}: the header is damaged: {brief(text.strip())}")
    nbytes = math.prod(shape) * dtype.itemsize
    if offset + nbytes > size:
        raise cut_off(file.name, size, offset + nbytes)
    align = getattr(dtype, "alignment", dtype.itemsize)
    return NpyLayout(_bulk.Stored(offset, nbytes, dtype, tuple(shape), align), fortran, swap_bytes)


def build_npy_header(descr: object, shape: tuple[int, ...]) -> bytes:
    """It fills whole blocks, so that the first row starts on one."""
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(text) + 13) % _BLOCK) + b"\n"
    return _MAGIC + bytes([2 if text.isascii() else 3, 0]) + len(text).to_bytes(4, "little") + text


def swap_words(tensor: Any, swap_bytes: int) -> Any:
    """NumPy has big-endian types, but PyTorch needs the bytes turned."""
    if swap_bytes > 1 and tensor.numel():
        words = tensor[..., None].view(sys.modules["torch"].uint8).unflatten(-1, (-1, swap_bytes))
        with beside_captures(tensor.is_cuda):
            words.copy_(words.flip(-1))
    return tensor


def load_npy(
    path: StrPath,
    device: Any = None,
    *,
    framework: FrameworkName | None = None,
    require_direct: bool = False,
    verify: bool = True,
) -> Any:
    """Loads a .npy file as a NumPy array, or as a PyTorch tensor if `device` is named."""
    maker = choose(framework, device)
    with File(path, require_direct=require_direct, verify=verify) as file:
        stored, fortran, swap_bytes = read_layout(file, maker)
        shape = stored.shape[::-1] if fortran else stored.shape
        [array] = _bulk.load(file, [stored._replace(shape=shape)], maker)
    array = swap_words(array, swap_bytes)
    if not fortran or len(shape) < 2:
        return array
    return array.T if isinstance(maker, NumPy) else array.permute(*reversed(range(len(shape))))
