"""An L2 adapter for LMCache, of the type "plugin". Its module_path is this module's name."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import AdapterUsage, L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

from .._memory import Memory
from ._store import Store

_THREADS = 4  # for each kind of task
_log = logging.getLogger("gpunvme.kv")


def _texts(keys: list[Any]) -> list[str]:
    return list(map(encode_storage_key, keys))


def _memories(objects: list[Any]) -> list[Memory]:
    return [Memory(each.data_ptr, each.get_size(), each) for each in objects]


def _bitmap(flags: list[bool]) -> Any:
    bitmap = Bitmap(len(flags))
    for i in itertools.compress(itertools.count(), flags):
        bitmap.set(i)
    return bitmap


class _Tasks:
    """LMCache's tasks of one kind: their threads, their results, and the descriptor it polls."""

    def __init__(self) -> None:
        self.notifier = create_event_notifier()
        self._threads = ThreadPoolExecutor(_THREADS, "gpunvme")
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._results: dict[int, Any] = {}

    def submit(self, work: Callable[[], Any], failure: Any) -> int:
        def run() -> None:
            try:
                result = work()
            except Exception:
                _log.exception("a task of LMCache's has failed")
                result = failure
            with self._lock:
                self._results[number] = result
            self.notifier.notify()

        with self._lock:
            number = next(self._numbers)
        self._threads.submit(run)
        return number

    def take(self, number: int) -> Any:
        with self._lock:
            return self._results.pop(number, None)

    def take_all(self) -> dict[int, Any]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        self._threads.shutdown()
        self.notifier.close()


class Adapter(L2AdapterInterface):  # type: ignore[misc]
    """The store evicts for itself, so LMCache is given no capacity to enforce."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        super().__init__()
        if set(params) != {"folder", "max_bytes"}:
            raise ValueError(f"adapter_params must be folder and max_bytes, and not {list(params)}")
        self.store = Store(params["folder"], params["max_bytes"])
        self._stores, self._lookups, self._loads = _Tasks(), _Tasks(), _Tasks()

    def get_store_event_fd(self) -> int:
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[Any], objects: list[Any]) -> int:
        def store() -> Any:
            memories = _memories(objects)
            stored = self.store.put(_texts(keys), memories, replace=False)
            sizes = [memory.nbytes for memory in itertools.compress(memories, stored)]
            self._notify_keys_stored(list(itertools.compress(keys, stored)), sizes)
            return L2StoreResult(all(stored), sum(sizes))

        return self._stores.submit(store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(self, keys: list[Any], group_layout_descs: Any) -> int:
        return self._lookups.submit(
            lambda: _bitmap(self.store.pin(_texts(keys))), Bitmap(len(keys))
        )

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[Any]) -> None:
        self.store.unpin(_texts(keys))

    def submit_load_task(self, keys: list[Any], objects: list[Any]) -> int:
        def load() -> Any:
            found = self.store.get(_texts(keys), _memories(objects))
            self._notify_keys_accessed(list(itertools.compress(keys, found)))
            return _bitmap(found)

        return self._loads.submit(load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.take(task_id)

    def submit_touch(self, keys: list[Any]) -> None:
        self.store.touch(_texts(keys))
        super().submit_touch(keys)

    def delete(self, keys: list[Any]) -> None:
        texts = _texts(keys)
        sizes, deleted = self.store.sizes(texts), self.store.delete(texts)
        freed = [nbytes or 0 for nbytes in itertools.compress(sizes, deleted)]
        self._notify_keys_deleted(list(itertools.compress(keys, deleted)), freed)

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.LOCAL)

    def get_usage(self) -> Any:
        return AdapterUsage(self.report_status().get("bytes", 0), self.store.max_bytes)

    def report_status(self) -> dict[str, Any]:
        try:
            return {"is_healthy": True, "path": self.store.path_name, **self.store.stats()}
        except OSError as error:
            return {"is_healthy": False, "error": str(error)}

    def close(self) -> None:
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()
        self.store.close()
