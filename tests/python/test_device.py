"""Device memory, from the CUDA test double. Each array's stream has a fill that starts late,
so a call that does not follow that stream loses the race."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

import gpunvme
import numpy as np
import pytest
import safetensors.numpy
import torch
from double import cuda
from gpunvme import _dlpack
from samples import pattern, store
from volume import BUILD, MIB

DATA = pattern(50_000)
FILL = 0x5A
libc = ctypes.CDLL(None)


@pytest.fixture(autouse=True, scope="module")
def context():
    primary = c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(primary), 0)
    cuda("cuCtxSetCurrent", primary)


class Allocation:
    def __init__(self, nbytes):
        self.nbytes, self.address, self.stream = nbytes, c_uint64(), c_void_p()
        cuda("cuMemAlloc_v2", byref(self.address), c_size_t(nbytes))
        cuda("cuStreamCreate", byref(self.stream), 1)  # non-blocking, as PyTorch's are

    def fill_late(self):
        cuda("cuLaunchHostFunc", self.stream, libc.usleep, c_void_p(100_000))
        cuda("cuMemsetD8Async", self.address, FILL, c_size_t(self.nbytes), self.stream)
        return self

    def fetch(self):
        buffer = ctypes.create_string_buffer(self.nbytes)
        cuda("cuCtxSynchronize")
        cuda("cuMemcpyDtoH_v2", buffer, self.address, c_size_t(self.nbytes))
        return buffer.raw


def cuda_array(memory, monkeypatch=None, **fields):
    interface = {
        "version": 3,
        "data": (memory.address.value, False),
        "shape": (2, memory.nbytes // 8),
        "strides": (memory.nbytes // 2, 4),
        "typestr": "<f4",
        "stream": memory.stream.value,
    }
    return types.SimpleNamespace(__cuda_array_interface__=interface | fields)


def dlpack_array(memory, monkeypatch):
    """NumPy's own capsule, turned to the device, from a producer that orders streams as it must."""

    def export(stream, max_version):
        event = c_void_p()
        cuda("cuEventCreate", byref(event), 0)
        cuda("cuEventRecord", event, memory.stream)
        cuda("cuStreamWaitEvent", c_void_p(stream), event, 0)
        capsule = np.empty(memory.nbytes // 4, np.float32).__dlpack__(max_version=max_version)
        tensor, _ = _dlpack._open_capsule(capsule)
        tensor.data, tensor.byte_offset, tensor.device_type = memory.address.value - 64, 64, 2
        return capsule

    array = cuda_array(memory, version=2, stream=None)
    array.__dlpack__, array.__dlpack_device__ = export, lambda: (2, 0)
    return array


def torch_tensor(memory, monkeypatch):
    """PyTorch cannot run on the double, so a CPU tensor claims the memory and its stream."""

    class OnDevice(torch.Tensor):
        device = torch.device("cuda:0")

        def data_ptr(self):
            return memory.address.value

    def current_stream(device):
        assert device == OnDevice.device
        return types.SimpleNamespace(
            cuda_stream=memory.stream.value,
            synchronize=lambda: cuda("cuStreamSynchronize", memory.stream),
        )

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    return torch.empty(memory.nbytes // 4).as_subclass(OnDevice)


@pytest.mark.parametrize("wrap", [cuda_array, dlpack_array, torch_tensor])
def test_calls_follow_the_work_on_the_arrays_stream(folder, wrap, monkeypatch):
    memory = Allocation(40_000)
    array = wrap(memory, monkeypatch)
    with gpunvme.open(store(folder / "f", DATA), "r+") as file:
        memory.fill_late()
        assert file.readinto(array, offset=3) == 40_000
        assert memory.fetch() == DATA[3:40_003]

        memory.fill_late()
        file.gather(range(99, -1, -1), 400, array)
        assert memory.fetch() == b"".join(DATA[i * 400 :][:400] for i in range(99, -1, -1))

        memory.fill_late()
        assert file.write(array, offset=5) == 40_000
        assert file.read() == DATA[:5] + bytes([FILL]) * 40_000 + DATA[40_005:]


@pytest.mark.parametrize("wrap", [cuda_array, torch_tensor])
def test_a_loading_thread_spares_another_threads_capture(folder, wrap, monkeypatch):
    memory, stream, graph = Allocation(40_000), Allocation(1).stream, c_void_p()
    array = wrap(memory, monkeypatch)
    with gpunvme.open(store(folder / "f", DATA)) as file, ThreadPoolExecutor(1) as loader:
        cuda("cuStreamBeginCapture_v2", stream, 0)
        try:
            assert loader.submit(file.readinto, array).result() == 40_000
        finally:
            cuda("cuStreamEndCapture", stream, byref(graph))
    cuda("cuGraphDestroy", graph)
    assert memory.fetch() == DATA[:40_000]


class Segment(Allocation):
    """Chunks side by side in a longer reservation, as with expandable_segments."""

    def __init__(self, nchunks):
        chunk, handle = c_size_t(2 * MIB), c_uint64()
        pinned_on_device_0 = (ctypes.c_int * 8)(1, 0, 1, 0)
        self.nbytes, self.address, self.stream = nchunks * 2 * MIB, c_uint64(), c_void_p()
        zero = c_size_t(0)
        cuda("cuMemAddressReserve", byref(self.address), c_size_t(64 * MIB), zero, zero, zero)
        for at in range(self.address.value, self.address.value + self.nbytes, chunk.value):
            cuda("cuMemCreate", byref(handle), chunk, pinned_on_device_0, zero)
            cuda("cuMemMap", c_uint64(at), chunk, zero, handle, zero)
            cuda("cuMemRelease", handle)


def test_a_thread_with_no_context_reads_into_an_array_of_the_default_stream(scratch):
    memory = Allocation(800)
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        thread = threading.Thread(target=file.readinto, args=[cuda_array(memory, stream=1)])
        thread.start()
        thread.join()
    assert memory.fetch() == DATA[:800]


@pytest.mark.parametrize(
    "fields, error, words",
    [
        ({"data": (4096, True)}, TypeError, "read-only"),
        ({"strides": (0, 4)}, ValueError, "share memory"),
        ({"mask": object()}, TypeError, "mask"),
        ({"shape": (10_000,), "strides": None}, OSError, "past the end"),
    ],
)
def test_a_device_array_that_cannot_be_filled_is_refused(scratch, fields, error, words):
    with gpunvme.open(store(scratch / "f", DATA)) as file, pytest.raises(error, match=words):
        file.readinto(cuda_array(Allocation(800), **fields))


def test_a_strided_array_of_an_unknown_framework_is_moved_by_its_runs(folder):
    memory = Allocation(800).fill_late()
    array = cuda_array(memory, shape=(5, 4, 3), strides=(16, 160, 4))
    array.dtype, array.shape = np.dtype("u4"), (5, 4, 3)
    want = np.full(200, 0x5A5A5A5A, "u4")
    view = np.lib.stride_tricks.as_strided(want, (5, 4, 3), (16, 160, 4))
    with gpunvme.open(store(folder / "f", DATA), "r+") as file:
        assert file.readinto(array, offset=3) == 240
        view[...] = np.frombuffer(DATA[3:243], "u4").reshape(5, 4, 3)
        assert memory.fetch() == want.tobytes()
        assert file.write(array, offset=0) == 240 and file.read(240, 0) == DATA[3:243]

    whole = np.arange(120, dtype="u4").reshape(5, 8, 3)
    safetensors.numpy.save_file({"w": whole}, folder / "whole")
    gpunvme.load_safetensors(folder / "whole", out={"w": array}, slices={"w": np.s_[:, 4:]})
    view[...] = whole[:, 4:]
    assert memory.fetch() == want.tobytes()
    gpunvme.save_safetensors({"w": array}, folder / "part")
    assert np.array_equal(safetensors.numpy.load_file(folder / "part")["w"], view)


def test_a_checkpoint_goes_from_device_to_device(folder):
    source, target = Allocation(8000).fill_late(), Allocation(8000).fill_late()
    array = cuda_array(source)
    array.dtype, array.shape = np.dtype("f4"), (2, 1000)
    gpunvme.save_safetensors({"w": array}, folder / "a.safetensors")
    assert safetensors.numpy.load_file(folder / "a.safetensors")["w"].tobytes() == b"Z" * 8000

    safetensors.numpy.save_file({"w": np.frombuffer(DATA[:8000], "f4")}, folder / "b.safetensors")
    gpunvme.load_safetensors(folder / "b.safetensors", out={"w": cuda_array(target)})
    assert target.fetch() == DATA[:8000]


def test_new_tensors_on_a_device_are_filled_after_their_stream(scratch, monkeypatch):
    memory = Allocation(8000).fill_late()
    tensor = torch_tensor(memory, monkeypatch)
    safetensors.numpy.save_file({"w": np.frombuffer(DATA[:8000], "f4")}, scratch / "f")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch, "empty", lambda shape, dtype, device: {tensor.device: tensor}[device]
    )
    assert gpunvme.load_safetensors(scratch / "f", device=0)["w"] is tensor
    assert memory.fetch() == DATA[:8000]


@pytest.mark.parametrize("allocate", [lambda: Allocation(4 * MIB), lambda: Segment(2)])
def test_the_ssd_writes_large_tensors_into_the_device_itself(
    allocate, make_ssd, make_volume, monkeypatch, closing_stats
):
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")
    monkeypatch.setenv("GNV_SIMT_KERNELS", str(BUILD / "tests/python/libkernels.so"))
    monkeypatch.setattr(gpunvme._bulk, "_REGISTERED_AT_ONCE", 9 * MIB)
    volume = make_volume(devices=[make_ssd().address]).format(size=None).mount()
    arrays = {name: np.frombuffer(pattern(4 * MIB, ord(name)), "f4") for name in "abc"}
    safetensors.numpy.save_file(arrays, volume / "f")
    memories = {name: allocate() for name in arrays}
    out = {name: cuda_array(memory) for name, memory in memories.items()}
    gpunvme.load_safetensors(volume / "f", out=out, require_direct=True)
    assert all(memories[name].fetch() == arrays[name].tobytes() for name in arrays)
    assert closing_stats[0]["bytes_in_place"] > 11 * MIB
