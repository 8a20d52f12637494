"""`gpunvme run` wins over NVIDIA's own library, however a program finds that."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest
from volume import BUILD, run

GPUNVME = BUILD / "bin/gpunvme"
NVIDIAS = next(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib/libcufile.so.0"), None)

# Says which file has the cuFileRead that it is linked to, or that dlopen() gives it.
WHICH = """
#include <dlfcn.h>
#include <stdio.h>
void cuFileRead(void);
int main(int argc, char **argv) {
    Dl_info info;
#ifdef LINKED
    void *function = cuFileRead;
#else
    void *library = dlopen(argv[1], RTLD_NOW);
    void *function = library ? dlsym(library, "cuFileRead") : NULL;
#endif
    return !dladdr(function, &info) || puts(info.dli_fname) < 0;
}
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A folder with NVIDIA's library, and two programs whose RPATH leads to it."""
    if not NVIDIAS:
        pytest.skip("needs the nvidia-cufile package; see make setup")
    folder = tmp_path_factory.mktemp("nvidia")
    (folder / "which.c").write_text(WHICH)
    for name in ("libcufile.so", "libcufile.so.0"):
        (folder / name).symlink_to(NVIDIAS)
    flags = ["-D_GNU_SOURCE", "-fPIC", f"-Wl,--disable-new-dtags,-rpath={folder}", "-ldl"]
    run("cc", "which.c", "-o", "opens", *flags, cwd=folder)
    run("cc", "which.c", "-o", "links", "-DLINKED", "-L.", "-lcufile", *flags, cwd=folder)
    return folder


def found_by(*command, **kwargs):
    return Path(run(*command, **kwargs).stdout.strip()).resolve()


def install(prefix, libdir):
    """Lays the files out as `make install` does. Returns the command, and its environment."""
    shutil.copytree(BUILD / "lib/cufile", prefix / libdir / "gpunvme/cufile", symlinks=True)
    shutil.copy(BUILD / "lib/libgpunvme.so.0", prefix / libdir)
    shutil.copy(GPUNVME, prefix)
    return prefix / "gpunvme", os.environ | {"LD_LIBRARY_PATH": str(prefix / libdir)}


@pytest.mark.parametrize("libdir", [None, "lib", "lib/x86_64-linux-gnu"])
def test_it_wins_over_an_rpath(libdir, programs, tmp_path):
    command, env = install(tmp_path, libdir) if libdir else (GPUNVME, None)
    folder = tmp_path / libdir / "gpunvme/cufile" if libdir else BUILD / "lib/cufile"
    for name, *args in [["links"], ["opens", "libcufile.so"], ["opens", "libcufile.so.0"]]:
        assert found_by(programs / name, *args) == NVIDIAS.resolve()
        found = found_by(command, "run", programs / name, *args, env=env)
        assert found == (folder / "libcufile.so.0").resolve()


def test_a_program_still_gets_the_openssl_that_it_brings(programs, tmp_path):
    (tmp_path / "own.c").write_text("void cuFileRead(void) {}")
    own = tmp_path / "libcrypto.so.3"
    run("cc", "-shared", "own.c", "-o", own, f"-Wl,-soname={own.name}", cwd=tmp_path)
    flags = ["-D_GNU_SOURCE", f"-Wl,--enable-new-dtags,-rpath={tmp_path}", "-ldl"]
    run("cc", programs / "which.c", "-o", tmp_path / "opens", *flags)
    assert found_by(GPUNVME, "run", tmp_path / "opens", own.name) == own.resolve()


def test_it_works_from_a_folder_with_a_space(tmp_path):
    command, env = install(tmp_path / "my tools", "lib")
    result = run(command, "run", "cat", "/proc/self/maps", env=env)
    assert "my tools/lib/gpunvme/cufile/libcufile.so.0" in result.stdout and not result.stderr


def test_the_program_gets_its_arguments_and_keeps_its_variables():
    env = os.environ | {"LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": ""}
    script = 'printf "%s\\n" "$LD_PRELOAD" "$LD_LIBRARY_PATH" "$@"'
    script += '; test -e "$CUFILE_ENV_PATH_JSON" && exit 7'
    result = run(GPUNVME, "run", "sh", "-c", script, "-", "--help", "a b", env=env, check=False)
    preload, path, *args = result.stdout.splitlines()
    assert (result.returncode, args) == (7, ["--help", "a b"])
    assert preload.startswith("libm.so.6:") and Path(path) == (BUILD / "lib/cufile").resolve()


@pytest.mark.parametrize(
    "args, status, words",
    [
        ([], 2, "name a program"),
        (["--fast", "true"], 2, "--fast: unknown option"),
        (["--", "--no\nsuch"], 127, "--no\\x0asuch: No such file"),
        (["/"], 126, "Permission denied"),
    ],
)
def test_a_bad_command_gets_one_line(args, status, words):
    result = run(GPUNVME, "run", *args, check=False)
    assert result.returncode == status and words in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_missing_library_is_named(tmp_path):
    command, env = install(tmp_path, "lib")
    shutil.rmtree(tmp_path / "lib/gpunvme")
    result = run(command, "run", "true", env=env, check=False)
    assert result.returncode == 125 and "gpunvme/cufile is missing" in result.stderr
