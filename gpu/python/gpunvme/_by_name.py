"""Many files by name, in a few requests."""

import array
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import _lib
from ._buffers import Loan, Spans
from ._file import StrPath, _in_range, open_flags
from ._lib import check, lib


def move(
    function: Any,
    folder_fd: int,
    names: Sequence[str],
    contents: Sequence[Spans],
    offset: int = 0,
    flags: int = 0,
) -> list[int | OSError]:
    """Calls gnv_read_files() or gnv_write_files(), and gives each file's count or error."""
    words, objects = array.array("Q"), (_lib.Object * len(names))()
    for spans in contents:
        words.fromlist(spans)
    address = words.buffer_info()[0]
    for entry, name, spans in zip(objects, names, contents, strict=True):
        if "\0" in name:
            raise ValueError(f"the name {name!r} has a null byte in it")
        entry.name, entry.iov, entry.niov = os.fsencode(name), address, len(spans) // 2
        entry.off, entry.result = offset, _lib.UNSET
        address += len(spans) * words.itemsize
    result = function(folder_fd, objects, len(objects), flags)
    results = [entry.result for entry in objects]
    if _lib.UNSET in results:
        check(result)
    return _lib.outcomes(results, names, _lib.last_error() if result else "")


@contextlib.contextmanager
def _opened(folder: StrPath | int) -> Iterator[int]:
    if isinstance(folder, int):
        yield _in_range("the descriptor", folder, 0, 31)
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def read_files(
    folder: StrPath | int,
    buffers: Mapping[Any, Any],
    offset: int = 0,
    *,
    return_exceptions: bool = False,
    require_direct: bool = False,
    verify: bool = True,
) -> dict[Any, Any]:
    """Fills a buffer, or a list of them, from each file that is named, and returns the counts.

    One file's failure stops no other. It is raised, or with `return_exceptions` is its result.
    """
    names, flags = list(map(os.fsdecode, buffers)), open_flags(require_direct, verify)
    with _opened(folder) as fd, Loan(writable=True) as loan:
        contents = list(map(loan.spans, buffers.values()))
        outcomes = move(lib.gnv_read_files, fd, names, contents, _in_range("offset", offset), flags)
    return _lib.deliver(buffers, outcomes, return_exceptions)


def write_files(
    folder: StrPath | int,
    buffers: Mapping[Any, Any],
    *,
    return_exceptions: bool = False,
    require_direct: bool = False,
    sync: bool = False,
) -> dict[Any, Any]:
    """Creates or replaces each file in one step: nobody sees part of one, even after a kill.

    With `sync` they are durable on return.
    """
    names = list(map(os.fsdecode, buffers))
    flags = open_flags(require_direct) | (_lib.SYNC if sync else 0)
    with _opened(folder) as fd, Loan(writable=False) as loan:
        contents = list(map(loan.spans, buffers.values()))
        outcomes = move(lib.gnv_write_files, fd, names, contents, flags=flags)
    return _lib.deliver(buffers, outcomes, return_exceptions)
