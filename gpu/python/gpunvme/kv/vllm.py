"""A backend for vLLM's FSOffloadingSpec. Its fs_backend_module_path is this module's name."""

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.kv_offload.fs.worker import FileOp, FSOffloadingWorker

from ._blocks import Blocks, Ranges

_LEVELS = (r".+_r\d+", r"[0-9a-f]{3}", r"[0-9a-f]{2}_g\d+", r"[0-9a-f]+\.bin")  # FileMapper's
_THREADS = 4  # each way
_log = init_logger("vllm.gpunvme")


def _check_config(extra_config: Mapping[str, Any]) -> None:
    """A load may fail at any time, since vLLM's scheduler hears of no eviction or damage before."""
    if "max_bytes" not in extra_config:
        raise ValueError('kv_connector_extra_config needs a bound, such as "max_bytes": "2TB"')
    if int(extra_config.get("sync_load_budget_bytes", 0)):
        raise ValueError(
            "with sync_load_budget_bytes, one evicted or damaged block would stop the engine; "
            "remove it from kv_connector_extra_config"
        )
    module = sys.modules.get("vllm.config")  # which a program that uses only the spec lacks
    config = module and module.get_current_vllm_config_or_none()
    if config and config.kv_transfer_config.kv_load_failure_policy != "recompute":
        _log.warning(
            "gpunvme: a request will fail if a block of its has been evicted or damaged; add "
            '"kv_load_failure_policy": "recompute" to --kv-transfer-config'
        )


class Worker(FSOffloadingWorker):  # type: ignore[misc]
    """Each job is one scatter call. A thread makes it, since opening files would hold a step up."""

    extra_config_keys = frozenset({"max_bytes"})

    def __init__(
        self,
        file_mapper: Any,
        blocks_per_file: int,
        device: torch.device,
        kv_caches: Any,
        root_dir: str,
        extra_config: Mapping[str, Any],
    ) -> None:
        super().__init__(file_mapper=file_mapper, blocks_per_file=blocks_per_file)
        _check_config(extra_config)
        self.blocks = Blocks(root_dir, extra_config["max_bytes"], _LEVELS)
        self._kv_caches = kv_caches  # whose memory the jobs use
        self._device, self._thread = device, threading.local()
        self._stores, self._loads = (ThreadPoolExecutor(_THREADS, "gpunvme") for _ in range(2))

    def submit_io(
        self, file_ops: list[tuple[str, list[FileOp]]], is_store: bool, ready_event: Any
    ) -> list[Future[None]]:
        if is_store:
            return [self._stores.submit(self._run, self.blocks.store, file_ops, ready_event)]
        return [self._loads.submit(self._run, self.blocks.load, file_ops, ready_event)]

    def _run(
        self,
        move: Callable[[Mapping[str, Ranges], Any], None],
        file_ops: list[tuple[str, list[FileOp]]],
        ready_event: Any,
    ) -> None:
        if not hasattr(self._thread, "stream"):
            torch.cuda.set_device(self._device)
            self._thread.stream = torch.cuda.Stream(self._device)
        self._thread.stream.wait_event(ready_event)
        files: dict[str, list[tuple[int, int, int]]] = {}
        for path, ops in file_ops:
            files.setdefault(path, []).extend(
                (o.device_ptr, o.size_bytes, o.file_offset) for o in ops
            )
        move(files, self._thread.stream)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """A store that failed must not end the engine. get_finished() reports it."""
        for job_id in job_ids:
            with contextlib.suppress(OSError):
                self.wait({job_id})

    def shutdown(self) -> None:
        self._stores.shutdown()
        self._loads.shutdown()
        self._transfers.clear()
        with contextlib.suppress(OSError, ValueError):
            _log.info("gpunvme: %s", self.blocks.stats())
        self.blocks.close()
