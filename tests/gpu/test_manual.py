"""The manual's links, and its samples in shell, C and CUDA. test_guides.py runs those in Python."""

import os
import re
import sys

import manual
import pytest
from volume import BUILD, MIB, ROOT, mount_entry, run

pytestmark = pytest.mark.timeout(300)
SHELL, C, CUDA = map(manual.samples, ("sh", "c", "cuda"))
LIBRARY = BUILD / "lib/libgpunvme.so", f"-Wl,-rpath,{BUILD}/lib:{BUILD}/simt"


def test_every_link_leads_somewhere_and_every_page_is_linked():
    assert manual.broken_links(ROOT) == []
    starts = ROOT / "README.md", ROOT / "docs/architecture.md"
    linked = {target for page in starts for target, _ in manual.links(page)}
    assert set(manual.pages()) <= linked


def test_a_missing_page_or_heading_is_a_broken_link(scratch):
    (scratch / "a.md").write_text("# A `b`, c\n[good](#a-b-c) [bad](a.md#b) [bad](b.md)\n")
    assert len(manual.broken_links(scratch)) == 2


def test_the_pages_that_sources_name_exist():
    sources = "common driver examples fs gpu include mkfs packaging scripts tests tools".split()
    text = run("grep", "-rhoIE", r"docs/[a-z/-]+\.md", "pyproject.toml", *sources, cwd=ROOT).stdout
    assert {name for name in text.split() if not (ROOT / name).is_file()} == set()


def test_every_sample_is_run_or_says_why_not():
    for page in manual.pages():
        text = page.read_text()
        assert "```" not in manual.FENCE.sub("", text), f"{page} has an indented or open fence"
        for excuse, language, code in manual.FENCE.findall(text):
            if excuse:
                assert re.match("(not run|run by): .", excuse), (page, excuse)
                assert all((ROOT / name).exists() for name in re.findall(r"tests/[\w/.]+", excuse))
            else:
                assert language in ("sh", "c", "cuda", "python", "text"), (page, code)


@pytest.mark.parametrize("page", SHELL)
def test_the_commands_of(page, scratch):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    script = "".join(SHELL[page])
    if page != "README.md":  # which starts from nothing
        script = f"""PATH=$PWD/build/bin:$PATH
            mkdir mnt && mkfs.gpunvme --size 1G vol.img && mount.gpunvme vol.img mnt
            head -c 1M /dev/urandom >mnt/table.bin
            {script}"""
    (scratch / "build").symlink_to(BUILD)
    (scratch / "examples").symlink_to(ROOT / "examples")
    (scratch / "load.py").write_text("import ctypes\nassert ctypes.CDLL('libcufile.so.0').gnv_open")
    # `set -e` passes over a failure to the left of &&.
    script = script.replace(" && ", "; ")
    try:
        run("bash", "-ec", script, cwd=scratch, env=os.environ | {"GPUNVME_BUILD": str(BUILD)})
    finally:
        for folder in filter(mount_entry, scratch.iterdir()):
            run(BUILD / "bin/gpunvme", "umount", folder)


def program(declarations, givens, bodies):
    """A program in which each body has an open `file` and the givens, and must leave `err` 0."""
    checked = (f'{{\n{body}if (err) errx(1, "%s", gnv_last_error());\n}}' for body in bodies)
    return f"""#include <err.h>\n{declarations}
        int main(void) {{
            gnv_file *file;
            if (gnv_open("mnt/table.bin", O_RDWR, 0, &file)) errx(1, "%s", gnv_last_error());
            {givens}
            {"".join(checked)}
            return gnv_close(file);
        }}"""


@pytest.fixture
def folder(volume):
    (volume / "table.bin").write_bytes(os.urandom(MIB))
    return volume.folder


@pytest.mark.parametrize("page", C)
def test_the_c_of(page, folder):
    givens = "char buf[800], keys[256] = {1}, values[256] = {2}; long ids[] = {7, 0}; size_t n = 2;"
    (folder / "a.c").write_text(program("#include <gpunvme.h>", givens, C[page]))
    run("cc", "-Wall", "-Werror", f"-I{ROOT}/include", "a.c", *LIBRARY, cwd=folder)
    run("./a.out", cwd=folder)


@pytest.mark.parametrize("page", CUDA)
def test_the_cuda_of(page, folder):
    kernels, hosts = zip(*(code.split("/* On the host: */") for code in CUDA[page]), strict=True)
    givens = """unsigned blocks = 2; uint32_t *out; char *src;
        cudaMalloc(&out, blocks * 1024); cudaMalloc(&src, blocks * 4096);"""
    source = program("#include <gpunvme_device.cuh>\n" + "".join(kernels), givens, hosts)
    (folder / "a.cu").write_text(source)
    simtcc = sys.executable, ROOT / "gpu/sim/simtcc.py", "g++", "-std=gnu++17", f"-I{ROOT}/include"
    run(*simtcc, "-c", "-o", "a.o", "a.cu", cwd=folder)
    simulator = BUILD / "obj/gpu/cuda/kernels.simt.o", BUILD / "simt/libcuda.so.1"
    run("g++", "a.o", *simulator, *LIBRARY, cwd=folder)
    run("./a.out", cwd=folder)
