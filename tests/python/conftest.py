"""Has `import gpunvme` find the checkout's package and library, and the CUDA test double."""

import ctypes
import sys

import pytest
from ssd.ssd import make_ssd  # noqa: F401
from volume import BUILD, ROOT

ctypes.CDLL(BUILD / "lib/libgpunvme.so.0")
sys.path.insert(0, str(ROOT / "gpu/python"))


@pytest.fixture(params=["local", "proxy"])
def folder(request):
    """A folder whose files are read by each path in turn."""
    if request.param == "local":
        return request.getfixturevalue("scratch")
    return request.getfixturevalue("volume").path


@pytest.fixture
def closing_stats(monkeypatch):
    """The statistics of each file that the package closes, in order."""
    from gpunvme import File

    seen, close = [], File.close

    def note_and_close(file):
        if not file.closed:
            seen.append(file.stats())
        close(file)

    monkeypatch.setattr(File, "close", note_and_close)
    return seen
