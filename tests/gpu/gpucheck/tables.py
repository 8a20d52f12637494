"""Tables and JIT kernels on a GPU. `device` is "cpu" only in the tests of these cases."""

import contextlib
import io
import runpy
import sys
import time
from typing import Any

from .context import BUNDLE, Context, figure
from .tensors import MIB, bytes_of, need, noise_file

NROWS, WIDTH = 200_000, 80  # 160 bytes of bfloat16


def make_embedding(context: Context, device: str, cache_bytes: int) -> tuple[Any, Any]:
    """Gives it with its table, which is in four tensors of several files."""
    torch, gpunvme = need("torch"), need("gpunvme")
    want = torch.randn(NROWS if device == "cuda" else 4000, WIDTH).bfloat16()
    index = context.folder / f"cache-{cache_bytes}.safetensors.index.json"
    parts = {f"shard_{i}": part for i, part in enumerate(want.chunk(4))}
    gpunvme.save_safetensors(parts, index, max_shard_bytes=want.nbytes // 3)
    embedding = need("gpunvme.torch").Embedding(
        index, "shard_*", mode="r+", cache_bytes=cache_bytes
    )
    assert embedding.table.file.path_name == context.path, embedding.table.file.path_reason
    return embedding.to(device), want.to(device)


def lookups(context: Context, device: str = "cuda") -> None:
    """On two streams, compiled, after updates, and with a bad id."""
    torch = need("torch")
    backend = torch.get_device_module(device)
    for cache_bytes in (0, MIB):
        embedding, want = make_embedding(context, device, cache_bytes)
        compiled = torch.compile(embedding, backend="aot_eager", fullgraph=True)
        for stream in (backend.current_stream(), backend.Stream()):
            backend.synchronize()
            with backend.stream(stream):
                for count, run in ((48, embedding), (len(want) // 2, embedding), (48, compiled)):
                    ids = (torch.rand(count, device=device) ** 4 * (len(want) - 1)).long()
                    assert bytes_of(run(ids)) == bytes_of(want[ids]), f"{count} rows"
                    embedding.table[ids[:1]] = want[ids[:1]] = -want[ids[:1]]
                    assert bytes_of(run(ids)) == bytes_of(want[ids]), "rows after an update"
        try:
            rows = embedding(torch.tensor([len(want), 0], device=device))
            assert rows[0].isnan().all() and bytes_of(rows[1]) == bytes_of(want[0])
            embedding.check()
        except IndexError:
            embedding.table.close()
        else:
            raise AssertionError("a bad id went unreported")


def graph(context: Context) -> None:
    """Replays see new ids, and updates that another handle makes."""
    torch = need("torch")
    for cache_bytes in (0, MIB):
        embedding, want = make_embedding(context, "cuda", cache_bytes)
        ids, captured = torch.zeros(48, dtype=torch.long, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            rows = embedding(ids)
        with need("copy").copy(embedding.table) as other:
            for turn in range(50):
                ids.random_(100)
                captured.replay()
                assert bytes_of(rows) == bytes_of(want[ids]), f"replay {turn}"
                if turn % 10 == 9:
                    other[:100] = want[:100] = want[:100] + 1
        embedding.table.close()


def time_lookups(context: Context, device: str = "cuda") -> None:
    """Beside the same ids copied to the host, read there, and copied back."""
    torch = need("torch")
    embedding, want = make_embedding(context, device, 0)

    def rate(run: Any, count: int, nrounds: int) -> float:
        batches = torch.randint(len(want), (nrounds + 1, count), device=device)
        run(batches[0]).cpu()
        start = time.perf_counter()
        for ids in batches[1:]:
            rows = run(ids)
        torch.get_device_module(device).synchronize()
        elapsed = time.perf_counter() - start
        assert bytes_of(rows) == bytes_of(want[batches[-1]])
        return float(nrounds * rows.nbytes / elapsed / 1e6)

    for count, nrounds in ((48, 200), (len(want) // 2, 3)):
        by_host = rate(lambda ids: embedding(ids.cpu()).to(device), count, nrounds)
        figure(f"Embedding, {count} ids by the host", by_host)
        figure(f"Embedding, {count} ids on the GPU", rate(embedding, count, nrounds), by_host)
    embedding.table.close()


def jit_example(name: str, client: str, context: Context) -> None:
    need(client), need("gpunvme")
    (path, data), ids = noise_file(context, MIB), [4095, 0, *range(7, 4000, 13)]
    sys.argv = [name, str(path), *map(str, ids)]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        runpy.run_path(str(BUNDLE / "examples" / f"{name}.py"), run_name="__main__")
    assert said.getvalue().split() == [data[256 * i : 256 * i + 256].hex() for i in ids]
