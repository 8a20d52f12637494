"""The order of fences and accesses in nvcc's PTX. The simulator passes with a fence missing; this
does not, which it shows on copies of the headers that each lack one."""

import re

import pytest
from probes import NVCC
from volume import ROOT, run

HEADERS = ROOT / "include/gpunvme"

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")

PARAMETERS = (
    "gnv_queue *q, gnv_cache *cache, gnv_cache_set *set, gnv_writes *writes, gnv_job job, "
    "uint32_t *out, uint32_t n"
)
# For each function: a kernel that calls it, and the accesses that the kernel must make.
STEPS = {
    "gnv_try_lock": ("*out = gnv_try_lock(out + n)", r"atom fence.acq_rel.gpu"),
    "gnv_sq_mark_ready": ("gnv_sq_mark_ready(q, n, 1)", r"st.release.gpu fence.sc.gpu$"),
    "gnv_sq_take_positions": ("*out = gnv_sq_take_positions(q, n)", r"^atom fence.acq_rel.gpu"),
    "gnv_sq_publish": (
        "gnv_sq_publish(q)",
        r"atom fence.acq_rel.gpu .*ld.acquire.gpu .*fence.sc.sys (ld )*st.mmio "
        r".*st.release.gpu fence.sc.gpu",
    ),
    "gnv_cq_lock": (
        "*out = gnv_cq_lock(q)",
        r"^ld.relaxed.gpu atom ld.relaxed.gpu (ld )*ld.relaxed.sys .*fence.acq_rel.gpu",
    ),
    "gnv_round_wait": (
        "const gnv_round round = { job.file->view->ports, n, n };"
        "*out = gnv_round_wait(&round, n & 1, n, n)",
        r"ld.relaxed.gpu .*ld.acquire.gpu st$",
    ),
    "gnv_cq_reap": (
        "gnv_cq_reap(__activemask(), q)",
        r"^bar.warp .*ld.acquire.sys .*st.release.gpu .*bar.warp (ld )*st.mmio "
        r".*st.release.gpu .*st.release.gpu",
    ),
    "gnv_fetch_is_flushed": (
        "*out = gnv_fetch_is_flushed(q, n)",
        r"^ld.acquire.gpu (ld )*ld.relaxed.sys .*fence.acq_rel.gpu st$",
    ),
    "gnv_slot_status": ("*out = gnv_slot_status(q, n)", r"^ld.acquire.gpu"),
    "gnv_slots_grab": ("*out = gnv_slots_grab(q, out, n)", r"atom .*fence.acq_rel.gpu"),
    "gnv_slots_free": ("gnv_slots_free(q, n, n)", r"^fence.acq_rel.gpu atom"),
    "gnv_buffer_take": ("*out = gnv_buffer_take(q)", r"atom .*fence.acq_rel.gpu"),
    "gnv_buffer_put": ("gnv_buffer_put(q, n)", r"^fence.acq_rel.gpu atom"),
    "gnv_group_stage": (
        "gnv_group_stage(n, false, GNV_STAGE_WRITE, job)",
        r"^bar.warp .* st .*fence.sc.sys bar.warp$",
    ),
    "gnv_blocks_lock": ("*out = gnv_blocks_lock(writes, n, n)", r"atom .*fence.acq_rel.gpu st$"),
    "gnv_blocks_unlock": ("gnv_blocks_unlock(writes, n, n, 0)", r"^fence.acq_rel.gpu (ld )*atom$"),
    "gnv_set_pin": ("*out = gnv_set_pin(set, n, n)", r"atom fence.acq_rel.gpu ld.relaxed.gpu"),
    "gnv_set_seize": (
        "*out = gnv_set_seize(set, n, n, n)",
        r"^atom fence.acq_rel.gpu st.relaxed.gpu",
    ),
    "gnv_cache_filled": (
        "gnv_cache_filled(cache, n, n & 1)",
        r"st.relaxed.gpu fence.acq_rel.gpu atom$",
    ),
    "gnv_cache_unpin": ("gnv_cache_unpin(cache, n)", r"^fence.acq_rel.gpu (ld )*atom$"),
}
ORDERING = re.compile(
    r"^\s*(?:@\S+\s+)?(membar\.\w+|fence\.\w+\.\w+|atom|bar\.warp|st\.mmio|"
    r"(?:ld|st)\.(?:acquire|release|relaxed)\.\w+|(?:ld|st)(?!\.param|\.local))\b",
    re.M,
)
SPELLINGS = {"membar.gl": "fence.sc.gpu", "membar.sys": "fence.sc.sys"}
SYSTEM_INCLUDE = re.compile(r"#include <.*>")
FENCE = re.compile(r"\bgnv_fence(?:_system|_acq_rel)?\(\);")


def flatten(header, seen):
    """A header with ours included in place."""
    if header in seen:
        return ""
    seen.add(header)
    text = re.sub(r"#(ifndef|define) GPUNVME_\w+_H", "", (HEADERS / header).read_text())
    text = text[: text.rindex("#endif")]
    return re.sub(r'#include "(\w+\.h)"', lambda match: flatten(match[1], seen), text)


SOURCE = flatten("call.h", seen := {"arch_host.h"}) + flatten("async.h", seen)
FENCES = list(FENCE.finditer(SOURCE))


def function_with(fence):
    return re.findall(r"^GNV_INLINE [^(]*?(\w+)\(", SOURCE[: fence.start()], re.M)[-1]


def kernel(name, step):
    return f'extern "C" __global__ void {name}({PARAMETERS}) {{ {STEPS[step][0]}; }}\n'


@pytest.fixture(scope="module")
def accesses(tmp_path_factory):
    """By kernel. One run of nvcc builds them all, with each copy of the headers in a namespace."""
    folder = tmp_path_factory.mktemp("ptx")
    copies = [SOURCE + "".join(kernel(f"k_{step}", step) for step in STEPS)]
    for i, fence in enumerate(FENCES):
        patched = SOURCE[: fence.start()] + ";" + SOURCE[fence.end() :]
        copies.append(patched + kernel(f"without_{i}", function_with(fence)))
    text = "\n".join(SYSTEM_INCLUDE.findall(SOURCE)) + "\n"
    for i, copy in enumerate(copies):
        text += f"namespace copy_{i} {{\n{SYSTEM_INCLUDE.sub('', copy)}}}\n"
    (folder / "steps.cu").write_text(text)
    run(NVCC, "-O2", "-w", "-arch=sm_80", "--ptx", "steps.cu", cwd=folder)
    entries = re.findall(
        r"\.entry (\w+)\((.*?)^}$", (folder / "steps.ptx").read_text(), re.M | re.S
    )
    return {
        name: " ".join(SPELLINGS.get(access, access) for access in ORDERING.findall(body))
        for name, body in entries
    }


@pytest.mark.parametrize("step", STEPS)
def test_each_step_has_its_fences_in_order(step, accesses):
    assert re.search(STEPS[step][1], accesses[f"k_{step}"]), accesses[f"k_{step}"]


@pytest.mark.parametrize("index", range(len(FENCES)), ids=[function_with(f) for f in FENCES])
def test_the_check_fails_without_any_one_fence(index, accesses):
    step = function_with(FENCES[index])
    patched = accesses[f"without_{index}"]
    assert patched.count("fence") < accesses[f"k_{step}"].count("fence")
    assert not re.search(STEPS[step][1], patched), patched
