"""LMCache adapters that show what a checked load costs with no daemon, index or names.

Each task is one transfer by O_DIRECT, of the next bytes of one file. So a load must ask for what
was stored, in the same order.
"""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Any
from unittest import mock

import gpunvme
from gpunvme._memory import Memory
from gpunvme.kv import lmcache

TASK_BYTES = 8 << 20


def _views(memories: list[Memory]) -> list[Any]:
    return [(ctypes.c_char * each.nbytes).from_address(each.address) for each in memories]


class _InPlace:
    def __init__(self, folder: str, max_bytes: int) -> None:
        Path(folder).mkdir(exist_ok=True)
        self.fd = os.open(f"{folder}/all", os.O_RDWR | os.O_CREAT | os.O_DIRECT)

    def put(self, keys: list[str], memories: list[Memory], replace: bool) -> list[bool]:
        return [os.writev(self.fd, _views(memories)) == TASK_BYTES] * len(keys)

    def get(self, keys: list[str], memories: list[Memory]) -> list[bool]:
        count = os.readv(self.fd, _views(memories))
        gpunvme.crc32c(memories)
        return [count == TASK_BYTES] * len(keys)

    def close(self) -> None:
        os.close(self.fd)


class _Staged(_InPlace):
    """Through huge pages, which a disk may fill sooner than the caller's small ones."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        super().__init__(folder, max_bytes)
        self.staging = mmap.mmap(-1, TASK_BYTES, flags=mmap.MAP_PRIVATE)
        self.staging.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.staging))

    def get(self, keys: list[str], memories: list[Memory]) -> list[bool]:
        count, at = os.readv(self.fd, [self.staging]), self.address
        gpunvme.crc32c(self.staging)
        for each in memories:
            ctypes.memmove(each.address, at, each.nbytes)
            at += each.nbytes
        return [count == TASK_BYTES] * len(keys)


class InPlace(lmcache.Adapter):
    kind = _InPlace

    def __init__(self, params: dict[str, Any], l1_memory_desc: Any = None) -> None:
        with mock.patch.object(lmcache, "Store", self.kind):
            super().__init__(params)


class Staged(InPlace):
    kind = _Staged
