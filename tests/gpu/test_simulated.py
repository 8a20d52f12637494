"""The examples, under the simulator."""

import pytest
from gpu.gpucheck.examples import CHECKS, run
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
