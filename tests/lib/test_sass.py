"""What bounds a real GPU, and the server model cannot see: registers, loads in flight, and polls
that empty the L1 cache. It is read from nvcc's machine code."""

import re
import shutil
from typing import NamedTuple

import pytest
import sass
from probes import NVCC
from volume import ROOT, run

ARCHS = [80, 90, 100, 120]
SOURCE = ROOT / "tests/lib/plain_kernels.cu"
LEAN = "-DGNV_WITHOUT_CACHE", "-DGNV_WITHOUT_CIPHER"
MOST_REGISTERS = 65536 // 1024  # a block's, among its threads

WAITS = """
#include <gpunvme_device.cuh>
extern "C" __global__ void for_commands(gnv_port *const *ports, uint32_t *words) {
    gnv_port *port = ports[threadIdx.x];
    const gnv_round round = { port, ~0U, words[threadIdx.x] };
    *words = gnv_round_wait(&round, port, words[32 + threadIdx.x], 0);
}
extern "C" __global__ void for_slots(gnv_view_state *view, gnv_port **ports, uint32_t *words) {
    *words = gnv_grant_wait(~0U, view, ports[threadIdx.x], words[threadIdx.x], words[32]);
}
"""

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")


class Built(NamedTuple):
    kernel: sass.Kernel
    stack_bytes: int
    spilled_bytes: int
    registers: int


def build(folder, source, arch, *flags, include=ROOT / "include"):
    flags += "-O2", f"-I{include}", f"-arch=sm_{arch}", "--cubin", "-Xptxas", "-v"
    reports = re.findall(
        r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
        r"(\d+) bytes spill loads.*?Used (\d+) registers",
        run(NVCC, *flags, source, "-o", folder / "cubin", timeout=600).stderr,
        re.S,
    )
    assert len(reports) == source.read_text().count("__global__")
    kernels = sass.kernels(folder / "cubin")
    return {
        name: Built(kernels[name], int(stack), int(stores) + int(loads), int(registers))
        for name, stack, stores, loads, registers in reports
    }


def build_read_rows(folder, *flags, **kwargs):
    text = SOURCE.read_text()
    (folder / "one.cu").write_text(text[: text.index('extern "C" __global__ void gather_rows')])
    return build(folder, folder / "one.cu", 90, *flags, **kwargs)["read_rows"]


@pytest.fixture(scope="module", params=ARCHS)
def arch(request):
    if f"compute_{request.param}" not in run(NVCC, "--list-gpu-arch").stdout:
        pytest.skip(f"this nvcc is older than sm_{request.param}")
    return request.param


@pytest.fixture(scope="module")
def plain(arch, tmp_path_factory):
    return build(tmp_path_factory.mktemp("sass"), SOURCE, arch)


def polled_words(folder, arch, **kwargs):
    """For each wait, how many words it can poll and go round with no fence or invalidation. An
    acquire is a load and then an invalidation, so it does not count."""
    (folder / "waits.cu").write_text(WAITS)
    return {
        name: sum(
            bool(re.match(r"LDG?\..*STRONG", opcode))
            for opcode in built.kernel.loop("NANOSLEEP", avoiding=("CCTL", "MEMBAR"))
        )
        for name, built in build(folder, folder / "waits.cu", arch, **kwargs).items()
    }


def test_every_call_launches_with_1024_threads_and_spills_nothing(plain):
    for name, built in plain.items():
        assert built.registers <= MOST_REGISTERS and not built.spilled_bytes, name
        assert built.stack_bytes <= 320, name  # what gnv_keep_in_memory() puts there


def test_the_kernel_of_stream_calls_spills_nothing(tmp_path):
    (built,) = build(tmp_path, ROOT / "gpu/cuda/transfer.cuh", 90, "-x", "cu").values()
    assert built.registers <= MOST_REGISTERS and not built.spilled_bytes


def test_each_copy_loop_has_four_loads_in_flight(plain):
    for name, built in plain.items():
        nloops = 1 if name.startswith("write") else 2  # from staging, and from the cache
        assert sum(n >= 4 for n in built.kernel.bursts_of_wide_loads()) >= nloops, name


# Both waits poll the failure flag, the heads and the pulse. The one for commands adds the lock, the
# head under it, the CQE and the status; the one for slots, the free buffers and the free slots.
ALL_POLLED = {"for_commands": 7, "for_slots": 5}


def test_an_idle_poll_leaves_the_l1_cache_alone(arch, tmp_path):
    assert polled_words(tmp_path, arch) == ALL_POLLED


def test_those_checks_fail_on_an_acquiring_poll_and_on_a_single_load(tmp_path):
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    for header, old, new in [
        ("queue.h", "relaxed(&q->status[slot]) != 0", "acquire(&q->status[slot]) != 0"),
        ("grant.h", "relaxed(&q->free_buffers)", "acquire(&q->free_buffers)"),
        ("bytes.h", "GNV_UNITS_IN_FLIGHT 4U", "GNV_UNITS_IN_FLIGHT 1U"),
    ]:
        path = include / "gpunvme" / header
        path.write_text(path.read_text().replace(old, new))
    polled = polled_words(tmp_path, 90, include=include)
    assert all(polled[name] < count for name, count in ALL_POLLED.items())
    lean = build_read_rows(tmp_path, *LEAN, include=include)
    assert max(lean.kernel.bursts_of_wide_loads()) < 4


def test_a_kernel_can_do_without_the_cache_and_the_cipher(tmp_path):
    whole = build_read_rows(tmp_path)
    lean = build_read_rows(tmp_path, *LEAN)
    assert len(lean.kernel.code) < 0.8 * len(whole.kernel.code)
    assert lean.registers <= whole.registers and lean.stack_bytes < whole.stack_bytes
