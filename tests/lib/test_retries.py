"""Host calls and kernels send a command again when the SSD's status allows it."""

import errno
import time

import pytest
from probes import BLOCK, WRITING, crc32c, store
from ssd.ssd import ALWAYS, CLIENTS, CRD2, DNR, INTERRUPTED, NOT_READY

SIZE = 64 * BLOCK
READS = ["read", "read_in_place", "kernel", "tickets", "gather", "stream"]
WRITES = ["write", "write_in_place", "store", "stream_write"]


class Rig:
    def __init__(self, ssd, file, start, **env):
        self.ssd, self.file, self.data = ssd, file, store(file, SIZE)
        self.client = start(file, **WRITING, **env)

    def attempt(self, call, n):
        """Moves the file's first n bytes, and gives the errno, or 0 if they are right."""
        client, old = self.client, self.data
        verb, memory = call.removesuffix("_in_place"), "shared" * call.endswith("_in_place")
        if verb in ("kernel", "tickets", "gather"):
            assert client("view", 16)[0] == 0
            crc, result = client(verb, 0, n)[1], client("put")[0]
        elif verb == "store":
            assert client("writable", 0, n)[0] == 0
            client(verb, 0, n)
            result = client("put")[0]
        else:
            result, crc = (*client(verb, 0, n, memory), None)[:2]
            assert result < 0 or result == n
        if call in WRITES:
            assert self.file.read_bytes() == (old if result < 0 else b"W" * n + old[n:])
            self.data = store(self.file, SIZE)
        elif result >= 0:
            assert crc == crc32c(old[:n])
        return max(-result, 0)

    def refuse(self, call, status, count, n=None):
        """Gives the errno, and how many commands were refused. By default there is one command."""
        least = 17 * BLOCK if call.startswith("write") else BLOCK  # the daemon writes less
        self.ssd.refusals = 0
        assert self.attempt(call, least) == 0  # which makes and probes the queues
        self.ssd.refusal_status, self.ssd.refusals = status, count
        return self.attempt(call, n or least), count - self.ssd.refusals


@pytest.fixture
def rig(make_ssd, make_volume, start):
    def make(path, **env):
        ssd = make_ssd(faulty_queues=CLIENTS, crdt1=600, crdt2=2, crdt3=600)
        volume = make_volume(devices=[ssd.address]).format(size=None).mount()
        made = Rig(ssd, volume / "file", start, GPUNVME_PATH=path, **env)
        assert made.client.path == path
        return made

    return make


@pytest.mark.parametrize("path", ["direct", "relay"])
def test_a_failure_is_retried_five_times_unless_dnr_is_set(path, rig):
    made = rig(path)
    for call in READS + WRITES:
        assert made.refuse(call, INTERRUPTED, 5) == (0, 5), call
        assert made.refuse(call, INTERRUPTED, 99) == (errno.EIO, 6), call
        assert made.refuse(call, INTERRUPTED | DNR, 99) == (errno.EIO, 1), call


def test_the_delay_that_the_ssd_asks_for_is_kept(rig):
    made = rig("direct")
    for call in READS + WRITES:
        began = time.monotonic()
        assert made.refuse(call, INTERRUPTED | CRD2, 2) == (0, 2), call
        assert time.monotonic() - began >= 0.4, call


def test_a_namespace_that_is_not_ready_is_waited_for(rig):
    made = rig("direct")
    for call in ("read", "write", "tickets", "store"):
        assert made.refuse(call, NOT_READY, 7) == (0, 7), call


def test_a_namespace_that_is_never_ready_fails_the_call_at_its_timeout(rig):
    made = rig("direct", GPUNVME_TIMEOUT_MS=2000)
    for call in ("read", "kernel"):
        assert made.refuse(call, NOT_READY | CRD2, ALWAYS - 1) == (errno.EIO, 11), call


def test_retries_among_many_commands_with_peer_dma(rig):
    made = rig("direct", GNV_SIMT_BAR="memfd")
    for call in READS + WRITES:
        assert made.refuse(call, INTERRUPTED, 5, SIZE) == (0, 5), call
