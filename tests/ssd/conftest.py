import pytest

from ssd.machine import Machine
from ssd.ssd import make_ssd

__all__ = ["make_ssd"]


@pytest.fixture
def machine(scratch):
    return Machine(scratch / "root [*]")  # a name that would be a pattern, if it were taken as one
