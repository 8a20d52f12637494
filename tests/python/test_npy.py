""".npy files, against NumPy's own reader and writer."""

import io
import re

import gpunvme
import numpy as np
import pytest
import torch
from samples import pattern, store

SHAPES = [(), (0,), (3, 0, 2), (7,), (5, 3, 4), (300, 101)]


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def by_hand(header, data=b""):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_every_version_order_and_byte_order_loads_as_numpy_has_it(scratch, version, order):
    for dtype in ("?", "u1", "<i2", ">i4", "<u8", "<f2", ">f8", "<c8", ">c16"):
        for shape in SHAPES:
            want = (np.arange(np.prod(shape)) % 1000 + 1).reshape(shape).astype(dtype, order)
            path = store(scratch / "f.npy", saved(want, version))
            got = gpunvme.load_npy(path)
            np.testing.assert_array_equal(got, want, strict=True)
            assert got.flags.writeable and got.flags[order] and got.flags.aligned
            tensor = gpunvme.load_npy(path, device="cpu")
            native = want.astype(want.dtype.newbyteorder("="))
            np.testing.assert_array_equal(tensor.numpy(), native, strict=True)


def test_records_strings_and_dates_load_but_not_as_tensors(folder):
    for dtype in ([("时间", "<M8[s]"), ("xy", ">f4", (2,))], "<U3", "S5", "<m8[ms]", "<f16"):
        want = np.frombuffer(pattern(np.dtype(dtype).itemsize * 6), dtype).reshape(2, 3)
        path = store(folder / "f.npy", saved(want, (3, 0)))
        got = gpunvme.load_npy(path)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
        with pytest.raises(TypeError, match="PyTorch has no dtype"):
            gpunvme.load_npy(path, "cpu")


def test_an_unpadded_header_from_python_2_loads(scratch):
    header = "{'descr': '<f8', 'fortran_order': False, 'shape': (2L,), }\n"
    got = gpunvme.load_npy(store(scratch / "f", by_hand(header, np.array([1.5, 2]).tobytes())))
    assert got.tolist() == [1.5, 2] and got.flags.aligned


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_table_is_indexed_like_its_array(folder, device, dtype):
    want = np.arange(100_000).astype(dtype).reshape(1000, 4, 25)
    with gpunvme.open_npy(store(folder / "f", saved(want) + bytes(400)), device) as table:
        assert (len(table), table.shape) == (1000, want.shape)
        grid = np.array([[5, -1], [-100, 5]], np.int8)
        for key in (7, -1, np.int64(-3), [], [999, -1000, 3], slice(990, None, 3), grid):
            got = table[key]
            assert torch.is_tensor(got) == bool(device) and np.array_equal(got, want[key])
        assert np.array_equal(table[torch.from_numpy(grid)], want[grid])
        assert np.array_equal(table[grid.tolist()], want[grid])
        for key in (1000, -1001, np.array([-1001])):
            with pytest.raises(IndexError, match="outside the table's 1000 rows"):
                table[key]
        out = table[[0, 0]]
        assert table.gather([2, 1], out) is out and np.array_equal(out, want[[2, 1]])
        with pytest.raises(TypeError, match="but out is int32"):
            table.gather([0], np.zeros(100, np.int32))
        strided = (torch.zeros(2, 4, 50) if device else np.zeros((2, 4, 50), dtype))[..., ::2]
        assert np.array_equal(table.gather([2, 1], strided), want[[2, 1]])
        for key in ((0, 1), True, np.True_, np.ones((1000, 4), bool), [0.5]):
            with pytest.raises(TypeError, match="rows only|integer"):
                table[key]


def test_a_table_needs_rows(scratch):
    for array, words in ((np.zeros((3, 4), order="F"), "Fortran order"), (np.array(1), "scalar")):
        with pytest.raises(gpunvme.FormatError, match=words):
            gpunvme.open_npy(store(scratch / "f", saved(array)))


DAMAGED = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "use load_safetensors": b"\x02" + bytes(7) + b"{}",
    "starts with b'1,2,3": b"1,2,3\n",
    "version 4.0": b"\x93NUMPY\x04\x00" + bytes(9),
    "header is too large": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "pickled Python objects": saved(np.array([None])),
    "damaged: KeyError": by_hand("{'descr': '<f4'}"),
    "damaged: ValueError": by_hand("print('never')"),
    "damaged: SyntaxError": by_hand("(" * 10_000),
    "damaged: TypeError": by_hand("{'descr': 'f3', 'fortran_order': False, 'shape': ()}"),
    "(-1,)": by_hand("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"),
    "cut off": by_hand(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({2**60},)}}"),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_file_is_refused_with_its_cause(scratch, words):
    with pytest.raises(gpunvme.FormatError, match=f"^{scratch}/f: .*{re.escape(words)}"):
        gpunvme.load_npy(store(scratch / "f", DAMAGED[words]))


def test_a_file_cut_anywhere_is_said_to_be_cut_off(scratch):
    whole = saved(np.zeros(2))
    for length in range(1, len(whole)):
        with pytest.raises(gpunvme.FormatError, match=f"cut off: it has {length} bytes"):
            gpunvme.load_npy(store(scratch / "f", whole[:length]))
