"""Breaks each rule of the device code that a schedule can show, and expects its test to fail."""

import os

import pytest
from mutants import MUTANTS
from volume import BUILD, run


def outcome(mutant, test):
    env = os.environ | {"GNV_TEST_MUTANT": mutant, "GNV_TEST_ONLY": test}
    return run(BUILD / "tests/lib/mutants", env=env, check=False)


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name):
    test = MUTANTS[name].caught_by
    assert "100%: Checks" in outcome("none", test).stdout
    broken = outcome(name, test)
    assert broken.returncode == 1 and f":F:queue protocol:{test}:" in broken.stdout
    if name == "no_async_limit":  # a deadlock, which the deadline ends
        assert "gave -110" in broken.stdout
