"""A daemon that is stopped: calls time out, nothing is freed early, and all goes on afterwards."""

import errno
import os
import select
import signal
import sys
import time
from subprocess import PIPE, Popen

import pytest
from probes import WRITING, crc32c, held, store
from volume import BUILD, KIB, MIB, wait_until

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


FREE_BUFFERS = """
import ctypes, os, sys
lib, file, buffers = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), []
assert not lib.gnv_open(os.fsencode(sys.argv[2]), os.O_CREAT, 0, ctypes.byref(file))
for count in (1000, 1):
    for _ in range(count):
        buffers.append(ctypes.c_void_p())
        assert not lib.gnv_mem_alloc(file, ctypes.c_size_t(4096), 0, ctypes.byref(buffers[-1]))
    input("allocated\\n")
    while buffers:
        assert not lib.gnv_mem_free(buffers.pop())
    input("freed\\n")
"""


def test_freeing_more_buffers_than_a_socket_holds_does_not_block(volume):
    command = [sys.executable, "-c", FREE_BUFFERS, BUILD / "lib/libgpunvme.so", volume / "file"]
    env = os.environ | {"GPUNVME_TIMEOUT_MS": str(TIMEOUT_MS)}
    with Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, env=env) as client:
        try:
            assert client.stdout.readline() == b"allocated\n"
            before = held(volume.path)["mappings"]
            with volume.stopped():
                client.stdin.write(b"\n")
                assert select.select([client.stdout], [], [], 30)[0]
                assert client.stdout.readline() == b"freed\n"
            client.stdin.write(b"\n")
            assert client.stdout.readline() == b"allocated\n"
            assert held(volume.path)["mappings"] == before - 999
        finally:
            client.kill()


def test_time_in_which_the_caller_was_stopped_too_is_no_timeout(volume, start):
    data = store(volume / "file", 100)
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=2000)
    with volume.stopped():
        client.send("read", 0, 100)
        for sent, seconds in [(0, 0.2), (signal.SIGSTOP, 2.2), (signal.SIGCONT, 0.2)]:
            client.process.send_signal(sent)
            time.sleep(seconds)
    assert client.receive()[:2] == [100, crc32c(data)]
