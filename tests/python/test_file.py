"""open(), and a File's calls on host memory."""

import array
import copy
import ctypes
import errno
import fcntl
import io
import mmap
import os
import pickle
import re
import shutil
import signal
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gpunvme
import ml_dtypes
import numpy as np
import pytest
import torch
from gpunvme import _lib
from lib import probes
from samples import pattern, python, raw, store
from volume import BUILD, MIB, ROOT, run, wait_until

DATA = pattern(100_000)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def test_every_kind_of_host_memory_is_read_into_and_written_from(folder):
    with gpunvme.open(store(folder / "f", DATA), "r+b") as file:
        behind = np.zeros((3, 2000), np.uint32)
        kinds = [
            (bytearray(8000), bytes),
            (memoryview(bytearray(8001))[1:], bytes),
            (array.array("d", [0] * 1000), bytes),
            (mmap.mmap(-1, 8000), bytes),
            ((ctypes.c_int32 * 2000)(), bytes),
            (file.alloc(8000), bytes),
            (np.zeros((10, 400), ml_dtypes.bfloat16), np.ndarray.tobytes),
            (np.zeros(1000, "datetime64[s]"), np.ndarray.tobytes),
            (torch.zeros(3, 4000, dtype=torch.bfloat16)[1], raw),
            (torch.zeros(8000, dtype=torch.float8_e4m3fn), raw),
            (torch.nn.Parameter(torch.zeros(2000)), raw),
            (OnlyDLPack(behind[1].reshape(1, 40, 50)), lambda _: behind[1].tobytes()),
            (OldDLPack(behind[2]), lambda _: behind[2].tobytes()),
        ]
        for i, (buffer, contents) in enumerate(kinds):
            assert file.readinto(buffer, offset=i + 1) == 8000
            assert contents(buffer) == DATA[i + 1 : i + 8001], buffer
            assert file.write(buffer, offset=len(DATA) + 7) == 8000
            assert (folder / "f").read_bytes() == DATA + bytes(7) + DATA[i + 1 : i + 8001]
        assert not behind[0].any() and file.tell() == 0


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "buffer, error, words",
    [
        (b"abcd", TypeError, "read-only"),
        (read_only(np.zeros(4)), TypeError, "read-only"),
        (np.float32(1), TypeError, "read-only"),
        (OnlyDLPack(read_only(np.zeros(4))), TypeError, "read-only"),
        (torch.zeros(1).expand(4), ValueError, "share memory"),
        (torch.zeros(6).unfold(0, 3, 2), ValueError, "share memory"),
        (torch.zeros(4, dtype=torch.complex64).conj(), ValueError, "lazy"),
        (torch.zeros(4, device="meta"), TypeError, "on meta"),
        (torch.eye(4).to_sparse(), TypeError, "sparse"),
        (np.array([None]), TypeError, "Python objects"),
        (memoryview(np.array([None])), TypeError, "Python objects"),
        ([1, 2], TypeError, "int has no buffer protocol"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_destination_that_cannot_be_filled_is_refused(scratch, buffer, error, words):
    with gpunvme.open(store(scratch / "f", DATA)) as file, pytest.raises(error, match=words):
        file.readinto(buffer)


def test_autograd_notices_that_a_tensor_was_overwritten(scratch):
    weights = torch.ones(4, requires_grad=True)
    loss = (weights * weights).sum()
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        file.readinto(weights)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_without_an_offset_it_is_an_ordinary_file(folder):
    with gpunvme.open(folder / "f", "x+") as file:
        assert file.path_name == ("proxy" if folder.name == "mnt" else "local") and file.path_reason
        assert (file.write(b"abc"), file.write(b""), file.write(np.uint8(100))) == (3, 0, 1)
        file.fsync()
        assert (file.tell(), file.size, file.seek(-3, os.SEEK_END)) == (4, 4, 1)
        assert (file.read(2), file.read(), file.read(), file.read(9, 2)) == (
            b"bc",
            b"d",
            b"",
            b"cd",
        )
        buffer = bytearray(b"......")
        assert (file.readinto(buffer, 99), file.readinto(buffer, 1), buffer) == (0, 3, b"bcd...")
        assert file.stats()["bytes_written"] == 4
    with gpunvme.open(folder / "f", "w") as file:
        torch.save({"step": torch.tensor(7)}, file)
    with open(folder / "f", "rb") as plain, gpunvme.open(plain.fileno()) as file:
        assert torch.load(file) == {"step": 7} and plain.tell() == 0


def test_whole_blocks_land_in_place_in_memory_from_alloc(volume):
    with gpunvme.open(store(volume / "f", DATA)) as file:
        values = np.frombuffer(file.alloc(8192), np.uint8)
        file.readinto(values)
        assert (file.stats()["bytes_in_place"], file.stats()["bytes_staged"]) == (8192, 0)
    assert values.tobytes() == DATA[:8192]


def test_failures_are_os_errors_that_name_the_file_and_the_cause(volume):
    path = store(volume / os.fsdecode(b"caf\xe9 {0}"), DATA)
    with pytest.raises(FileNotFoundError) as caught:
        gpunvme.open(volume / "none")
    assert str(caught.value) == f"[Errno 2] No such file or directory: '{volume / 'none'}'"
    with pytest.raises(FileExistsError):
        gpunvme.open(os.fsencode(path), "x")
    with pytest.raises(IsADirectoryError):
        gpunvme.open(volume.path)
    with pytest.raises(OSError, match="no direct path: .") as caught:
        gpunvme.open(path, require_direct=True)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOTSUP, str(path))
    for arguments in ((path, "a"), (path, "rt"), (path, os.O_RDWR), (f"{path}\0",)):
        with pytest.raises(ValueError, match="mode|null"):
            gpunvme.open(*arguments)
    with gpunvme.open(path) as file:
        for offset in (-1, 2**64):
            with pytest.raises(OSError, match=f"offset is {offset}"):
                file.readinto(bytearray(1), offset)
        with pytest.raises(io.UnsupportedOperation, match="not open for writing"):
            file.write(b"x")
    with pytest.raises(ValueError, match="closed file"):
        file.readinto(bytearray(1))


def test_an_open_that_is_refused_loses_nothing(folder):
    path = store(folder / "f", DATA)
    for name, mode in (("f", "w"), ("f", "w+"), ("new", "x")):
        with pytest.raises(OSError, match="no direct path"):
            gpunvme.open(folder / name, mode, require_direct=True)
    assert path.read_bytes() == DATA and not (folder / "new").exists()
    with gpunvme.open(path, "w+") as file:
        assert (file.read(), file.write(b"new"), file.read(offset=0)) == (b"", 3, b"new")
    assert path.read_bytes() == b"new"


def test_a_file_cannot_be_copied_or_pickled_and_is_none_the_worse(scratch):
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="open it again"):
                duplicate(file)
        assert file.read() == DATA


def test_a_write_that_fills_the_volume_raises(make_volume):
    volume = make_volume().format(size="32M").mount()
    with gpunvme.open(volume / "f", "w") as file, pytest.raises(OSError) as caught:
        file.write(bytes(40 * MIB))
    assert caught.value.errno == errno.ENOSPC


def test_a_call_in_progress_frees_the_gil_holds_its_buffer_and_outlasts_close(volume):
    file, buffer = gpunvme.open(store(volume / "f", DATA)), bytearray(len(DATA))
    file.read(1, 0)
    rescue = threading.Timer(60, os.kill, (volume.pid, signal.SIGCONT))
    rescue.daemon = True
    rescue.start()
    with ThreadPoolExecutor(1) as pool:
        with volume.stopped():
            reading = pool.submit(file.readinto, buffer, 0)
            wait_until(lambda: file._users, "it reads")
            with pytest.raises(BufferError):
                buffer.clear()
            file.close()
            assert not reading.done()
        rescue.cancel()
        assert reading.result() == len(DATA) and buffer == DATA
    buffer.clear()


def test_gather_takes_indices_of_every_kind(folder):
    table = np.frombuffer(DATA, np.uint8).reshape(-1, 400)
    picks = [249, 0, 7, 7, 8, 100]
    with gpunvme.open(store(folder / "f", DATA)) as file:
        for indices in (
            picks,
            iter(picks),
            array.array("H", picks),
            *(np.array(picks, dtype) for dtype in ("i4", ">i4", "i8", "u1", "u8")),
            np.repeat(picks, 2)[::2],
            *(torch.tensor(picks, dtype=t) for t in (torch.int16, torch.int32, torch.int64)),
        ):
            rows = file.gather(indices, 400)
            assert torch.is_tensor(rows) == torch.is_tensor(indices)
            assert np.array_equal(rows, table[picks])
        assert file.gather(np.reshape(picks, (2, 3)), 400).shape == (2, 3, 400)
        assert np.array_equal(file.gather([[2, 0], [1, 1]], 400), table[[[2, 0], [1, 1]]])
        assert file.gather([], 400).shape == (0, 400)
        out = torch.zeros(6, 25)
        assert file.gather(picks, 100, out, offset=300, stride=400) is out
        assert raw(out) == table[picks, 300:].tobytes()


def test_a_bad_gather_is_refused(scratch):
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        for indices, nrows in (([250], None), ([-1], None), ([2**64], None), ([3], 3), ([0], 0)):
            with pytest.raises(gpunvme.RowIndexError):
                file.gather(indices, 400, nrows=nrows)
        for indices in ([0.5], [True], np.array([True]), np.zeros(1), torch.tensor([True])):
            with pytest.raises(TypeError, match="integer"):
                file.gather(indices, 400)
        with pytest.raises(ValueError, match="out has 799 bytes, but 2 rows"):
            file.gather([0, 1], 400, bytearray(799))


def test_a_damaged_block_fails_only_the_gathers_that_want_it(volume):
    data = probes.store(volume / "f", 10 * 4096)
    volume.unmount()
    probes.flip_bit(volume.members[0], probes.find_block(volume.members[0], data[4096:]))
    volume.mount()
    with gpunvme.open(volume / "f") as file:
        assert file.gather([2, 0], 4096).tobytes() == data[8192:12288] + data[:4096]
        with pytest.raises(OSError, match="checksum") as caught:
            file.gather([2, 1, 0], 4096)
    assert caught.value.errno == errno.EIO
    with gpunvme.open(volume / "f", verify=False) as file:
        assert 0 < (file.gather([1], 4096)[0] != list(data[4096:8192])).sum() < 17
    (volume / "f").unlink()


def test_a_loader_with_forked_workers_reads_an_inherited_file(volume):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            return file.gather(torch.tensor(i), 400)

    with gpunvme.open(store(volume / "f", DATA)) as file:
        file.read(1)
        loader = torch.utils.data.DataLoader(
            Rows(), 2, num_workers=1, multiprocessing_context="fork"
        )
        assert b"".join(map(raw, loader)) == DATA[:3200]


def test_it_needs_neither_numpy_nor_torch(scratch):
    script = """if 1:
        import sys, gpunvme
        assert not {"numpy", "torch"} & set(sys.modules)
        sys.modules.update(numpy=None, torch=None)
        file = gpunvme.open(sys.argv[1])
        print(file.gather([1, 0], 2))
        try:
            gpunvme.load_safetensors(sys.argv[1], device="cpu")
        except ImportError as error:
            print(error)
    """
    assert python(script, store(scratch / "f", b"abcd")).splitlines() == [
        "bytearray(b'cdab')",
        "arrays need NumPy; run `pip install numpy`",
    ]


def test_the_binding_matches_the_header(scratch):
    structs = {"gnv_range": _lib.Range, "gnv_rows": _lib.Rows, "gnv_stats": _lib.Stats}
    claims = [
        f"GNV_REQUIRE_DIRECT == {_lib.REQUIRE_DIRECT} && GNV_NO_VERIFY == {_lib.NO_VERIFY}",
        f"GNV_MEMORY_HOST == {_lib.MEMORY_HOST}",
    ]
    for name, kind in (structs | {"iovec": _lib.Iovec}).items():
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(kind)}")
        for field, _ in kind._fields_:
            claims.append(f"offsetof(struct {name}, {field}) == {getattr(kind, field).offset}")
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    header = ROOT / "include/gpunvme.h"
    run("cc", "-fsyntax-only", "-include", header, "-xc", "-", input=source)
    assert f'GNV_VERSION_STRING "{gpunvme.__version__}"' in header.read_text()


def test_a_wheels_library_keeps_to_itself_under_gpunvme_run(volume, scratch):
    """The process then has two libraries, which may be of different versions."""
    package = shutil.copytree(ROOT / "gpu/python/gpunvme", scratch / "gpunvme", symlinks=True)
    (package / _lib.SONAME).unlink(missing_ok=True)
    shutil.copy(BUILD / "lib" / _lib.SONAME, package)
    script = "import gpunvme, sys; gpunvme.open(sys.argv[1]).gather([0], 4, bytearray(4))"
    result = run(
        *(BUILD / "bin/gpunvme", "run", "env", "LD_DEBUG=bindings", "LD_BIND_NOW=1"),
        *(sys.executable, "-S", "-c", script, store(volume / "f", DATA)),
        cwd=scratch,
    )
    ours = str(package / _lib.SONAME)
    bound = re.findall(
        rf"binding file {re.escape(ours)} \[0\] to (.*) \[0\]: .*`gnv_", result.stderr
    )
    assert set(bound) == {ours}


def test_a_file_opened_by_descriptor_leaves_the_callers_lock(scratch):
    with open(scratch / "locked", "w+b") as ours:
        fcntl.lockf(ours, fcntl.LOCK_EX)
        with gpunvme.open(ours.fileno(), "r+") as file:
            assert file.write(bytes(10000)) == 10000
        asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        assert struct.unpack_from("h", fcntl.fcntl(ours, fcntl.F_OFD_GETLK, asked)) == (
            fcntl.F_WRLCK,
        )
