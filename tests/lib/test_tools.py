"""The gpunvme command, the examples and the demo, as a user runs them."""

import json
import os
import re
import shutil
import subprocess

import pytest
from probes import GPUNVME, store
from volume import BUILD, MIB, ROOT, run

AWKWARD = 'it\'s a $(file) "with"\na newline'


def cat(*args, **kwargs):
    return subprocess.run([GPUNVME, "cat", *args], capture_output=True, timeout=60, **kwargs)


@pytest.mark.parametrize("where", ["volume", "scratch"])
def test_cat_gives_any_range(where, request):
    file = request.getfixturevalue(where) / AWKWARD
    data = store(file, 33 * MIB + 5)
    for args, expected in [
        ([], data),
        (["--offset", "8"], data[8:]),
        (["--offset=1.5k", "--length", "17MiB"], data[1536 : 1536 + 17 * MIB]),
        (["--length", "0"], b""),
        (["--offset", "1T"], b""),
    ]:
        result = cat(*args, file)
        assert (result.returncode, result.stderr) == (0, b"")
        assert result.stdout == expected


@pytest.mark.parametrize(
    "args, words",
    [
        ([], "name a command"),
        (["dog"], "unknown command 'dog'"),
        (["cat"], "name one file"),
        (["cat", "a", "b"], "name one file"),
        (["cat", "--offset"], "--offset needs a value"),
        (["cat", "--offset", "-1", "a"], "--offset: '-1' is not a size"),
        (["cat", "--length", "99999999T", "a"], "too large"),
        (["cat", "--lines", "a"], "--lines: unknown option"),
        (["cat", "-xy", "a"], "-x: unknown option"),
        (["cat", "no\nsuch"], "no\\x0asuch: No such file"),
        (["cat", "."], "is a directory"),
        (["cat", "/dev/null"], "not a regular file"),
        (["cat", "/proc/cpuinfo"], "has no size"),
    ],
)
def test_bad_input_gets_one_line(args, words):
    result = run(GPUNVME, *args, check=False)
    assert result.returncode != 0 and result.stdout == ""
    assert words in result.stderr and result.stderr.count("\n") == 1


def test_cat_reports_a_full_output(scratch):
    store(scratch / "file", 100)
    with open("/dev/full", "wb") as full:
        result = subprocess.run([GPUNVME, "cat", scratch / "file"], stdout=full, stderr=-1)
    assert result.returncode == 1 and b"No space" in result.stderr


def test_stat_keeps_any_name_as_text(volume):
    for name, shown in [(AWKWARD, AWKWARD), (os.fsdecode(b"caf\xe9"), "caf\\xe9")]:
        store(volume / name, 123)
        report = json.loads(run(GPUNVME, "stat", "--json", volume / name).stdout)
        assert report["file"] == str(volume / shown)
        assert (report["size"], report["path"]) == (123, "proxy")


def test_the_library_exports_its_header_and_needs_no_cuda():
    library = BUILD / "lib/libgpunvme.so"
    exported = set(re.findall(r" T (\S+)", run("nm", "-D", library).stdout))
    header = "".join((ROOT / "include" / h).read_text() for h in ("gpunvme.h", "gpunvme/abi.h"))
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    assert {name.split("@@")[0] for name in exported} == set(re.findall(r"(gnv_\w+)\(", header))
    assert all("@@GPUNVME_" in name for name in exported)
    for program in (library, BUILD / "bin/mount.gpunvme"):
        assert "cuda" not in run("ldd", program).stdout


def test_the_example_says_where_it_ran(volume):
    store(volume / "rows", 3 * MIB + 1)
    result = run(ROOT / "examples/run", "read_rows", volume / "rows", "400")
    assert "path proxy" in result.stdout and "7865 rows of 400 bytes match" in result.stdout
    assert ("SIMT simulator" in result.stdout) == (not os.path.exists("/dev/nvidiactl"))


def demo(scratch, file, **env):
    """Runs `make demo`, and checks that it left nothing behind."""
    (scratch / "tmp").mkdir()
    env = os.environ | env | {"TMPDIR": str(scratch / "tmp")}
    result = run("make", "-C", ROOT, "demo", f"B={BUILD}", f"FILE={file}", env=env, check=False)
    assert os.listdir(scratch / "tmp") == []
    assert str(scratch / "tmp") not in open("/proc/self/mounts").read()
    return result


@pytest.mark.parametrize("size", [0, 100001])
def test_the_demo_takes_any_file(size, scratch, make_volume):
    name = AWKWARD.replace("\n", " ")
    store(scratch / name, size)
    result = demo(scratch, scratch / name)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{size} bytes match" in result.stdout and "demo: passed" in result.stdout


def test_the_demo_cleans_up_after_a_failure(scratch, make_volume):
    store(scratch / "file", 1000)
    result = demo(scratch, scratch / "file", GPUNVME_TIMEOUT_MS="soon")
    assert result.returncode != 0 and "GPUNVME_TIMEOUT_MS" in result.stderr


def test_the_demo_refuses_a_missing_file(scratch):
    result = demo(scratch, scratch / "missing")
    assert result.returncode != 0 and "missing: not a file" in result.stderr


@pytest.mark.timeout(600)
def test_a_real_model_goes_through_the_demo_and_loads_from_the_mount(volume, scratch):
    import numpy
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from safetensors.numpy import load_file

    try:
        model = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    result = demo(scratch, model)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("path proxy") == 2

    shutil.copy(model, volume / "model.safetensors")
    volume.remount()
    expected = load_file(model)
    with safe_open(volume / "model.safetensors", "numpy") as loaded:
        assert len(expected) > 100 and set(loaded.keys()) == set(expected)
        assert all(numpy.array_equal(loaded.get_tensor(key), expected[key]) for key in expected)
