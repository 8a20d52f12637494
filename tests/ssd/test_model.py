"""The server model from end to end. Its time is virtual, so load can't disturb these figures.
tests/unit/test_nvme_clock.c checks its rates."""

import subprocess

import pytest
from volume import MIB, ROOT


@pytest.fixture
def server(scratch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/bench")
    monkeypatch.setenv("GPUNVME_MODEL_THREADS_PER_SM", "64")  # still too many for guarded stacks
    from rows_model import server_of

    with server_of(scratch, 1, data_bytes=4 * MIB) as made:
        yield made


def test_a_kernel_sees_the_latency_and_the_limits(server):
    assert server.run("warp", "data", "read", 1) == [pytest.approx(1.05, abs=0.05)]
    rate, limit, _ = server.run("random", "data", 1, "read", 4096)
    assert limit == pytest.approx(3e6) and 0.9 * limit < rate < 1.001 * limit
    rate, limit, _ = server.run("bulk", "data", 1, "write", "blocks", "in-place")
    assert limit == pytest.approx(14e9) and 80e-6 + 4 * MIB / limit < 4 * MIB / rate < 1e-3


@pytest.mark.parametrize("work", [("random", 1, "gather", 512), ("mean", 4 * MIB)])
def test_wrong_bytes_give_no_figure(work, server, capfd):
    (server.mount / "other").write_bytes(b"x" * 4 * MIB)
    with pytest.raises(subprocess.CalledProcessError):
        server.run(work[0], "other", *work[1:])
    assert "wrong" in capfd.readouterr().err
