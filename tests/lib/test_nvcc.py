"""What nvcc makes of the device code."""

import re
import struct
from pathlib import Path

import pytest
from probes import NVCC
from volume import BUILD, ROOT, run

ARCHS = [80, 90, 100, 120]
MOST_REGISTERS = 65536 // 1024  # a block's, among its threads

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")


def compile_kernel(folder, body, *flags):
    source = folder / "kernel.cu"
    source.write_text(
        "#include <gpunvme_device.cuh>\n"
        "__global__ void kernel(gnv_view view, uint32_t *__restrict__ out, size_t n)"
        f"{{ {body}; }}\n"
    )
    return run(NVCC, "-O2", f"-I{ROOT}/include", source, "-o", folder / "out", *flags)


def library_images():
    """What the library's fatbin holds, by kind and architecture."""
    fatbin = (BUILD / "obj/gpu/kernels.fatbin").read_bytes()
    assert fatbin in (BUILD / "lib/libgpunvme.so").read_bytes()
    images, at = {}, struct.unpack_from("<H", fatbin, 6)[0]
    while at < len(fatbin):
        kind, _, header_bytes, payload_bytes = struct.unpack_from("<HHIQ", fatbin, at)
        arch = struct.unpack_from("<I", fatbin, at + 28)[0]
        at += header_bytes + payload_bytes
        images[{1: "ptx", 2: "elf"}[kind], arch] = fatbin[at - payload_bytes : at]
    return images


def test_the_librarys_kernels_are_built_for_each_gpu_and_as_ptx():
    entries = set(library_images())
    if "compute_120" not in run(NVCC, "--list-gpu-arch").stdout:
        pytest.skip("this nvcc is older than sm_120")
    oldest = 70 if "compute_70" in run(NVCC, "--list-gpu-arch").stdout else 75
    assert entries == {("elf", arch) for arch in ARCHS} | {("ptx", oldest), ("ptx", 120)}


def test_the_librarys_kernels_launch_with_1024_threads():
    nkernels = (ROOT / "gpu/cuda/kernels.cu").read_text().count("__global__")
    cubins = {arch: image for (kind, arch), image in library_images().items() if kind == "elf"}
    assert cubins
    for arch, cubin in cubins.items():
        # The REGCOUNT records of .nv.info: a tag, a length, a symbol and the count.
        counts = re.findall(rb"\x04\x2f\x08\x00(.{4})(.)\0\0\0", cubin, re.S)
        assert len(set(counts)) >= nkernels, arch
        assert max(ord(count) for _, count in counts) <= MOST_REGISTERS, arch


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
