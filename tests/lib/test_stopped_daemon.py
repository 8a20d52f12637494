"""A daemon that is stopped: calls time out, nothing is freed early, and all goes on afterwards."""

import errno
import signal
import time

import pytest
from probes import WRITING, crc32c, held, store
from volume import KIB, MIB, wait_until

TIMEOUT_MS = 500
pytestmark = pytest.mark.in_memory


def answers(clients):
    assert all(client.answers_within(60) for client in clients)
    return [client.receive()[0] for client in clients]


def test_every_kind_of_call_times_out_twice_and_then_works(path, mounted, start):
    calls = [("read", 0, 9), ("write", 0, 9), ("write", 0, 64 * KIB), ("write", 0, MIB), ("fsync",)]
    clients = []
    for index in range(len(calls)):
        data = store(mounted / str(index), MIB)
        clients.append(start(mounted / str(index), GPUNVME_TIMEOUT_MS=TIMEOUT_MS, **WRITING))
    with mounted.stopped():
        for _ in range(2):
            for client, call in zip(clients, calls, strict=True):
                client.send(*call)
            assert answers(clients) == [-errno.ETIMEDOUT] * len(calls)
        assert "is it stopped?" in clients[0].line
    wait_until(lambda: not held(mounted.path)["leases"], "what the late requests made to go")
    assert all((mounted / str(index)).read_bytes() == data for index in range(len(calls)))
    assert clients[0](*calls[0])[:2] == [9, crc32c(data[:9])]
    results = [client(*call)[0] for client, call in zip(clients, calls, strict=True)]
    assert results == [9, 9, 64 * KIB, MIB, 0]


@pytest.mark.parametrize("path", ["proxy", "relay"], indirect=True)
def test_a_read_under_a_kept_lease_times_out_and_so_does_the_next(path, mounted, start):
    data = store(mounted / "file", MIB)
    client = start(mounted / "file", GPUNVME_TIMEOUT_MS=TIMEOUT_MS)
    assert client("read", 0, MIB)[0] == MIB
    with mounted.stopped():
        for call in [("read", 0, MIB), ("read", 0, MIB), ("view",)]:
            client.send(*call)
            assert answers([client]) == [-errno.ETIMEDOUT]
    assert client("read", 0, MIB)[:2] == [MIB, crc32c(data)]


def test_time_in_which_the_caller_was_stopped_too_is_no_timeout(volume, start):
    data = store(volume / "file", 100)
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=2000)
    with volume.stopped():
        client.send("read", 0, 100)
        for sent, seconds in [(0, 0.2), (signal.SIGSTOP, 2.2), (signal.SIGCONT, 0.2)]:
            client.process.send_signal(sent)
            time.sleep(seconds)
    assert client.receive()[:2] == [100, crc32c(data)]
