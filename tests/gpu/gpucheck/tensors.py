"""The Python package on CUDA tensors. `device` is "cpu" only in the tests of these cases."""

import ctypes
import gc
import importlib
import importlib.util
import os
import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import weights
from .context import BUNDLE, Context, figure, skip

MIB = 1 << 20
NTRIES = 3


def need(name: str) -> Any:
    if not importlib.util.find_spec(name.partition(".")[0]):
        skip(f"this Python has no {name}")
    if name == "gpunvme" and (library := BUNDLE / "lib/libgpunvme.so.0").exists():
        ctypes.CDLL(str(library))  # the package then finds it by name
    return importlib.import_module(name)


def noise_file(context: Context, nbytes: int) -> tuple[Path, bytes]:
    data = random.Random(1).randbytes(nbytes)
    (context.folder / "noise").write_bytes(data)
    return context.folder / "noise", data


def checkpoint(context: Context) -> Path:
    path = context.folder / "model.safetensors"
    if context.file and context.file.suffix == ".safetensors":
        return shutil.copyfile(context.file, path)
    print("the checkpoint is generated")
    return weights.generate(path, context.mib)


def bytes_of(tensor: Any) -> bytes:
    """Tensors are compared as bytes, since a NaN equals nothing."""
    return tensor.cpu().contiguous().reshape(-1).view(need("torch").uint8).numpy().tobytes()


def assert_same(got: dict[str, Any], want: dict[str, Any], device: str) -> None:
    assert got.keys() == want.keys()
    for name, tensor in got.items():
        assert tensor.device.type == device, f"{name} is on {tensor.device}"
        assert (tensor.dtype, tensor.shape) == (want[name].dtype, want[name].shape), name
        assert bytes_of(tensor) == bytes_of(want[name]), f"{name} has the wrong bytes"


def host_bytes(context: Context) -> None:
    path, data = noise_file(context, MIB + 5)
    with need("gpunvme").open(path, "r+") as file:
        assert file.path_name == context.path, file.path_reason
        assert file.read(offset=3) == data[3:]
        file.write(data, offset=7)
    assert path.read_bytes() == data[:7] + data


def fill_late(tensor: Any, value: int) -> None:
    """On the current stream, after about 0.1 s: a call that does not wait for it loses the race."""
    if tensor.is_cuda:
        need("torch").cuda._sleep(200_000_000)
    tensor.fill_(value)


def move_a_tensor(context: Context, device: str, nbytes: int) -> None:
    """Reads, gathers and writes at ragged offsets, on the default stream and on another."""
    torch, gpunvme = need("torch"), need("gpunvme")
    backend = torch.get_device_module(device)
    tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
    ids = random.Random(2).choices(range(nbytes // 400), k=1000)
    for stream in (backend.current_stream(), backend.Stream()):
        path, data = noise_file(context, nbytes)
        with backend.stream(stream), gpunvme.open(path, "r+") as file:
            assert file.path_name == context.path, file.path_reason
            fill_late(tensor, 1)
            assert file.readinto(tensor[1:], offset=3) == nbytes - 3
            assert bytes_of(tensor) == b"\1" + data[3:] + b"\1\1", "a read"
            rows = file.gather(torch.tensor(ids, device=device), 400)
            assert rows.device == tensor.device
            assert bytes_of(rows) == b"".join(data[400 * i : 400 * i + 400] for i in ids), "rows"
            fill_late(tensor[: nbytes // 2], 2)
            assert file.write(tensor, offset=5) == nbytes
            assert path.read_bytes() == data[:5] + bytes_of(tensor), "a write"


def move_a_checkpoint(context: Context, device: str) -> None:
    torch, gpunvme, reference = need("torch"), need("gpunvme"), need("safetensors.torch")
    path, copy = checkpoint(context), context.folder / "copy.safetensors"
    want = reference.load_file(path)
    got = gpunvme.load_safetensors(path, device=device)
    assert_same(got, want, device)
    gpunvme.save_safetensors(got, copy)
    assert_same(reference.load_file(copy), want, "cpu")
    out = {name: torch.zeros_like(tensor) for name, tensor in got.items()}
    gpunvme.load_safetensors(path, out=out)
    assert_same(out, want, device)


def plain(context: Context, device: str = "cuda") -> None:
    move_a_tensor(context, device, 9 * MIB + 77)
    move_a_checkpoint(context, device)


def expandable(context: Context, device: str = "cuda") -> None:
    """PyTorch maps such segments in chunks of 20 MiB, so the tensor spans several."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    torch = need("torch")
    first = torch.empty(3 * MIB, dtype=torch.uint8, device=device)
    if first.is_cuda and not any(s["is_expandable"] for s in torch.cuda.memory_snapshot()):
        skip("PyTorch makes no expandable segments here")
    move_a_tensor(context, device, 50 * MIB + 77)
    move_a_checkpoint(context, device)


def beside_a_capture(context: Context, device: str = "cuda") -> None:
    """A thread loads tensors while another captures a graph, and both must come out right. The
    capture is in PyTorch's default mode, which forbids every thread to allocate or to wait."""
    torch, gpunvme, reference = need("torch"), need("gpunvme"), need("safetensors.torch")
    backend = torch.get_device_module(device)
    (path, data), model = noise_file(context, 9 * MIB + 77), checkpoint(context)
    want = reference.load_file(model)
    tensor = torch.empty(len(data), dtype=torch.uint8, device=device)
    ids = torch.tensor([2, 0], device=device)
    total = torch.zeros(1000, device=device)
    total += 1  # loads the kernel, before any capture

    def load(stream: Any) -> tuple[Any, dict[str, Any]]:
        with backend.stream(stream), gpunvme.open(path) as file:
            assert file.readinto(tensor, offset=0) == len(data)
            return file.gather(ids, 400), gpunvme.load_safetensors(model, device=device)

    for stream in (backend.current_stream(), backend.Stream()):
        tensor.zero_()
        graph = torch.cuda.CUDAGraph()
        with ThreadPoolExecutor(1) as loader, torch.cuda.graph(graph):
            total += 1
            rows, got = loader.submit(load, stream).result()
            total += 2
        assert bytes_of(tensor) == data and bytes_of(rows) == data[800:1200] + data[:400]
        assert_same(got, want, device)
        total.zero_()
        graph.replay()
        assert total.tolist() == [3] * 1000, "the graph is wrong"


def cupy_arrays(context: Context, module: str = "cupy") -> None:
    xp, gpunvme = need(module), need("gpunvme")
    path, data = noise_file(context, 9 * MIB + 77)
    array = xp.zeros(len(data) - 3, "uint8")
    with gpunvme.open(path, "r+") as file:
        assert file.readinto(array, offset=3) == array.size
        assert array.tobytes() == data[3:]
        assert file.write(array, offset=5) == array.size
    assert path.read_bytes() == data[:5] + data[3:]
    columns = xp.zeros((1000, 30), "uint8")[:, ::3].T
    with gpunvme.open(path, "r+") as file:
        assert file.readinto(columns, offset=5) == file.write(columns, offset=0) == columns.size
    assert columns.copy("C").tobytes() == path.read_bytes()[:10_000] == data[3:10_003], "strided"


def drop_cache(path: Path) -> None:
    gc.collect()  # pages that are still mapped would stay
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_loading(context: Context, device: str = "cuda") -> None:
    """Each loader's best cold load, until the tensors are on the device."""
    torch, gpunvme, reference = need("torch"), need("gpunvme"), need("safetensors.torch")
    path = checkpoint(context)
    want = {name: tensor.clone() for name, tensor in reference.load_file(path).items()}

    def rate(load: Callable[..., dict[str, Any]]) -> float:
        drop_cache(path)
        start = time.perf_counter()
        got = load(path, device=device)
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
        assert_same(got, want, device)
        for tensor in got.values() if device == "cuda" else ():
            tensor.zero_()  # the next load gets this memory, and must not pass on these bytes
        return path.stat().st_size / seconds / 1e6

    baseline = max(rate(reference.load_file) for _ in range(NTRIES))
    figure("safetensors.torch.load_file", baseline, baseline)
    ours = max(rate(gpunvme.load_safetensors) for _ in range(NTRIES))
    figure("gpunvme.load_safetensors", ours, baseline)
