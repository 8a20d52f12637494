"""The bundle's cases. Each is a function of a Context, and runs in a process of its own: once in a
plain folder, and once on a volume. It fails by raising or by exiting."""

import ctypes
import filecmp
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import caches, examples, models, tables, tensors, weights
from .context import BUNDLE, SIMULATOR, Context, call, figure, skip

CHECK_HANG_S = 300  # HANG_SECONDS in tests/unit/unit.c


class Stage(NamedTuple):
    end: float  # as a share of the time budget, so that a slow stage cannot starve the later ones
    parallel: bool = False


MAIN, TIMINGS, CHECKS, LAST = Stage(0.2), Stage(0.5), Stage(0.9, parallel=True), Stage(1)


class Case(NamedTuple):
    name: str
    run: Callable[[Context], None]
    stage: Stage = CHECKS
    needs_gpu: bool = False
    ours: bool = True  # another product's failure is reported, and does not fail the run


def probe(_: Context) -> None:
    """Names the GPU. A machine that has NVIDIA's device but no usable GPU has failed."""
    give_up = sys.exit if os.path.exists("/dev/nvidiactl") else skip
    name = ctypes.create_string_buffer(256)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        give_up(f"no NVIDIA driver: {error}")
    if result := driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0):
        give_up(f"no usable GPU: CUDA error {result}")
    if name.value.decode() == SIMULATOR:
        sys.exit("libcuda.so.1 is the test double; take it out of LD_LIBRARY_PATH and LD_PRELOAD")
    print("GPU:", name.value.decode())


def main_job(context: Context) -> None:
    """Kernels read a whole file, and read_rows compares each byte with what stdio reads."""
    file = source = context.file or weights.generate(Path("noise.safetensors"), context.mib)
    if context.path == "proxy":
        file = shutil.copyfile(source, context.folder / "weights")
        with open(file, "rb") as copy:
            os.fsync(copy.fileno())
            os.posix_fadvise(copy.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert filecmp.cmp(source, file, shallow=False), "the volume's copy differs"
    else:
        os.environ["GPUNVME_PATH"] = "local"  # the named file may be on a volume
    result = subprocess.run([context.programs / "read_rows", file], stdout=subprocess.PIPE)
    print(said := result.stdout.decode(), end="")
    assert result.returncode == 0, f"read_rows ended with status {result.returncode}"
    assert f"kernel on {context.gpu}, path {context.path}\n" in said
    rate, in_place, staged = re.findall(r"([\d.]+) MB/s.*; (\d+) bytes in place, (\d+)", said)[0]
    assert int(in_place) + int(staged) >= source.stat().st_size, "the queues moved too few bytes"
    print(f"all {source.stat().st_size} bytes match")
    figure("gnv_read, 1536 bytes each", float(rate))


def timing(context: Context, *cufile: Path) -> None:
    call(context.programs / "timing", context.folder, context.mib, *cufile)


def nvidias_cufile(context: Context) -> None:
    """Without the nvidia-fs module, it runs only in its compatibility mode."""
    found = [file for top in sys.path for file in Path(top).glob("nvidia/*/lib/libcufile.so.0")]
    found += Path("/usr/local/cuda").glob("lib64/libcufile.so.0")
    if not found:
        skip("NVIDIA's libcufile.so.0 is neither among Python's packages nor in /usr/local/cuda")
    os.environ.setdefault("CUFILE_ALLOW_COMPAT_MODE", "true")
    try:
        timing(context, found[0])
    finally:
        if os.path.exists("cufile.log"):
            print(Path("cufile.log").read_text(errors="replace")[-4000:])


def check_program(name: str, context: Context) -> None:
    """Check logs each test as it ends. It kills one that hangs, names it, and goes on."""
    if not (context.programs / name).exists():
        skip(f"{name} was not built")
    os.environ.update(
        TMPDIR=str(context.folder),
        GNV_TEST_PATH=context.path,
        CK_TAP_LOG_FILE_NAME="-",
        CK_TIMEOUT_MULTIPLIER=str(context.test_limit_s / CHECK_HANG_S),
    )
    os.environ.setdefault("GNV_TEST_SHRINK", "64" if context.simulated else "1")
    # Loading a kernel at its first launch may wait for a stream that the test is holding up.
    os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
    call(context.programs / name)


def example(check: Callable[[Path, Path], None], context: Context) -> None:
    check(context.programs, context.folder)


PROBE = Case("probe", probe, Stage(0.1))
TESTS = sorted({path.name for kind in ("gpu", "simt") for path in BUNDLE.glob(f"{kind}/test_*")})
CASES = [
    Case("main-job", main_job, MAIN),
    Case("timing", timing, TIMINGS),
    Case("timing-safetensors", tensors.time_loading, TIMINGS, needs_gpu=True),
    Case("timing-cufile", lambda c: timing(c, BUNDLE / "lib/cufile/libcufile.so.0"), TIMINGS),
    Case("timing-table", tables.time_lookups, TIMINGS, needs_gpu=True),
    Case("python-bytes", tensors.host_bytes),
    Case("python-tensors", tensors.plain, needs_gpu=True),
    Case("python-expandable", tensors.expandable, needs_gpu=True),
    Case("python-graph", tensors.beside_a_capture, needs_gpu=True),
    Case("python-strided", models.strided, needs_gpu=True),
    Case("python-checkpoint", models.training_state, needs_gpu=True),
    Case("python-transformers", models.pretrained, needs_gpu=True),
    Case("python-streams", caches.streams, needs_gpu=True),
    Case("python-kv", caches.store, needs_gpu=True),
    Case("python-vllm", caches.vllm_worker, needs_gpu=True),
    Case("python-cupy", tensors.cupy_arrays, needs_gpu=True),
    Case("table-lookups", tables.lookups, needs_gpu=True),
    Case("table-graph", tables.graph, needs_gpu=True),
    Case("table-cupy", partial(tables.jit_example, "cupy_rows", "cupy"), needs_gpu=True),
    Case("table-numba", partial(tables.jit_example, "numba_rows", "numba_cuda"), needs_gpu=True),
    *(Case(name, partial(check_program, name)) for name in TESTS),
    Case("cufile", partial(check_program, "cufile_client")),
    *(Case(f"example-{check.__name__}", partial(example, check)) for check in examples.CHECKS),
    Case("nvidia-cufile", nvidias_cufile, LAST, needs_gpu=True, ours=False),
]
