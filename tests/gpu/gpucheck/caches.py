"""Stream calls, batches and the KV store, on CUDA tensors. `device` is "cpu" only in a test."""

import importlib
import types
from typing import Any

from .context import Context
from .tensors import MIB, bytes_of, fill_late, need, noise_file

NPAGES, PAGE_BYTES = 64, 40_000


def streams(context: Context) -> None:
    """The write's tensor is dropped at once, and a later one would get its memory."""
    torch, gpunvme = need("torch"), need("gpunvme")
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        path, data = noise_file(context, 9 * MIB + 77)
        with torch.cuda.stream(stream), gpunvme.open(path, "r+") as file:
            source, target = (
                torch.zeros(n, dtype=torch.uint8, device="cuda") for n in (MIB, 9 * MIB)
            )
            gpunvme.stream_read([(file, target, 0)], stream).result()  # which sets the queues up
            fill_late(source, 2)
            write = gpunvme.stream_write([(file, source, 5)], stream)
            del source
            read = gpunvme.stream_read([(file, target.view(3, -1)[:, 1:], 3)], stream)
            copy = target.view(3, -1)[:, 1:].clone()
            assert (read.result(), write.result()) == ({file: 9 * MIB - 3}, {file: MIB})
        assert bytes_of(copy) == data[3:5] + b"\2" * MIB + data[MIB + 5 : 9 * MIB]


def _pools(device: str) -> list[Any]:
    torch = need("torch")
    return [torch.randint(256, (NPAGES, PAGE_BYTES), device=device).byte() for _ in range(3)]


def store(context: Context, device: str = "cuda") -> None:
    gpunvme, sources, targets = need("gpunvme"), _pools(device), _pools(device)
    ours, theirs = gpunvme.Pages(*sources), gpunvme.Pages(*targets)
    with need("gpunvme.kv").Store(context.folder / "kv", 7 * MIB) as cache:
        fill_late(sources[0][:8], 3)
        keys = [str(i) for i in range(8)]
        stored = cache.put(keys, [ours[8 * i : 8 * i + 8] for i in range(8)])
        assert stored == [True] * 7 + [False]
        assert cache.get(keys, [theirs[i::8] for i in range(8)]) == stored
    for source, target in zip(sources, targets, strict=True):
        for i in range(7):
            assert bytes_of(target[i::8]) == bytes_of(source[8 * i : 8 * i + 8]), f"object {i}"

    path, data = noise_file(context, NPAGES * PAGE_BYTES)
    with gpunvme.open(path) as file, gpunvme.Batch() as batch:
        batch.read((file, page, i * PAGE_BYTES) for i, page in enumerate(targets[0]))
    assert bytes_of(targets[0]) == data, "a batch"


def vllm_worker(context: Context) -> None:
    """The backend under the vLLM that is installed, with PyTorch's own streams and events."""
    torch, _, _ = need("torch"), need("gpunvme"), need("vllm")
    backend = importlib.import_module("gpunvme.kv.vllm")
    sources, targets, root = _pools("cuda"), _pools("cuda"), context.folder / "vllm"
    worker = backend.Worker(
        types.SimpleNamespace(), 1, sources[0].device, None, str(root), {"max_bytes": "1GB"}
    )

    def job(pools: list[Any], is_store: bool) -> None:
        def ops(page: int) -> list[Any]:
            places = enumerate(pool[page].data_ptr() for pool in pools)
            return [backend.FileOp(at, PAGE_BYTES, i * PAGE_BYTES) for i, at in places]

        files = [(f"{root}/m_r0/000/{i:02x}_g0/{i:02x}.bin", ops(i)) for i in range(NPAGES)]
        ready = torch.Event()
        ready.record()
        for completion in worker.submit_io(files, is_store, ready):
            completion.result()

    fill_late(sources[0], 4)
    job(sources, True)
    fill_late(targets[1], 5)
    job(targets, False)
    worker.shutdown()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, sources))
