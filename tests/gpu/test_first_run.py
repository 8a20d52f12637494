"""What a first run installs and builds, and a user's own program."""

import os
import re
import shutil
from pathlib import Path

import pytest
from volume import BUILD, ROOT, run

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def fake(scratch, monkeypatch):
    """Puts a script first on the PATH. What it appends to $LOG is in `fake.log`."""

    def add(name, text):
        (scratch / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (scratch / "bin" / name).chmod(0o755)

    (scratch / "bin").mkdir()
    add.log = scratch / "log"
    add("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    monkeypatch.setenv("PATH", f"{scratch}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("LOG", str(add.log))
    for name in ("MAKEFLAGS", "MAKELEVEL", "CUDA_ARCHS", "GPU_ARCH", "NVCC"):
        monkeypatch.delenv(name, raising=False)
    return add


def packages_in(*patterns):
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return {word for file in files for word in re.sub("#.*", "", file.read_text()).split()}


@pytest.mark.parametrize("goals", ["demo", "gpu-check", "test", "demo lint", ""])
def test_setup_installs_what_its_goals_need(goals, fake, scratch):
    tree = scratch / "tree"
    for pattern in ("Makefile", "scripts/*", "tests/apt-packages.txt", "tests/*/apt-packages.txt"):
        for file in filter(Path.is_file, ROOT.glob(pattern)):
            (tree / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tree / file.relative_to(ROOT))
    fake("dpkg-query", "exit 1")
    fake("sudo", 'exec "$@"')
    fake("nvcc", "true")
    fake("apt-get", '[[ $1 != satisfy ]] || echo "${@:2}" >>"$LOG"')
    fake("python3", "mkdir -p .venv/bin && ln -s /bin/true .venv/bin/pip")
    run("make", "-C", tree, "setup", *goals.split(), "MAKE=true")

    installed = {word for word in fake.log.read_text().split() if not word.startswith("-")}
    lists = {"demo": [], "gpu-check": ["tests/gpu/apt-packages.txt"]}
    wanted = packages_in("scripts/apt*", *lists.get(goals, ["tests/**/apt-packages.txt"]))
    assert installed == wanted | (set() if goals == "demo" else {"python3-venv"})
    assert (tree / ".venv").exists() == (goals != "demo")


def test_the_demos_one_architecture_is_never_what_gets_installed(fake, scratch):
    fake("nvcc", '[[ $1 == --list* ]] && printf "compute_%s\n" 75 80 90 100 120 || >"${@: -2:1}"')
    fatbin = scratch / "build/obj/gpu/kernels.fatbin"

    def make(*words):
        return run("make", "-C", ROOT, f"B={scratch}/build", *words).stdout

    def would_build(*words):
        return sorted(map(int, re.findall(r"code=sm_(\d+) .*?(?=.*--fatbin)", make("-n", *words))))

    assert would_build("demo") == [80] and "examples/checkpoint" not in make("-n", "demo")
    fake("nvidia-smi", "echo 9.0")
    assert would_build("demo") == [90]
    make(fatbin, "CUDA_ARCHS=90")
    assert would_build("demo") == would_build("all", "CUDA_ARCHS=90") == []
    for goal in ("all", "install", "deb", "wheel", "gpu-bundle"):
        assert would_build(goal) == [80, 90, 100, 120]
    make(fatbin)
    assert would_build("demo") == would_build("install") == []


PROGRAM = """\ufeff#include <cstdio>
#include <cuda_runtime_api.h>
#include <device_launch_parameters.h>
#include <gpunvme_device.cuh>
#include "../offset.h"

__constant__ int wanted[2];
__device__ int got;
__global__ void peek(gnv_view view, char *out) { got = gnv_read(view, out, wanted[1], OFFSET); }

int main(int argc, char **argv)
{
    int unused, n = 5;
    gnv_file *file;
    gnv_view view;
    char *out;

    if (gnv_open(argv[1], O_RDONLY, 0, &file) || gnv_view_get(file, NULL, &view))
        return puts(gnv_last_error()), 1;
    cudaMallocManaged(&out, 5);
    cudaMemcpyToSymbol(wanted, &n, sizeof(n), sizeof(n));
    peek<<<1, 1>>>(view, out);
    n = 0;
    if (cudaError_t error = cudaMemcpyFromSymbol(&n, got, sizeof(n)))
        return puts(cudaGetErrorName(error)), 1;
    int err = gnv_view_put(view, NULL);
    printf("%d %.*s [%s] [%s] %c\\n", err, n, out, argv[2], argv[3], getchar());
    return 77;
}
"""


@pytest.fixture
def own_file(scratch):
    """Its name, from `scratch`."""
    name = Path('-it\'s: a "$(folder)"/my #1 `kernel`\n%.cu')
    (scratch / name).parent.mkdir()
    (scratch / name).write_text(PROGRAM)
    (scratch / "offset.h").write_text("#define OFFSET 4\n")
    (scratch / "data").write_text("say hello, world")
    return name


def run_own(scratch, *args):
    env = os.environ | {"GPUNVME_BUILD": str(BUILD)}
    options = dict(cwd=scratch, env=env, input="!", check=False, timeout=550)
    return run(ROOT / "examples/run", *args, **options)


def test_a_users_file_runs_with_its_arguments_and_follows_its_edits(own_file, fake, scratch):
    result = run_own(scratch, own_file, "data", "$a b", "")
    assert (result.stdout, result.returncode) == ("0 hello [$a b] [] !\n", 77), result.stderr
    assert "under the SIMT simulator" in result.stderr
    (scratch / "offset.h").write_text("#define OFFSET nonsense\n")
    result = run_own(scratch, own_file, "data", "", "")
    assert result.returncode == 2 and not result.stdout and "_.cu:9:" in result.stderr


@pytest.mark.skipif(not os.environ.get("NVCC", shutil.which("nvcc")), reason="needs nvcc")
def test_with_a_gpu_nvcc_builds_a_users_file(own_file, fake, scratch):
    fake("nvidia-smi", "echo 9.0")
    result = run_own(scratch, own_file, "data", "", "")
    assert "simulator" not in result.stderr
    assert re.match("0 hello|.*no NVIDIA driver", result.stdout), result.stderr


@pytest.mark.parametrize("name, words", [("nothing", "no such example"), ("no.cu", "not a file")])
def test_what_is_not_there_is_named(name, words, scratch):
    result = run_own(scratch, name)
    assert result.returncode == 2 and f"run: {name}: {words}" in result.stderr
