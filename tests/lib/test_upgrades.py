"""Programs that were built against another version, and the README's sample as it stands."""

import errno
import os
import re
import shutil
import sys

from probes import store
from volume import BUILD, ROOT, run

RPATH = f"-Wl,-rpath,{BUILD}/lib:{BUILD}/simt"
# All that 0.1 exported, under its one symbol version.
HOST_CALLS = """batch_cancel batch_create batch_finish batch_submit batch_wait close fdopen fsync
    gather get_settings get_stats get_volume_stats last_error mem_alloc mem_device_pointer mem_free
    mem_register open path_name path_reason pread pread_ranges preadv pwrite pwritev size
    stream_enqueue stream_read stream_write version""".split()
VIEW_CALLS = "discard gather get get_many get_stats get_writable path_name path_reason put".split()


def link_against_0_1(folder, source):
    """Links a program with a library that has the symbols of 0.1. It then loads today's."""
    names = HOST_CALLS + [f"view_{call}" for call in VIEW_CALLS]
    (folder / "old.c").write_text("".join(f"void gnv_{name}(void) {{}}\n" for name in names))
    (folder / "old.map").write_text("GPUNVME_0.1 { global: gnv_*; };\n")
    linker = "-Wl,-soname=libgpunvme.so.0,--version-script=old.map"
    run("cc", "-shared", "-fPIC", linker, "old.c", "-o", "old.so", cwd=folder)
    run("cc", f"-I{ROOT}/include", source, "old.so", RPATH, "-o", "program", cwd=folder)
    return folder / "program"


def test_a_0_1_program_that_makes_host_calls_runs_unrebuilt(scratch):
    (scratch / "host.c").write_text(
        "#include <gpunvme.h>\n#include <unistd.h>\n"
        f"void *all[] = {{ {', '.join(f'gnv_{call}' for call in HOST_CALLS)} }};\n"
        """int main(void) {
            gnv_file *file;
            char text[9];
            return gnv_open("text", O_RDONLY, 0, &file) ||
                   write(1, text, gnv_pread(file, text, sizeof(text), 4)) < 0;
        }"""
    )
    (scratch / "text").write_text("old program")
    assert run(link_against_0_1(scratch, "host.c"), cwd=scratch).stdout == "program"


def test_the_loader_refuses_a_0_1_program_that_uses_views(scratch):
    for call in VIEW_CALLS:
        name = f"gnv_view_{call}"
        (scratch / "view.c").write_text(f"void {name}(void); int main(void) {{ {name}(); }}")
        result = run(link_against_0_1(scratch, "view.c"), check=False)
        assert result.returncode == 127 and f"{name}, version GPUNVME_0.1" in result.stderr


def build_the_readmes_sample(folder, include):
    """Gives a function that runs it with some count of blocks, and gives the put's answer."""
    sample = re.search(r"```cuda\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    kernel, host = sample.split("/* On the host: */")
    (folder / "sample.cu").write_text(
        f"""#include <err.h>\n#include <stdio.h>\n#include <stdlib.h>\n{kernel}
        int main(int, char **argv) {{
            unsigned blocks = atoi(argv[1]);
            long *ids;
            char *out;
            cudaMalloc(&ids, 256 * sizeof(*ids));
            cudaMemset(ids, 0, 256 * sizeof(*ids));
            cudaMalloc(&out, 256 * 400);
            {host}
            printf("%d %d %s", -err, cudaGetLastError(), err ? gnv_last_error() : "");
        }}"""
    )
    (folder / "mnt").mkdir()
    store(folder / "mnt/table.bin", 400)
    compiler = (sys.executable, ROOT / "gpu/sim/simtcc.py", "g++", "-std=gnu++17", f"-I{include}")
    run(*compiler, "-c", "-o", "sample.o", "sample.cu", cwd=folder)
    libraries = BUILD / "lib/libgpunvme.so", BUILD / "simt/libcuda.so.1"
    kernels = BUILD / "obj/gpu/cuda/kernels.simt.o"
    run("g++", "sample.o", kernels, *libraries, RPATH, "-o", "sample", cwd=folder)

    def launch(blocks, **env):
        output = run("./sample", blocks, cwd=folder, env=os.environ | env).stdout
        err, pending, message = output.split(" ", 2)
        return int(err), int(pending), message

    return launch


def test_the_readmes_sample_catches_a_refused_launch(scratch):
    launch = build_the_readmes_sample(scratch, ROOT / "include")
    assert launch(1) == (0, 0, "")
    assert launch(0)[:2] == (errno.EIO, 9)
    err, pending, message = launch(1, GNV_SIMT_REGISTERS="264")
    assert (err, pending) == (errno.EIO, 701) and "too many resources" in message


def copy_headers(folder):
    shutil.copytree(ROOT / "include", folder / "include")
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/abi.txt", folder / "scripts")
    return lambda *args: run(
        sys.executable, ROOT / "scripts/abi.py", *args, cwd=folder, check=False
    )


def test_kernels_built_for_the_next_abi_are_told_to_rebuild(scratch):
    assert copy_headers(scratch)("--next").returncode == 0
    number = int((ROOT / "scripts/abi.txt").read_text().split()[0])
    err, _, message = build_the_readmes_sample(scratch, scratch / "include")(1)
    assert err == errno.EPROTO
    assert re.search(f"built for device ABI {number + 1},.* has ABI {number}; rebuild", message)


def test_lint_fails_when_the_device_headers_change_and_the_number_does_not(scratch):
    abi, header = copy_headers(scratch), scratch / "include/gpunvme/queue.h"
    assert abi("--amend").returncode == 0
    header.write_text("/* A new comment. */\n" + header.read_text().replace("\t", "  "))
    assert abi().returncode == 0
    header.write_text(header.read_text().replace("uint32_t depth;", "uint64_t depth;"))
    assert abi().returncode == 1 and "--next" in abi().stderr
    assert abi("--next").returncode == 0 and abi().returncode == 0
