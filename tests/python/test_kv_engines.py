"""The store's adapters, under vLLM's and LMCache's own code."""

import argparse
import ctypes
import itertools
import json
import os
import resource
import select
import sys
import time
import types

import gpunvme
import numpy as np
import pytest
import torch
from samples import pattern
from test_device import FILL, Allocation, context, cuda  # noqa: F401
from test_kv import flip_on_disk, its_volume  # noqa: F401
from test_lists import hold_up, kernels  # noqa: F401
from volume import KIB, ROOT, wait_until

sys.path.append(str(ROOT / ".venv/engines"))

PAGE_BYTES, NLAYERS, NBLOCKS = 5000, 2, 16  # a file has two blocks, and so takes 20 KiB


class Vllm:
    """vLLM's scheduler side and worker side, as its connector drives them."""

    def __init__(self, folder, **extra):
        from vllm.v1.kv_offload import base, config, factory

        self.base, self.jobs = base, itertools.count()
        extra = {
            "spec_name": "FSOffloadingSpec",
            "root_dir": f"{folder}/",
            "fs_backend": "Worker",
            "fs_backend_module_path": "gpunvme.kv.vllm",
        } | extra
        self.spec = factory.OffloadingSpecFactory.create_spec(
            config.OffloadingConfig(
                groups=(config.OffloadingGroupConfig(16, ("a", "b"), 0),),
                worker_kv_bytes_per_block=PAGE_BYTES * NLAYERS,
                enable_kv_cache_events=False,
                extra_config=extra,
                engine_id="engine",
                model=config.OffloadingModelConfig("org/model", "float16"),
                cache=config.OffloadingCacheConfig(16, 2),
                parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, True),
            )
        )
        assert {"max_bytes"} <= self.spec.get_extra_config_keys(extra)
        self.layers = [Allocation(PAGE_BYTES * NBLOCKS) for _ in range(NLAYERS)]
        tensors = [
            types.SimpleNamespace(
                device="cuda:0",
                data_ptr=lambda m=memory: m.address.value,
                stride=lambda _: PAGE_BYTES,
            )
            for memory in self.layers
        ]
        self.caches = base.CanonicalKVCaches(
            [base.CanonicalKVCacheTensor(tensor, PAGE_BYTES) for tensor in tensors],
            [[base.CanonicalKVCacheRef(i, PAGE_BYTES) for i in range(NLAYERS)]],
        )
        self.worker = self.spec.get_worker(self.caches)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.worker.shutdown()

    def keys(self, hashes):
        return [self.base.make_offload_key(pattern(32, each), 0) for each in hashes]

    def path(self, name):
        return ROOT / self.spec.file_mapper.get_file_name(self.keys([name])[0])

    def found(self, hashes):
        from vllm.v1.kv_offload.fs.lookup import FsAsyncLookupManager

        lookup = FsAsyncLookupManager(self.spec.file_mapper, "fs", all_ranks=True)
        found = lookup.batch_lookup(self.keys(hashes), None)
        lookup.shutdown()
        return "".join(itertools.compress(hashes, found))

    def compute(self, seed):
        for i, memory in enumerate(self.layers):
            data = pattern(memory.nbytes, seed + i)
            cuda("cuMemcpyHtoD_v2", memory.address, data, ctypes.c_size_t(len(data)))

    def blocks(self, ids):
        return [
            np.frombuffer(m.fetch(), "u1").reshape(NBLOCKS, -1)[ids].tobytes() for m in self.layers
        ]

    def submit(self, is_store, hashes, ids, first_block=0):
        from vllm.v1.kv_offload.fs.common import FSLoadStoreSpec
        from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

        blocks = self.base.GPULoadStoreSpec(ids, [len(ids)], [first_block])
        ends = resolve_device_pointers(blocks, self.caches), FSLoadStoreSpec(self.keys(hashes))
        job = next(self.jobs)
        assert (
            self.worker.submit_store(job, *ends)
            if is_store
            else self.worker.submit_load(job, *ends[::-1])
        )
        return job

    def finish(self, job):
        self.worker.make_compute_wait({job})
        (result,) = self.worker.get_finished()
        return result.success

    def store(self, *args):
        return self.finish(self.submit(True, *args))

    def load(self, *args):
        return self.finish(self.submit(False, *args))


@pytest.fixture
def compute_stream(monkeypatch, kernels):  # noqa: F811
    """PyTorch cannot run on the test double, so its streams and events are the double's."""
    primary, compute = ctypes.c_void_p(), Allocation(1).stream
    cuda("cuCtxGetCurrent", ctypes.byref(primary))

    class Event:
        def record(self):
            self.handle = ctypes.c_void_p()
            cuda("cuEventCreate", ctypes.byref(self.handle), 0)
            cuda("cuEventRecord", self.handle, compute)

    class Stream:
        def __init__(self, device):
            self.cuda_stream = Allocation(1).stream.value

        def wait_event(self, event):
            cuda("cuStreamWaitEvent", ctypes.c_void_p(self.cuda_stream), event.handle, 0)

    # Either would import all of vLLM: for a layout that is not used here, and to log on one rank.
    unused = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.canonical_mapping"
    monkeypatch.setitem(sys.modules, unused, types.SimpleNamespace(canonical_format_id=None))
    monkeypatch.setattr("vllm.logger._should_log_with_scope", lambda scope: True)
    __import__("vllm.v1.kv_offload.fs.spec")
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: cuda("cuCtxSetCurrent", primary))
    return compute


def test_vllm_stores_and_loads_a_job_by_one_scatter_call(folder, compute_stream, monkeypatch):
    calls, scatter = [], gpunvme._lib.lib.gnv_stream_scatter
    counted = lambda *args: calls.append(1) or scatter(*args)  # noqa: E731
    monkeypatch.setattr(gpunvme._lib.lib, "gnv_stream_scatter", counted)
    with Vllm(folder / "kv", max_bytes="1GB") as vllm:
        vllm.compute(1)
        want = vllm.blocks([3, 9, 4, 0, 15, 7])
        assert vllm.store("abc", [3, 9, 4, 0, 15, 7]) and len(calls) == 1
        assert vllm.path("a").read_bytes()[:20_000] == want[0][:10_000] + want[1][:10_000]
    with Vllm(folder / "kv", max_bytes="1GB") as vllm:
        assert vllm.found("abcd") == "abc"
        assert vllm.load("abc", [1, 2, 8, 5, 6], 1) and len(calls) == 2
        assert vllm.blocks([1, 2, 8, 5, 6]) == [layer[PAGE_BYTES:] for layer in want]


def test_vllms_job_follows_its_step_and_has_no_file_until_it_is_whole(folder, compute_stream):
    with Vllm(folder / "kv", max_bytes="1GB") as vllm:
        assert vllm.store("z", [0, 1])
        go = hold_up(compute_stream)
        for memory in vllm.layers:
            cuda("cuMemsetD8Async", memory.address, FILL, ctypes.c_size_t(10_000), compute_stream)
        job = vllm.submit(True, "a", [0, 1])
        wait_until(lambda: os.listdir(folder / "kv/.gpunvme/drafts"), "the job has begun")
        time.sleep(0.05)
        assert vllm.found("a") == "" and vllm.worker.get_finished() == []
        go()
        assert vllm.finish(job) and vllm.path("a").read_bytes()[:20_000] == bytes([FILL]) * 20_000
    (folder / "kv/.gpunvme/drafts/of-a-dead-process.0").write_text("half")
    with Vllm(folder / "kv", max_bytes="1GB"):
        assert not os.listdir(folder / "kv/.gpunvme/drafts")


def test_vllms_files_are_bounded_and_evicted(folder, compute_stream):
    with pytest.raises(ValueError, match="max_bytes"):
        Vllm(folder / "kv")
    with Vllm(folder / "kv", max_bytes=60 * KIB) as vllm:
        assert all(vllm.store(name, [0, 1]) for name in "abc") and vllm.load("a", [0, 1])
        assert vllm.store("d", [0, 1]) and vllm.found("abcd") == "acd"
        assert not vllm.path("b").parent.exists() and not vllm.load("ab", [0, 1, 2, 3])
        assert not vllm.store("wxyz", list(range(8))) and vllm.found("acdwxyz") == "wxy"
    (folder / "kv/.gpunvme/index").unlink()
    with Vllm(folder / "kv", max_bytes=20 * KIB) as vllm:
        assert len(vllm.found("wxy")) == 1


def test_vllms_job_may_have_more_files_than_a_process_may_open(
    scratch, compute_stream, monkeypatch
):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (96, 96))
    with Vllm(scratch, max_bytes="1GB") as vllm:
        vllm.compute(1)
        want = vllm.blocks(list(range(16)))
        assert vllm.store("abcdefgh", list(range(16)))
        vllm.compute(5)
        assert vllm.load("abcdefgh", list(range(16))) and vllm.blocks(list(range(16))) == want


@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_vllm_is_told_of_damage_and_stores_again(folder, its_volume, compute_stream, harm):  # noqa: F811
    with Vllm(folder / "kv", max_bytes="1GB") as vllm:
        vllm.compute(1)
        assert vllm.store("ab", [0, 1, 2, 3])
    flip_on_disk(its_volume, vllm.path("b")) if harm == "flip" else os.truncate(
        vllm.path("b"), 9000
    )
    with Vllm(folder / "kv", max_bytes="1GB") as vllm:
        assert not vllm.load("ab", [0, 1, 2, 3]) and vllm.found("ab") == "a"
        assert vllm.worker.blocks.stats()["damaged"] == 1
        assert vllm.store("ab", [0, 1, 2, 3]) and vllm.load("ab", [4, 5, 6, 7])


def test_vllm_settings_that_cannot_bear_a_miss_are_named(scratch, compute_stream, monkeypatch):
    with pytest.raises(ValueError, match="sync_load_budget_bytes"):
        Vllm(scratch, max_bytes="1GB", sync_load_budget_bytes=4096)
    warnings, transfer = [], types.SimpleNamespace()
    config = types.SimpleNamespace(kv_transfer_config=transfer)
    module = types.SimpleNamespace(get_current_vllm_config_or_none=lambda: config)
    monkeypatch.setitem(sys.modules, "vllm.config", module)
    monkeypatch.setattr("gpunvme.kv.vllm._log.warning", warnings.append)
    for transfer.kv_load_failure_policy in ("fail", "recompute"):
        with Vllm(scratch, max_bytes="1GB"):
            assert len(warnings) == 1 and "kv_load_failure_policy" in warnings[0]


def test_vllms_manager_forgets_a_block_whose_load_has_failed(scratch, compute_stream):
    """So with either policy, a damaged block costs no more than the request that met it."""
    with Vllm(scratch, max_bytes="1GB") as vllm:
        base, manager, keys = vllm.base, vllm.spec.get_manager(), vllm.keys("a")
        context = base.ReqContext("request")
        assert vllm.store("a", [0, 1])
        manager.complete_store(keys, context, trigger=None)
        assert manager.lookup(keys[0], context) == base.LookupResult.HIT
        flip_on_disk(None, vllm.path("a"))
        load = types.SimpleNamespace(trigger=None, keys=keys, success=vllm.load("a", [0, 1]))
        manager.on_step_end(types.SimpleNamespace(transfers=[load]))
        assert manager.prepare_store(keys, context, trigger=None).keys_to_store == keys
        assert vllm.store("a", [0, 1]) and vllm.load("a", [0, 1])
        manager.shutdown()


def lmcache_spec(folder, max_bytes):
    return json.dumps(
        {
            "type": "plugin",
            "module_path": "gpunvme.kv.lmcache",
            "class_name": "Adapter",
            "adapter_params": {"folder": str(folder), "max_bytes": max_bytes},
        }
    )


def test_lmcaches_own_benchmark_verifies_the_adapter(folder, monkeypatch, capsys):
    from lmcache.cli.commands.bench.l2_adapter_bench import command

    parser, reports = argparse.ArgumentParser(), []
    command.add_l2_arguments(parser)
    monkeypatch.setattr(
        command, "_emit_l2_adapter_metrics", lambda **all: reports.extend(all["results"])
    )
    words = (
        "--no-skip-verify --in-flight 3 --num-keys 4 --rounds 2 --lookup-max-hit-rate 0.5".split()
    )
    args = parser.parse_args([*words, "--l2-adapter", lmcache_spec(folder / "kv", "1GB")])
    command.run_l2_adapter_bench(None, args)
    assert [report.total_success for report in reports] == [24, 12, 24]
    assert "All 12 keys data verified OK" in capsys.readouterr().out


def test_lmcache_locks_evicts_deletes_and_misses_on_damage(scratch):
    from lmcache.cli.commands.bench.l2_adapter_bench import data
    from lmcache.v1.distributed.api import ObjectKey
    from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter

    args = argparse.Namespace(l2_adapter=[lmcache_spec(scratch, 36 * KIB)])
    adapter = create_l2_adapter(config.parse_args_to_l2_adapters_config(args).adapters[0])
    keys = [ObjectKey(b"same", "org/model", 0, cache_salt=salt) for salt in "abcde"]
    objects = data.make_memory_objects(torch.empty(50_000, dtype=torch.uint8), 5, 10_000, 0, 1)

    def store(part):
        task = adapter.submit_store_task(keys[part], objects[part])
        assert data.wait_eventfd(adapter.get_store_event_fd())
        return adapter.pop_completed_store_tasks()[task].is_successful()

    def ask(submit, fd, query, *args):
        task = submit(*args)
        assert data.wait_eventfd(fd) and not select.select([fd], [], [], 0)[0]
        bitmap = query(task)
        assert query(task) is None
        return bitmap.get_indices_list()

    def lock(some):
        calls = adapter.submit_lookup_and_lock_task, adapter.get_lookup_and_lock_event_fd()
        return ask(*calls, adapter.query_lookup_and_lock_result, some, {})

    def load():
        calls = adapter.submit_load_task, adapter.get_load_event_fd(), adapter.query_load_result
        return ask(*calls, keys, objects)

    assert store(slice(3)) and lock(keys) == [0, 1, 2] and not store(slice(3, 4))
    adapter.submit_unlock(keys[:2])
    adapter.submit_touch(keys[1:2])
    assert store(slice(3, 4)) and load() == [1, 2, 3] and adapter.get_usage().usage_fraction == 1
    adapter.delete(keys[:2])
    flip_on_disk(None, next(scratch.glob("*.kv")))
    assert len(load()) == 1
    assert adapter.report_status().items() >= {"is_healthy": True, "damaged": 1}.items()
    adapter.close()
