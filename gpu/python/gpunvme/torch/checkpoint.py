"""A storage writer and a reader for torch.distributed.checkpoint.

The folder is as FileSystemWriter would make it, so PyTorch alone can load it too: a file for each
rank, in which each tensor is a torch.save() record, and `.metadata`, which places the records. Ours
also notes where each record has the tensor's bytes, so they move with no copy and by slices.

Every save makes files with new names, and the rename of `.metadata` is the one step that changes
the checkpoint.
"""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import io
import math
import os
import pickle
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

from .. import _ties
from .._access import read_access
from .._bulk import Appender, Read
from .._catalog import Files, Wanted
from .._errors import brief, cut_off
from .._file import StrPath
from .._layout import Layout
from .._memory import examine
from .._progress import Meter, Progress
from .._save import by_value, replacing, sync_folder

__all__ = ["StorageReader", "StorageWriter"]

_METADATA = ".metadata"
_RANK_FILE = r"__\d+_[0-9a-f]+\.distcp"  # FileSystemWriter's names fit too
_UNFINISHED = r"\.gpunvme-[0-9a-f]+\.(claim|draft)"  # not save_safetensors()'s
_BLOCK = 4096
_WORTH_A_BLOCK = 64 << 10  # of padding, so that a tensor starts on one


class _Record(io.BytesIO):
    """What torch.save() writes around a tensor's bytes. It seeks over those."""

    hole = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.hole = self.tell()
        return self.hole


@functools.lru_cache(4096)
def _wrapping(shape: tuple[int, ...], dtype: Any) -> tuple[bytes, bytes]:
    record = _Record()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), record)
    return record.getvalue()[: record.hole], record.getvalue()[record.hole :]


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor that its shape, its dtype and its bytes describe."""
    return bool(
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda")
        and not (value.is_quantized or value.is_nested)
        and value.numel()
    )


def _append(appender: Appender, name: str, value: Any) -> Any:
    """Adds a record, and gives its place."""
    value = value.detach() if isinstance(value, torch.Tensor) else value
    if not _is_plain(value):
        if isinstance(value, torch.Tensor):
            tensor, value = value.cpu(), io.BytesIO()
            torch.save(tensor, value)
        return _StorageInfo(name, appender.offset, appender.add(value.getvalue(), metered=False))
    head, tail = _wrapping(tuple(value.shape), value.dtype)
    padding = -(appender.offset + len(head)) % _BLOCK if value.nbytes >= _WORTH_A_BLOCK else 0
    info = _StorageInfo(name, appender.offset + padding, len(head) + value.nbytes + len(tail))
    appender.add(bytes(padding) + head, metered=False)
    info.gpunvme = appender.offset, tuple(value.shape), value.dtype
    appender.add(by_value(value))
    appender.add(tail, metered=False)
    return info


def _metered_bytes(item: Any) -> int:
    data = item.tensor_data
    return math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0


def _finished(value: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future


def _make_folder(folder: Path) -> None:
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        sync_folder(each.parent)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares it
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Deletes what earlier saves left, and no metadata names. A pickle has its strings as they are.

    A save that is still running loses its claim before any of its files, and so cannot finish.
    """
    names = sorted(os.listdir(folder))
    metadata = b"".join((folder / name).read_bytes() for name in names if name.endswith(_METADATA))
    in_use = set(re.findall(_RANK_FILE, metadata.decode("latin-1")))
    sync_folder(folder)  # the metadata's rename before any deletion, whichever save made it
    for name in sorted(names, key=lambda name: not name.endswith(".claim")):
        if re.fullmatch(f"{_RANK_FILE}|{_UNFINISHED}", name) and name not in in_use:
            (folder / name).unlink(missing_ok=True)


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """For dcp.save() and dcp.async_save(). Whatever fails or is killed, the folder holds its old
    checkpoint or all of the new one, which is durable when the save returns."""

    def __init__(
        self, path: StrPath, *, progress: Progress = None, require_direct: bool = False
    ) -> None:
        self.path = Path(os.fsdecode(path))
        self._progress, self._require_direct = progress, require_direct
        self._rank, self._save_id = 0, str(uuid.uuid4())
        self._claim = Path()  # the coordinator's: a file that says its save may still finish

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return "://" not in os.fsdecode(checkpoint_id)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self.path = Path(os.fsdecode(checkpoint_id or self.path))
        self._save_id = str(uuid.uuid4())

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self.path, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("with use_collectives=False the ranks cannot commit in one step")
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: Any) -> Any:
        _make_folder(self.path)
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Runs on the coordinator, before any rank writes."""
        with _locked(self.path):
            _sweep(self.path)
            self._claim = self.path / f".gpunvme-{os.urandom(8).hex()}.claim"
            self._claim.touch()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        """The name is not in the plan, since a planner may cache that from one save to the next."""
        if not plan.items:
            return _finished([])
        name = f"__{self._rank}_{os.urandom(8).hex()}.distcp"
        meter = Meter(self._progress, "saved", sum(map(_metered_bytes, plan.items)))
        access, results = read_access(self.path / _METADATA), []
        with replacing(self.path / name, access, self._require_direct, "draft") as file:
            appender = Appender(file, meter)
            for item in plan.items:
                info = _append(appender, name, planner.resolve_data(item))
                results.append(WriteResult(item.index, info.length, info))
            appender.flush()
            meter.finish()
        sync_folder(self.path)
        return _finished(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Runs on the coordinator, once every rank's file is durable."""
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}
        metadata.storage_meta, metadata.version = self.storage_meta(), "1.0.0"
        path = self.path / _METADATA
        with _locked(self.path):
            if not self._claim.exists():
                words = "another save into this folder has taken over; wait for one to end first"
                raise OSError(errno.EBUSY, words, str(self.path))
            with replacing(path, read_access(path), False, "draft") as file:
                file.write(pickle.dumps(metadata))
            _sweep(self.path)  # which also makes the rename durable


class StorageReader(dcp.FileSystemReader):  # type: ignore[misc]
    """For dcp.load(). Each rank reads only its own bytes, however the checkpoint was sharded.

    What is not a plain tensor, and what FileSystemWriter wrote, is read as by FileSystemReader.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        progress: Progress = None,
        require_direct: bool = False,
        verify: bool = True,
    ) -> None:
        super().__init__(os.fsdecode(path))
        self._progress, self._save_id = progress, None
        self._options = {"require_direct": require_direct, "verify": verify}

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, *args, **kwargs)
        self._save_id = metadata.storage_meta.save_id

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=(str(self.path), self._save_id))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Each rank has read the metadata for itself, and a save may have ended between two."""
        saves: dict[str, str] = {}
        for path, save_id in (plan.storage_data for plan in plans):
            if saves.setdefault(path, save_id) != save_id:
                words = (
                    "the ranks found different checkpoints here; if a save has just ended, retry"
                )
                raise OSError(errno.ESTALE, words, path)
        return plans

    def _plan_read(self, item: Any, planner: Any) -> Wanted | None:
        info = self.storage_data[item.storage_index]
        if not hasattr(info, "gpunvme"):
            return None
        target = planner.resolve_tensor(item).detach()
        if not _is_plain(target) or target.is_conj() or target.is_neg():
            return None
        offset, shape, dtype = info.gpunvme
        spans = zip(item.storage_offsets, item.lengths, strict=True)
        index = tuple(slice(first, first + length) for first, length in spans)
        source, name = (
            Layout.dense(offset, shape, dtype.itemsize).select(index),
            item.dest_index.fqn,
        )
        if source.shape != tuple(target.shape):
            raise ValueError(
                f"{brief(name)} is {source.shape} in the checkpoint, not {tuple(target.shape)}"
            )
        convert_from = None if dtype == target.dtype else dtype
        read = Read(source, target, examine(target, writable=True), convert_from)
        return Wanted(name, Path(self.path, info.relative_path), read)

    def _check_sizes(self, plan: Any) -> None:
        ends: dict[str, int] = {}
        for info in (self.storage_data[item.storage_index] for item in plan.items):
            end = info.offset + info.length
            ends[info.relative_path] = max(ends.get(info.relative_path, 0), end)
        for name, end in ends.items():
            if (size := (path := Path(self.path, name)).stat().st_size) < end:
                raise cut_off(path, size, end)

    def read_data(self, plan: Any, planner: Any) -> Any:
        self._check_sizes(plan)
        planned = [(item, self._plan_read(item, planner)) for item in plan.items]
        with Files(**self._options) as files:
            wanted = _ties.untie(files, [each for _, each in planned if each])
            # A flat parameter may be saved beside its views. They cannot be filled at once.
            later = {max(pair) for pair in _ties.overlaps(wanted)}
            files.fill([each for i, each in enumerate(wanted) if i not in later], self._progress)
            for i in sorted(later):
                files.fill([wanted[i]])
        for item, each in planned:
            if each:
                planner.commit_tensor(item, each.read.target)
        others = [item for item, each in planned if not each]
        return super().read_data(dataclasses.replace(plan, items=others), planner)
