"""Memory that is not contiguous, and slices of stored tensors, against NumPy and PyTorch."""

import random

import gpunvme
import numpy as np
import pytest
import safetensors.torch
import torch
from samples import assert_same, pattern, raw, store
from test_file import OnlyDLPack

DATA = pattern(20_000)


def random_index(rng, shape):
    def one(length):
        ends = sorted(rng.randint(0, length) for _ in range(2))
        choices = [slice(None), slice(*ends), slice(rng.randrange(-length, length), None, 2)]
        return rng.choice([*choices, rng.randrange(-length, length)])

    index = [one(length) for length in shape]
    if rng.random() < 0.3:
        first = rng.randint(0, len(shape))
        index[first : rng.randint(first, len(shape))] = [...]
    return tuple(index)


def strided_like(rng, shape, dtype):
    """A view of that shape, in any order and with gaps, and the ones that it is a part of."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    base = torch.ones([shape[axis] * steps[axis] + 1 for axis in order], dtype=dtype)
    view = base.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(1, None, step) for step in steps)], base


KINDS = {
    "tensor": lambda view: view,
    "ndarray": lambda view: view.numpy(),
    "buffer": lambda view: memoryview(view.numpy()),
    "dlpack": lambda view: OnlyDLPack(view.numpy()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_moves_the_elements_in_c_order_and_touches_no_gap(scratch, kind):
    rng = random.Random(1)
    with gpunvme.open(store(scratch / "f", DATA), "r+") as file:
        for _ in range(20):
            view, base = strided_like(rng, (5, 6, 7), torch.int16)
            buffer = KINDS[kind](view)
            assert file.readinto(buffer, file.size - 8) == 8
            assert raw(view) == file.read(8, file.size - 8) + b"\1\0" * 206
            file.gather([4, 0, 2, 2, 9], 84, buffer)
            assert raw(view) == b"".join(DATA[84 * i :][:84] for i in (4, 0, 2, 2, 9))
            assert file.readinto(buffer, 3) == 420 and raw(view) == DATA[3:423]
            assert file.write(buffer, 10_000) == 420 and file.read(420, 10_000) == DATA[3:423]
            view.fill_(1)
            assert (base == 1).all()


def test_reversed_and_expanded_arrays_and_rows_of_a_table(scratch):
    with gpunvme.open(store(scratch / "f", DATA), "r+") as file:
        array = np.zeros(9, "u1")
        assert file.readinto(array[::-1]) == 9 and array.tobytes() == DATA[8::-1]
        assert file.write(torch.tensor([1, 2], dtype=torch.uint8).expand(3, 2)) == 6
        assert (file.tell(), file.read(6, 9)) == (15, b"\1\2" * 3)
    np.save(scratch / "t.npy", np.arange(12, dtype="f4").reshape(4, 3))
    with gpunvme.open_npy(scratch / "t.npy", "cpu") as table:
        out = torch.zeros(3, 2).T
        table.gather([3, 1], out)
    assert out.tolist() == [[9, 10, 11], [3, 4, 5]]


@pytest.mark.parametrize("seed", range(3))
def test_any_slice_goes_to_any_layout_and_dtype_and_back(folder, seed, monkeypatch):
    monkeypatch.setattr(gpunvme._bulk, "_STEP_BYTES", [3000, 20_000, 1 << 24][seed])
    monkeypatch.setattr(gpunvme._bulk, "_count_threads", lambda: 4)
    monkeypatch.setattr(gpunvme._bulk, "_WRITTEN_AT_ONCE", 50_000)
    rng, path = random.Random(seed), folder / "f"
    torch.manual_seed(seed)
    shapes = [(), (900,), (7, 3000), (300, 9), (5, 6, 7), (3, 2, 1500), (4, 1, 5, 6)] * 4
    stored = {str(i): torch.randn(shape) for i, shape in enumerate(shapes)}
    safetensors.torch.save_file(stored, path)
    slices = {name: random_index(rng, tensor.shape) for name, tensor in stored.items()}
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        want = {name: tensor[slices[name]].to(dtype) for name, tensor in stored.items()}
        assert_same(gpunvme.load_safetensors(path, slices=slices, dtype=dtype), want)
        arrays = gpunvme.load_safetensors(path, slices=slices, dtype=str(dtype)[6:])
        assert all(arrays[name].tobytes() == raw(want[name]) for name in want)

        made = {name: strided_like(rng, tensor.shape, dtype) for name, tensor in want.items()}
        out = {name: view for name, (view, _) in made.items()}
        gpunvme.load_safetensors(path, slices=slices, dtype=dtype, out=out)
        assert_same(out, want)
        gpunvme.save_safetensors(out, folder / "saved")
        assert_same(safetensors.torch.load_file(folder / "saved"), want)
        for view, base in made.values():
            view.fill_(1)
            assert (base == 1).all()


def test_a_model_with_channels_last_transposed_and_sliced_weights_is_restored(folder):
    def make():
        fused, tied = torch.randn(6, 10), torch.randn(4, 7)
        state = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last).state_dict()
        halves = {"left": fused[:, :4], "right": fused[:, 4:]}
        return {**state, **halves, "t": torch.randn(8, 3).T, "encode": tied, "decode": tied.T}

    saved = make()
    gpunvme.save_safetensors(saved, folder / "f")
    with torch.inference_mode():
        frozen = make()
    for out in (make(), frozen):
        assert_same(gpunvme.load_safetensors(folder / "f", out=out), saved)

    area = torch.zeros(6, 10)
    with pytest.raises(ValueError, match="'left' and 'right' overlap"):
        gpunvme.load_safetensors(folder / "f", out={"left": area[:, :4], "right": area[:, 3:9]})
    gpunvme.save_safetensors(saved | {"decode": saved["encode"].reshape(7, 4)}, folder / "f")
    with pytest.raises(ValueError, match="tied in memory, but differ"):
        gpunvme.load_safetensors(folder / "f", out=make())
