"""Views from Python, and the examples that pass them to kernels, compiled by the real clients."""

import ctypes
import os
import shutil
from pathlib import Path

import gpunvme
import pytest
from double import Array, cuda, current_context, new_stream  # noqa: F401
from gpunvme import _lib
from samples import pattern, python, store
from volume import ROOT

DATA = pattern(50_000)
NVCC = os.environ.get("NVCC", shutil.which("nvcc"))

COMPILE = """
import runpy, sys
from types import SimpleNamespace
from cuda.bindings import nvjitlink
from cupy.cuda import compiler
from numba import cuda
from numba.cuda import types

kernel = runpy.run_path(sys.argv[1] + "/cupy_rows.py")["read_rows"]
compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_80", "cubin")  # it asks the GPU
cubin, _ = compiler.compile_using_nvrtc(kernel.code, kernel.options)
assert b"read_rows" in cubin

cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(8, 0))

def ptx_of(kernel, *arrays):
    signature = types.void(types.UniTuple(types.uint64, 3), *arrays)
    parts, _ = cuda.compile_all(kernel, signature, device=False, abi="numba", cc=(8, 0))
    linker = nvjitlink.create(3, ["-arch=sm_80", "-lto", "-ptx"])
    for part in (getattr(part, "code", part) for part in parts):
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, bytes(part), len(part), "part")
    nvjitlink.complete(linker)
    nvjitlink.get_linked_ptx(linker, ptx := bytearray(nvjitlink.get_linked_ptx_size(linker)))
    return ptx

from gpunvme.numba import read, write

def copy(view, row):
    write(view, row, 0)

def read_second_file(view, row):
    read(view, row, 0, 1)

kernel = runpy.run_path(sys.argv[1] + "/numba_rows.py")["read_rows"]
for use in ((kernel, types.int64[::1], types.uint8[:, ::1]), (copy, types.float32[::1])):
    ptx = ptx_of(*use)
    assert b".entry" in ptx and b"st.mmio" in ptx and b".extern .func" not in ptx
try:
    ptx_of(read_second_file, types.uint8[:])
except Exception as error:
    print(error)
"""


@pytest.mark.skipif(not NVCC, reason="needs the CUDA toolkit")
def test_cupy_and_numba_compile_the_examples():
    toolkit = Path(NVCC).resolve().parents[1]
    # Numba looks for NVIDIA's packages only in the running Python's own site-packages.
    options = dict(interpreter=ROOT / ".venv/bin/python", CUDA_HOME=toolkit, CUDA_PATH=toolkit)
    said = python(COMPILE, ROOT / "examples", **options)
    assert "read() needs a contiguous array" in said


def gather(view, ids, rows, stream):
    """The library's own kernel, given the bytes that a JIT kernel would get."""
    argument = _lib.View.from_buffer_copy(view.arg.tobytes())
    assert view.words == (argument.size, argument.state, argument.owner)
    described = _lib.Rows(ctypes.sizeof(_lib.Rows), 8, ids.address, ids.size, rows.address, 100)
    assert _lib.lib.gnv_view_gather(argument, ctypes.byref(described), stream) == 0


@pytest.mark.parametrize("names_stream", [False, True])
def test_leaving_the_block_waits_for_the_kernels(folder, names_stream):
    ids, rows, stream = Array.of([499, 3]), Array(200, "u1"), new_stream()
    with gpunvme.open(store(folder / "f", DATA)) as file:
        with gpunvme.View(file, stream=stream.value if names_stream else None) as view:
            assert (view.size, view.path_name) == (len(DATA), file.path_name)
            cuda("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(50_000))
            gather(view, ids, rows, stream)
        cuda("cuStreamQuery", stream)
    assert rows.fetch().tobytes() == DATA[49_900:] + DATA[300:400]
    with pytest.raises(ValueError, match="has been put"):
        _ = view.arg


def test_a_kernels_error_is_raised_when_the_view_is_put(folder):
    with gpunvme.open(store(folder / "f", DATA), "r+") as file:
        with pytest.raises(OSError, match="outside its table"), gpunvme.View([file, file]) as view:
            gather(view, Array.of([500]), Array(100, "u1"), None)
        with gpunvme.View(file, write=(4096, 8192)) as view:
            assert view.size == 12288
        with gpunvme.View(file, read=(10_000, 5000)) as view:
            gather(view, Array.of([101]), rows := Array(100, "u1"), None)
            assert rows.fetch().tobytes() == DATA[10_100:10_200] and view.stats()["commands"] == 1
        with pytest.warns(ResourceWarning, match="never put"):
            gpunvme.View(file, cache_bytes=1 << 20)
        assert file.read() == DATA
