"""libgpunvme, as gpunvme.h declares it. ctypes releases the GIL for every call."""

import ctypes
import errno
import os
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from pathlib import Path
from typing import Any

from ._errors import RowIndexError

SONAME = "libgpunvme.so.0"
REQUIRE_DIRECT = 1
NO_VERIFY = 2
UNORDERED = 4
SYNC = 8
MEMORY_HOST, MEMORY_DEVICE = 0, 1
READ, WRITE = 0, 1
UNSET = -(1 << 40)  # no result of the library's

off_t = c_int64


class Range(ctypes.Structure):
    _fields_ = (("buf", c_void_p), ("n", c_size_t), ("off", off_t), ("result", c_ssize_t))


class Iovec(ctypes.Structure):
    _fields_ = (("iov_base", c_void_p), ("iov_len", c_size_t))


class Rows(ctypes.Structure):
    _fields_ = (
        ("size", u32),
        ("index_bytes", u32),
        ("indices", c_void_p),
        ("nindices", c_size_t),
        ("dst", c_void_p),
        ("row_bytes", c_size_t),
        ("stride_bytes", c_size_t),
        ("first_off", off_t),
        ("nrows", u64),
    )


class Io(ctypes.Structure):
    _fields_ = (
        ("file", c_void_p),
        ("buf", c_void_p),
        ("n", c_size_t),
        ("off", off_t),
        ("cookie", c_size_t),
        ("direction", u32),
        ("reserved", u32),
    )


class Event(ctypes.Structure):
    _fields_ = (("cookie", c_size_t), ("result", c_ssize_t))


class ScatterList(ctypes.Structure):
    _fields_ = (
        ("size", u32),
        ("direction", u32),
        ("files", POINTER(c_void_p)),
        ("nfiles", c_size_t),
        ("segments", c_void_p),
        ("nsegments", c_size_t),
        ("results", POINTER(c_ssize_t)),
    )


class StreamIo(ctypes.Structure):
    _fields_ = (
        ("size", u32),
        ("direction", u32),
        ("file", c_void_p),
        ("buf", c_void_p),
        ("n", POINTER(c_size_t)),
        ("off", POINTER(off_t)),
        ("buf_off", POINTER(off_t)),
        ("result", POINTER(c_ssize_t)),
    )


class Object(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("iov", c_void_p),
        ("niov", c_size_t),
        ("off", off_t),
        ("result", c_ssize_t),
    )


class Report(ctypes.Structure):
    """Numbers that a gnv_*get_*() call fills in."""

    def __init__(self) -> None:
        super().__init__(size=ctypes.sizeof(self))

    def as_dict(self) -> dict[str, int]:
        names = (field[0] for field in self._fields_)
        return {name: getattr(self, name) for name in names if name not in ("size", "reserved")}


def _counters(*names: str) -> tuple[tuple[str, Any], ...]:
    return ("size", u32), ("reserved", u32), *((name, u64) for name in names)


class Settings(Report):
    _fields_ = (("size", u32), ("timeout_ms", u32), ("nbuffers", u32), ("reserved", u32))


class VolumeStats(Report):
    _fields_ = _counters(
        "connections", "leases", "queues", "mappings", "proxy_blocks", "daemon_commands", "resets"
    )


class Stats(Report):
    _fields_ = _counters(
        *("commands", "bytes_in_place", "bytes_staged", "bytes_written", "doorbells", "polls"),
        *("idle_polls", "completions", "slot_waits", "bank_waits", "errors", "resets"),
        *("cache_hits", "cache_misses", "latency_p50_ns", "latency_p99_ns", "latency_p999_ns"),
    )


class View(ctypes.Structure):
    _fields_ = (("size", u64), ("state", c_void_p), ("owner", c_void_p))


class ViewOptions(ctypes.Structure):
    _fields_ = (
        *((name, u32) for name in ("size", "nqueues", "queue_depth", "timeout_ms")),
        ("cache_bytes", u64),
    )


class TablePart(ctypes.Structure):
    _fields_ = (("file", c_void_p), ("off", off_t), ("nrows", u64))


class TableLayout(ctypes.Structure):
    _fields_ = (
        ("size", u32),
        ("reserved", u32),
        ("parts", POINTER(TablePart)),
        ("nparts", c_size_t),
        ("row_bytes", c_size_t),
        ("cache_bytes", u64),
    )


class TableStats(Report):
    _fields_ = _counters("cache_hits", "cache_misses", "commands")


_TABLE_ROWS = (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p)
_NEW_VIEW = (POINTER(ViewOptions), POINTER(View))

_PROTOTYPES = {
    "gnv_version": (c_char_p,),
    "gnv_last_error": (c_char_p,),
    "gnv_open": (c_int, c_char_p, c_int, c_uint, POINTER(c_void_p)),
    "gnv_fdopen": (c_int, c_int, c_uint, POINTER(c_void_p)),
    "gnv_close": (c_int, c_void_p),
    "gnv_path_name": (c_char_p, c_void_p),
    "gnv_path_reason": (c_char_p, c_void_p),
    "gnv_size": (off_t, c_void_p),
    "gnv_preadv": (c_ssize_t, c_void_p, POINTER(Iovec), c_size_t, off_t),
    "gnv_pread_ranges": (c_int, c_void_p, POINTER(Range), c_size_t),
    "gnv_gather": (c_int, c_void_p, POINTER(Rows)),
    "gnv_pwritev": (c_ssize_t, c_void_p, POINTER(Iovec), c_size_t, off_t),
    "gnv_fsync": (c_int, c_void_p),
    "gnv_crc32c": (c_int, POINTER(Iovec), c_size_t, c_uint, POINTER(u32)),
    "gnv_batch_create": (c_int, POINTER(c_void_p)),
    "gnv_batch_submit": (c_int, c_void_p, POINTER(Io), c_size_t),
    "gnv_batch_wait": (c_ssize_t, c_void_p, POINTER(Event), c_size_t, c_size_t, c_int64),
    "gnv_batch_cancel": (c_int, c_void_p),
    "gnv_batch_finish": (c_int, c_void_p),
    "gnv_read_files": (c_int, c_int, POINTER(Object), c_size_t, c_uint),
    "gnv_write_files": (c_int, c_int, POINTER(Object), c_size_t, c_uint),
    "gnv_scatter": (c_int, POINTER(ScatterList)),
    "gnv_stream_scatter": (c_int, POINTER(ScatterList), c_void_p),
    "gnv_stream_enqueue": (c_int, POINTER(StreamIo), c_void_p),
    "gnv_get_settings": (c_int, c_void_p, POINTER(Settings)),
    "gnv_get_volume_stats": (c_int, c_void_p, POINTER(VolumeStats)),
    "gnv_mem_device_pointer": (c_int, c_void_p, POINTER(c_void_p)),
    "gnv_mem_alloc": (c_int, c_void_p, c_size_t, c_int, POINTER(c_void_p)),
    "gnv_mem_register": (c_int, c_void_p, c_void_p, c_size_t),
    "gnv_mem_free": (c_int, c_void_p),
    "gnv_view_get_many": (c_int, POINTER(c_void_p), c_size_t, *_NEW_VIEW),
    "gnv_view_get_writable": (c_int, c_void_p, off_t, c_size_t, *_NEW_VIEW),
    "gnv_view_get_range": (c_int, c_void_p, off_t, c_size_t, *_NEW_VIEW),
    "gnv_view_get_stats": (c_int, View, POINTER(Stats)),
    "gnv_view_path_reason": (c_char_p, View),
    "gnv_view_put": (c_int, View, c_void_p),
    "gnv_view_discard": (c_int, View, c_void_p),
    "gnv_view_path_name": (c_char_p, View),
    "gnv_table_create": (c_int, POINTER(TableLayout), POINTER(c_void_p)),
    "gnv_table_read": (c_int, *_TABLE_ROWS),
    "gnv_table_write": (c_int, *_TABLE_ROWS),
    "gnv_table_enqueue": (c_int, *_TABLE_ROWS, c_void_p),
    "gnv_table_check": (c_int, c_void_p),
    "gnv_table_get_stats": (c_int, c_void_p, POINTER(TableStats)),
    "gnv_table_destroy": (c_int, c_void_p),
    "gnv_get_stats": (c_int, c_void_p, POINTER(Stats)),
}


def _load() -> ctypes.CDLL:
    """A wheel has the library inside. Otherwise it is the system's."""
    bundled = Path(__file__).with_name(SONAME)
    try:
        library = ctypes.CDLL(str(bundled) if bundled.exists() else SONAME)
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"gpunvme cannot load its C library: {error}; install the system package that has "
            "that file, or build gpunvme here with `pip install .`"
        ) from None
    return library


lib = _load()
version: str = lib.gnv_version().decode()


def last_error() -> str:
    return os.fsdecode(lib.gnv_last_error())


def check(result: int, name: str | int | None = None) -> int:
    """Raises the OSError that a negative result stands for."""
    if result < 0:
        message = last_error().removeprefix(f"{name}: ")
        raise OSError(-result, message) if name is None else OSError(-result, message, name)
    return result


def check_rows(result: int, name: str | int) -> None:
    """The same for a call that takes indices."""
    if result == -errno.ERANGE:
        raise RowIndexError(errno.ERANGE, last_error(), name)
    check(result, name)


def outcome(result: int, name: str | int, message: str = "") -> int | OSError:
    """A count, or the error that a result among many stands for."""
    if result >= 0:
        return result
    return OSError(-result, message.removeprefix(f"{name}: ") or os.strerror(-result), name)


def outcomes(
    results: Iterable[int], names: Iterable[str | int], message: str = ""
) -> list[int | OSError]:
    """The library's `message` is about the first that failed."""
    found = []
    for result, name in zip(results, names, strict=True):
        found.append(outcome(result, name, message))
        message = "" if result < 0 else message
    return found


def deliver(
    keys: Iterable[Any], found: list[int | OSError], return_exceptions: bool
) -> dict[Any, Any]:
    for each in () if return_exceptions else found:
        if isinstance(each, OSError):
            raise each
    return dict(zip(keys, found, strict=True))
