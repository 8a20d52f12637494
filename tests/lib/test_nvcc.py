"""What nvcc makes of the device code."""

import re
import struct
from pathlib import Path

import pytest
from probes import NVCC
from volume import BUILD, ROOT, run

ARCHS = [80, 90, 100, 120]

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")


def compile_kernel(folder, body, *flags):
    source = folder / "kernel.cu"
    source.write_text(
        "#include <gpunvme_device.cuh>\n"
        "__global__ void kernel(gnv_view view, uint32_t *__restrict__ out, size_t n)"
        f"{{ {body}; }}\n"
    )
    return run(NVCC, "-O2", f"-I{ROOT}/include", source, "-o", folder / "out", *flags)


def test_the_librarys_kernels_are_built_for_each_gpu_and_as_ptx():
    fatbin = (BUILD / "obj/gpu/kernels.fatbin").read_bytes()
    assert fatbin in (BUILD / "lib/libgpunvme.so").read_bytes()
    entries, at = set(), struct.unpack_from("<H", fatbin, 6)[0]
    while at < len(fatbin):
        kind, _, header_bytes, payload_bytes = struct.unpack_from("<HHIQ", fatbin, at)
        entries.add(({1: "ptx", 2: "elf"}[kind], struct.unpack_from("<I", fatbin, at + 28)[0]))
        at += header_bytes + payload_bytes
    if "compute_120" not in run(NVCC, "--list-gpu-arch").stdout:
        pytest.skip("this nvcc is older than sm_120")
    oldest = 70 if "compute_70" in run(NVCC, "--list-gpu-arch").stdout else 75
    assert entries == {("elf", arch) for arch in ARCHS} | {("ptx", oldest), ("ptx", 120)}


@pytest.mark.parametrize("arch", ARCHS)
def test_a_read_needs_few_registers_and_no_spill(arch, tmp_path):
    if f"compute_{arch}" not in run(NVCC, "--list-gpu-arch").stdout:
        pytest.skip(f"this nvcc is older than sm_{arch}")
    body = "gnv_read(view, out + threadIdx.x * n, n, threadIdx.x * n)"
    report = compile_kernel(tmp_path, body, f"-arch=sm_{arch}", "--cubin", "-Xptxas", "-v").stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64


def test_nothing_is_read_through_the_cache_that_dma_does_not_update(tmp_path):
    body = "gnv_gather_warp(view, out, n, n); gnv_write_warp(view, out + n, n, n)"
    compile_kernel(tmp_path, body, "-arch=sm_80", "--ptx")
    assert ".nc" not in (tmp_path / "out").read_text()


def test_our_declarations_of_the_driver_api_are_nvidias(tmp_path):
    """Each argument must have the size of the real one, and be a pointer if that is."""
    (tmp_path / "check.cc").write_text(
        """
        #include <cuda.h>
        #include <type_traits>
        #include "gpu/cuda/api.h"
        template <class A, class B> constexpr bool alike() {
            if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
                using PA = std::remove_pointer_t<A>; using PB = std::remove_pointer_t<B>;
                if constexpr (std::is_same_v<A, B>) return true; else return alike<PA, PB>();
            } else
                return std::is_pointer_v<A> == std::is_pointer_v<B> && sizeof(A) == sizeof(B);
        }
        template <class... A, class... B> constexpr bool same(int (*)(A...), CUresult (*)(B...)) {
            return (alike<A, B>() && ...);
        }
        #define CONSTANT(ours, theirs, value) static_assert((int)ours == (int)theirs);
        #define FUNCTION(symbol, parameters) static_assert(same((int (*) parameters)0, &symbol));
        CUDA_CONSTANTS(CONSTANT) CUDA_FUNCTIONS(FUNCTION) CUDA_OPTIONAL_FUNCTIONS(FUNCTION)
        #define TEXT(name) #name
        #define NEWEST(symbol, parameters) static_assert(sizeof(#symbol) == sizeof(TEXT(symbol)));
        CUDA_FUNCTIONS(NEWEST)
        int main() {
            return CUDA_LEGACY_STREAM != CU_STREAM_LEGACY ||
                   CUDA_THREAD_STREAM != CU_STREAM_PER_THREAD;
        }
        """
    )
    include = Path(NVCC).parent / "../include"
    program = tmp_path / "check"
    run("g++", "-std=c++17", f"-I{ROOT}", f"-I{include}", tmp_path / "check.cc", "-o", program)
    run(program)
