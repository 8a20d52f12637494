"""`make gpu-bundle`, and its folder on a machine that has next to nothing."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from volume import BUILD, ROOT, run, wait_until

pytestmark = pytest.mark.timeout(900)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
UNHURRIED = ["--budget=8000", "--limit=800"]
HAS_GPU = os.path.exists("/dev/nvidiactl")


def make(*words, **kwargs):
    return run("make", "-C", ROOT, f"B={os.path.relpath(BUILD, ROOT)}", *words, **kwargs)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("nvcc") and not os.environ.get("NVCC"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("built") / "bundle"
    make("gpu-bundle", f"BUNDLE={folder}", timeout=850)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def bundle(built, scratch, monkeypatch):
    """A copy to change. Its runs find no cached model, and must leave nothing behind."""
    (scratch / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch / "tmp"))
    monkeypatch.setenv("HF_HUB_CACHE", str(scratch / "hub"))
    monkeypatch.chdir(scratch)
    yield shutil.copytree(built, scratch / "it's a bundle")
    assert os.listdir(scratch / "tmp") == []
    assert str(scratch) not in Path("/proc/self/mounts").read_text()


def only(*patterns):
    return [f"--only={pattern}" for pattern in patterns]


def results(path="gpu-check.json"):
    report = json.loads(Path(path).read_text())
    return report, {f"{case['path']}/{case['case']}": case for case in report["cases"]}


def check(bundle, *args, status=0, **kwargs):
    result = run(bundle / "run", *UNHURRIED, *args, check=False, timeout=850, **kwargs)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout, *results()


def add_script(bundle, name, text):
    for kind in ("gpu", "simt"):
        (bundle / kind / name).write_text(f"#!/bin/bash\n{text}\n")
        (bundle / kind / name).chmod(0o755)


def needs_of(*files):
    return set(re.findall(r"(/\S+) \(0x", run("ldd", *files).stdout))


@pytest.fixture
def bare_root(built, scratch, needs_root):
    """Runs the bundle with no network, in a root that has only Python and the C and C++ runtimes.
    There is no shell, fusermount3 or OpenSSL."""
    root = scratch / "root"
    query = "import _ctypes, sysconfig; print(_ctypes.__file__, sysconfig.get_path('stdlib'))"
    ctypes, stdlib = run("/usr/bin/python3", "-c", query).stdout.split()
    programs = ["/usr/bin/python3", "/usr/bin/env"]
    for file in [*programs, *needs_of(*programs, ctypes, BUILD / "simt/libcuda.so.1")]:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    for folder in (stdlib[1:], "proc", "dev", "tmp", "var/tmp", "root"):
        (root / folder).mkdir(parents=True)
    run("tar", "-C", built.parent, "-cf", scratch / "bundle.tar", built.name)
    run("tar", "-C", root, "-xf", scratch / "bundle.tar")

    def start(*args, devices=("null", "fuse"), wrapper=()):
        script = f"""set -e; cd "$0"; mount --bind -o ro {stdlib} .{stdlib}; mount -t proc proc proc
            for name in {" ".join(devices)}; do >dev/$name; mount --bind /dev/$name dev/$name; done
            exec chroot . /usr/bin/env -i HOME=/root PATH=/usr/bin /bundle/run "$@" """
        command = ["unshare", "--net", "--mount", "bash", "-c", script, root, *UNHURRIED, *args]
        said = run(*wrapper, *command, timeout=850).stdout
        assert os.listdir(root / "var/tmp") == []
        return said, *results(root / "gpu-check.json")

    start.root = root
    return start


def test_in_a_bare_root_kernels_read_a_real_model_and_every_byte_matches(bare_root):
    from huggingface_hub import hf_hub_download

    try:
        model = Path(hf_hub_download(MODEL, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    cached = Path("root/.cache/huggingface/hub", *model.parts[-4:])
    (bare_root.root / cached).parent.mkdir(parents=True)
    shutil.copy(model, bare_root.root / cached)
    chosen = ["*/main-job", "local/timing*", "local/python-*", "proxy/cufile", "proxy/test_batch"]
    said, report, cases = bare_root("--mib=2", *only(*chosen, "local/example-read_rows"))

    assert report["file"] == f"/{cached}" and model.stat().st_size > 80 << 20
    for path in ("local", "proxy"):
        assert cases[f"{path}/main-job"]["status"] == "passed"
        assert f"kernel on SIMT simulator, path {path}\n" in cases[f"{path}/main-job"]["output"]
        assert f"all {model.stat().st_size} bytes match" in cases[f"{path}/main-job"]["output"]
    assert len(cases["local/timing"]["figures"]) == 21
    amounts = {row["name"]: row["value"] for row in cases["local/timing"]["amounts"]}
    assert amounts["mean command of a stream read"] >= 4 and "one warp's 32 rows" in amounts
    assert "gpunvme's cuFileRead" in [f["name"] for f in cases["local/timing-cufile"]["figures"]]
    assert len(cases["proxy/cufile"]["tests"]) > 20 and cases["proxy/test_batch"]["tests"]
    skipped = {name: case["reason"] for name, case in cases.items() if case["status"] != "passed"}
    assert "no NVIDIA driver" in skipped.pop("local/probe")
    assert set(skipped.values()) == {"needs a GPU"} and "local/python-graph" in skipped
    assert report["simulated"] and "simulated: these figures say nothing about a GPU" in said
    assert said.endswith("gpu-check: passed under the SIMT simulator, with no GPU\n")
    assert (bare_root.root / "bundle/lib/libcrypto.so.3").exists()


def test_with_no_fuse_and_no_io_uring_the_rest_runs_on_a_generated_file(bare_root):
    wrapper = [BUILD / "tests/lib/no_uring"]
    said, report, cases = bare_root(*only("*/main-job"), devices=["null"], wrapper=wrapper)
    assert cases["local/main-job"]["status"] == "passed"
    assert cases["proxy/main-job"]["status"] == "skipped"
    assert "no FUSE here" in cases["proxy/main-job"]["reason"]
    assert report["file"].startswith("generated") and "file: generated" in said


def test_it_reads_any_file_named(bundle):
    name = os.fsdecode(b'-it\'s "a"\n$(caf\xe9)')
    Path(name).write_bytes(os.urandom(100001))
    _, report, cases = check(bundle, *only("*/main-job"), "--", name)
    assert report["file"] == os.path.abspath(name)
    assert all("all 100001 bytes match" in cases[n]["output"] for n in cases if "main" in n)


@pytest.mark.parametrize(
    "args, words",
    [
        (["missing"], "not a file"),
        (["--only=local/nothing"], "proxy/test_host"),
        (["--mib=0"], "1 to 2000"),
        (["--json=tmp"], "regular file"),
        (["--json=no/such"], "No such file"),
    ],
)
def test_bad_input_is_refused_at_once(bundle, args, words):
    result = run(bundle / "run", *args, check=False)
    assert result.returncode and words in result.stderr and not result.stdout


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def add_stubborn_test(bundle):
    """It ignores SIGTERM, and has an orphan in another session that keeps its folder busy."""
    pids = bundle.parent / "pids"
    text = f"""trap '' TERM; cd "$TMPDIR"
        (setsid sleep 9999 & echo $! $$ >{pids}.new; mv {pids}.new {pids}); sleep 9999"""
    add_script(bundle, "test_stubborn", text)
    return lambda: pids.exists() and pids.read_text().split()


def test_a_hung_case_is_killed_whole_and_named_and_the_others_are_kept(bundle):
    pids = add_stubborn_test(bundle)
    add_script(bundle, "test_wrong", "echo the cause; exit 3")
    add_script(bundle, "test_zealous", "for _ in {1..32}; do echo slow; sleep 0.5; done")
    chosen = only("proxy/test_stubborn", "local/test_wrong", "local/test_zealous")
    said, report, cases = check(bundle, "--limit=15", *chosen, status=1)
    assert [case["status"] for case in cases.values()][1:] == ["failed", "passed", "hung"]
    assert re.search(r"^hung +proxy/test_stubborn .*killed after 15 s of silence$", said, re.M)
    assert re.search(r"still running: process \d+ sleep", said) and "    the cause\n" in said
    assert report["verdict"] == "FAILED" and pids() and not any(map(is_alive, pids()))


HANGING_SUITE = """
#include <unistd.h>
#include "tests/unit/unit.h"
START_TEST(before) {} END_TEST
START_TEST(never_ends) { pause(); } END_TEST
START_TEST(after) {} END_TEST
const char unit_name[] = "a suite";
void unit_add_tests(TCase *tests) {
    tcase_add_test(tests, before); tcase_add_test(tests, never_ends); tcase_add_test(tests, after);
}
"""


def test_a_hung_test_is_named_and_its_program_goes_on(bundle):
    libraries = [BUILD / "obj/libunit.a", *run("pkg-config", "--libs", "check").stdout.split()]
    Path("suite.c").write_text(HANGING_SUITE)
    run("cc", f"-I{ROOT}", "suite.c", "-o", bundle / "simt/test_suite", *libraries)
    shutil.copy(bundle / "simt/test_suite", bundle / "gpu")
    said, _, cases = check(bundle, "--limit=21", *only("local/test_suite"), status=1)
    verdicts = [(test["name"], test["status"]) for test in cases["local/test_suite"]["tests"]]
    assert verdicts == [("before", "passed"), ("never_ends", "hung"), ("after", "passed")]
    assert ": never_ends hung\n" in said


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_killed_keeps_its_results_and_leaves_no_process(bundle, number):
    pids = add_stubborn_test(bundle)
    chosen = only("local/main-job", "proxy/test_stubborn", "local/nvidia-cufile")
    with subprocess.Popen([bundle / "run", *UNHURRIED, *chosen]) as runner:
        wait_until(pids, "the case has started", 300)
        runner.send_signal(number)
    wait_until(lambda: not any(map(is_alive, pids())), "its processes are gone", 300)
    report, cases = results()
    last = "stopped" if number == signal.SIGTERM else "running"
    assert [case["status"] for case in cases.values()][1:] == ["passed", last, "not run"]
    assert runner.returncode and report["verdict"] == "incomplete"
    for logs in Path("tmp").iterdir() if number == signal.SIGKILL else ():
        wait_until(lambda logs=logs: not list(logs.glob("*stubborn")), "the volume is gone", 300)
        shutil.rmtree(logs)


def test_the_time_budget_ends_a_run_which_then_has_not_passed(bundle):
    add_stubborn_test(bundle)
    _, report, cases = check(bundle, "--budget=2", *only("local/test_stubborn"), status=1)
    assert report["verdict"] == "incomplete"
    assert "time budget" in cases["local/test_stubborn"]["reason"]


def test_the_double_never_passes_for_a_gpu(bundle):
    for program in [*bundle.glob("gpu/*"), *bundle.glob("bin/*"), *bundle.glob("lib/**/*.so*")]:
        assert "simt" not in run("patchelf", "--print-rpath", program).stdout
    assert list(bundle.rglob("libcuda*")) == [bundle / "simt/driver/libcuda.so.1"]
    env = os.environ | {"LD_LIBRARY_PATH": str(bundle / "simt/driver")}
    _, report, cases = check(bundle, *only("local/python-graph"), status=1, env=env)
    assert report["simulated"] and "test double" in cases["local/probe"]["reason"]


def test_with_a_driver_it_runs_the_gpus_programs(bundle):
    """The driver only gives its name, so CUDA's runtime finds no GPU in it."""
    Path("driver.c").write_text(
        """#include <string.h>
        int cuInit(int flags) { return 0; }
        int cuDeviceGetName(char *name, int n, int device) { return !strcpy(name, "A card"); }"""
    )
    run("cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1")
    env = os.environ | {"LD_LIBRARY_PATH": os.getcwd()}
    chosen = only("local/main-job", "local/nvidia-cufile")
    command = [sys.executable, bundle / "run", *UNHURRIED, "--mib=1", *chosen]
    said = run(*command, env=env, check=False).stdout
    report, cases = results()
    assert not report["simulated"] and said.endswith("gpu-check: FAILED on A card\n")
    assert all("no usable GPU" in cases[name]["output"] for name in cases if "probe" not in name)


def code_in(program):
    """The kinds of device code in its fat binaries."""
    content, found = program.read_bytes(), set()
    for match in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", content):
        at = match.end() + 8
        end = at + struct.unpack_from("<Q", content, match.end())[0]
        while at < end:
            kind, _, header_bytes, payload_bytes = struct.unpack_from("<HHIQ", content, at)
            arch = struct.unpack_from("<I", content, at + 28)[0]
            found.add(({1: "ptx", 2: "elf"}[kind], arch))
            at += header_bytes + payload_bytes
    return found


def test_it_has_every_test_with_code_for_an_h100_and_ptx(built):
    sources = [
        path for path in ROOT.glob("tests/lib/test_*.cu") if "rig.cuh" not in path.read_text()
    ]
    assert {path.name for path in built.glob("gpu/test_*")} == {path.stem for path in sources}
    assert sorted(os.listdir(built / "gpu") + ["driver"]) == sorted(os.listdir(built / "simt"))
    for program in [built / "lib/libgpunvme.so.0", *built.glob("gpu/*")]:
        if program.name != "cufile_client":
            code = code_in(program)
            assert HAS_GPU or ("elf", 90) in code, program
            assert any(kind == "ptx" for kind, _ in code), program


def test_it_refuses_to_be_too_large_or_to_replace_other_files(built, scratch):
    result = make("gpu-bundle", f"BUNDLE={scratch}/new", "BUNDLE_MIB=1", check=False)
    assert result.returncode and "over the limit of 1" in result.stderr and not os.listdir(scratch)
    (scratch / "mine").touch()
    result = make("gpu-bundle", f"BUNDLE={scratch}", check=False)
    assert result.returncode and os.listdir(scratch) == ["mine"]
