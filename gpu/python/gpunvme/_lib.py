"""libgpunvme, as gpunvme.h declares it. ctypes releases the GIL for every call."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from pathlib import Path

SONAME = "libgpunvme.so.0"
REQUIRE_DIRECT = 1
NO_VERIFY = 2
MEMORY_HOST = 0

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


COUNTERS = (
    *("commands", "bytes_in_place", "bytes_staged", "bytes_written", "doorbells", "polls"),
    *("idle_polls", "completions", "slot_waits", "bank_waits", "errors", "resets", "cache_hits"),
    *("cache_misses", "latency_p50_ns", "latency_p99_ns", "latency_p999_ns"),
)


class Stats(ctypes.Structure):
    _fields_ = (("size", u32), ("reserved", u32), *((name, u64) for name in COUNTERS))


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
    "gnv_mem_alloc": (c_int, c_void_p, c_size_t, c_int, POINTER(c_void_p)),
    "gnv_mem_register": (c_int, c_void_p, c_void_p, c_size_t),
    "gnv_mem_free": (c_int, c_void_p),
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
