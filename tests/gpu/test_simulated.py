"""What `make gpu-check` runs on a GPU, under the simulator."""

import os
import re
import sys

import pytest
from gpu.examples import CHECKS, run
from volume import BUILD, ROOT


@pytest.mark.parametrize("check", CHECKS)
def test_an_example_on_a_volume(check, volume):
    check(BUILD / "simt", volume.path)


def test_every_example_has_a_check():
    names = {path.stem for path in (ROOT / "examples").glob("*.cu")}
    assert names == {check.__name__ for check in CHECKS}


def test_the_gather_reads_what_numpy_wrote(scratch):
    import numpy

    table = numpy.random.default_rng(1).standard_normal((500, 33), numpy.float32)
    numpy.save(scratch / "table.npy", table)
    said = run(BUILD / "simt/npy_gather", scratch / "table.npy", 499, 7, 7).stdout
    assert numpy.array_equal(numpy.loadtxt(said.splitlines(), numpy.float32), table[[499, 7, 7]])


def gpu_check(scratch, *tests, wrapper=(), status=0, **env):
    """Runs the body of `make gpu-check` on the simulator's programs."""
    variables = [f"{name}={value}" for name, value in dict(env, TMPDIR=scratch, MIB=3).items()]
    script = [sys.executable, "-B", ROOT / "tests/gpu/check.py"]
    programs = [BUILD / "tests/simt/timing", BUILD / "simt", *tests]
    said = run("env", *variables, *wrapper, *script, *programs, status=status).stdout
    assert os.listdir(scratch) == []
    return said


def test_gpu_check_times_every_way_and_reports_a_failed_test(scratch):
    wrapper = [BUILD / "bin/gpunvme", "run"]
    said = gpu_check(scratch, "/bin/true", "/bin/false", wrapper=wrapper, status=1)
    assert "kernels run on SIMT simulator" in said and "simulated: " in said
    assert len(re.findall(r" \d+ MB/s +\d+\.\d\d\n", said)) == 11 and "verified" in said
    assert "gpunvme's cuFileRead" in said and "NVIDIA" not in said
    assert len(re.findall("^passed ", said, re.M)) == len(CHECKS) + 1
    assert "FAILED false" in said and said.endswith("gpu-check: FAILED\n")


def test_gpu_check_gives_each_verdict_a_line_when_tests_end_together(scratch):
    said = gpu_check(scratch, *["/bin/true"] * 100, PYTHONUNBUFFERED=1)
    assert len(re.findall(r"^passed true in \d+ s$", said, re.M)) == 100


def test_gpu_check_skips_with_no_gpu(scratch):
    assert "gpu-check: skipped" in gpu_check(scratch, GNV_SIMT_DEVICES=0)
