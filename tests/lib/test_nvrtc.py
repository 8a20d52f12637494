"""NVRTC compiles the device header with no system header, as CuPy and Numba have it do."""

import ctypes
from pathlib import Path

import pytest
from probes import NVCC
from volume import ROOT

pytestmark = pytest.mark.skipif(not NVCC, reason="needs the CUDA toolkit")

OURS = "#include <gpunvme_device.cuh>\n"
CCCL = "#include <cuda/std/cstddef>\n#include <cuda/std/cstdint>\n"
KERNEL = """
static_assert(sizeof(gnv_view) == 24 && sizeof(off_t) == 8 && sizeof(ssize_t) == 8);
extern "C" __global__ void kernel(gnv_view view, float *out) { *out = gnv::array<float>(view)[7]; }
"""


def compile_log(source, *options):
    toolkit = Path(NVCC).resolve().parents[1]
    ctypes.CDLL(min(toolkit.glob("lib*/libnvrtc-builtins.so.*")))  # NVRTC opens it by name alone
    nvrtc = ctypes.CDLL(min(toolkit.glob("lib*/libnvrtc.so.*")))
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)
    options = [option.format(toolkit).encode() for option in (f"-I{ROOT}/include", *options)]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    nvrtc.nvrtcGetProgramLog(program, log)
    return status, log.value.decode()


def test_the_header_needs_no_other():
    assert compile_log(OURS + KERNEL) == (0, "")


@pytest.mark.parametrize("headers", [OURS + CCCL, CCCL + OURS], ids=["before", "after"])
def test_it_agrees_with_nvidias_standard_library(headers):
    assert compile_log(headers, "-I{}/include", "-I{}/include/cccl") == (0, "")
