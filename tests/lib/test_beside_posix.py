"""The library beside POSIX calls on the same files: the model, single races, and stopped time."""

import ctypes
import errno
import mmap
import os
import signal
import time

import pytest
from probes import WRITING, crc32c, store
from volume import BUILD, KIB, MIB, run, threads_named

COHERENCE = BUILD / "tests/lib/coherence"
RACES = BUILD / "tests/lib/races"
# `make test-coherence` sets these.
OPERATIONS = int(os.environ.get("COHERENCE_OPERATIONS", "15000"))
SEED = int(os.environ.get("COHERENCE_SEED", "1"))
PATIENCE_S = 600 + OPERATIONS // 200

LIBC = ctypes.CDLL(None)
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_ALL = 17, 0x4206, 0x4207, 0x40000000

LOCK_RACES = {"locks": 300, "late_close": 3, "inherited": 3}
PAGE_RACES = {
    "neighbours": 200,
    "batch": 10,
    "appends": 4,
    "allocation": 200,
    "twins": 50,
    "versions": 300,
    "sharing": 6,
    "stores": 100,
    "late_allocation": 200,
    "late_append": 200,
}


@pytest.mark.timeout(PATIENCE_S)
@pytest.mark.parametrize("page_bytes, percent", [(0, 70), (65536, 30)], ids=["pages", "64K-pages"])
def test_the_model_finds_no_fault(page_bytes, percent, volume):
    count = OPERATIONS * percent // 100
    output = run(COHERENCE, volume.path, SEED, count, page_bytes, timeout=PATIENCE_S).stdout
    print(output, end="")
    assert output.startswith("proxy:") and output.endswith(" 0 faults\n")


@pytest.mark.parametrize("path", ["direct"], indirect=True)
def test_the_model_finds_no_fault_on_an_ssd(path, mounted):
    output = run(COHERENCE, mounted.path, SEED, 3000).stdout
    assert output.startswith("direct:") and output.endswith(" 0 faults\n")


def test_the_model_finds_no_fault_on_local(scratch):
    output = run(COHERENCE, scratch, SEED, 15000, 65536).stdout
    assert output.startswith("local:") and output.endswith(" 0 faults\n")


@pytest.mark.parametrize("race, rounds", (PAGE_RACES | LOCK_RACES).items())
def test_a_race_on_a_volume(race, rounds, make_volume):
    volume = make_volume().format().mount(*([] if os.geteuid() else ["allow_other"]))
    assert run(RACES, volume.path, race, rounds).stdout == "proxy: 0 wrong\n"


@pytest.mark.parametrize("race, rounds", (LOCK_RACES | {"cuts": 2000, "holes": 500}).items())
def test_a_race_on_local(race, rounds, scratch):
    assert run(RACES, scratch, race, rounds).stdout == "local: 0 wrong\n"


def test_time_in_which_a_reader_on_local_was_stopped_is_no_timeout(scratch, start):
    store(scratch / "file", 4 * MIB)
    readers = []
    for kind in ["host", "host", "host", "kernel"]:
        readers.append(start(scratch / "file", scratch / "file", GPUNVME_TIMEOUT_MS=2000))
        assert (readers[-1].path, readers[-1]("loop", kind)) == ("local", ["looping"])
    for _ in range(2):
        for reader in readers:
            reader.process.send_signal(signal.SIGSTOP)
        time.sleep(2.2)
        for reader in readers:
            reader.process.send_signal(signal.SIGCONT)
    assert [reader("")[1] for reader in readers] == [0] * len(readers)


def test_a_kernel_on_local_outwaits_a_controller_that_is_stopped(scratch, start):
    """A GPU runs on while its process is stopped. So only the library's threads are."""
    data = store(scratch / "file", 10000)
    client = start(scratch / "file", GPUNVME_TIMEOUT_MS=1000)
    assert client("view")[:2] == [0, "local"]
    tids = threads_named(client.process.pid, "gnv-")
    try:
        for tid in tids:
            if LIBC.ptrace(PTRACE_SEIZE, tid, None, None) == 0:  # an extra engine may have ended
                LIBC.ptrace(PTRACE_INTERRUPT, tid, None, None)
                os.waitpid(tid, WAIT_ALL)
        client.send("kernel", 0, 10000)
        assert not client.answers_within(2)
    finally:
        for tid in tids:
            LIBC.ptrace(PTRACE_DETACH, tid, None, None)
    assert client.receive() == [0, crc32c(data)] and client("put") == [0]


def test_a_kernel_on_local_still_times_out_if_its_file_system_hangs(volume, start):
    store(volume / "file", 10000)
    client = start(volume / "file", GPUNVME_PATH="local", GPUNVME_TIMEOUT_MS=1000)
    assert client("view")[:2] == [0, "local"]
    with volume.stopped():
        client.send("kernel", 0, 10000)
        assert client.answers_within(60)
    assert client.receive()[0] == client("put")[0] == -errno.ETIMEDOUT


def cached_blocks(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        found = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
        first = ctypes.byref(ctypes.c_char.from_buffer(mapping))
        assert LIBC.mincore(first, ctypes.c_size_t(len(mapping)), found) == 0
        del first
    return {index for index, byte in enumerate(found.raw) if byte & 1}


@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="it tells blocks apart by their pages")
@pytest.mark.parametrize("kind", ["view", "stream"])
def test_kernels_on_local_write_parts_of_large_pages_through_the_cache(scratch, start, kind):
    """Linux orders those writes with a store to the same page, and direct ones it does not."""
    path, off, n = scratch / "file", 56 * KIB, 140 * KIB
    path.touch()
    os.truncate(path, MIB)
    client = start(path, LD_PRELOAD=BUILD / "tests/lib/preload/pages.so", **WRITING)
    if kind == "view":
        assert client("writable", off, n)[0] == 0
        assert (client("store", off, n), client("put")) == ([n], [0])
    else:
        assert client("stream_write", off, n) == [n]
    assert cached_blocks(path) >= {14, 15, 48}
    assert path.read_bytes() == bytes(off) + b"W" * n + bytes(MIB - off - n)


def test_a_call_that_was_stopped_while_it_waited_keeps_the_rest_of_its_time(volume, start):
    data = store(volume / "file", 10000)
    host, kernel, tickets = (start(volume / "file", GPUNVME_TIMEOUT_MS=4000) for _ in range(3))
    assert host("read", 0, 1)[0] == 1 and kernel("view")[0] == 0 and tickets("view")[0] == 0
    with volume.stopped():
        assert tickets("leak", 2) == [0]
        host.send("read", 0, 10000)
        kernel.send("kernel", 0, 10000)
        tickets.send("put")
        for sent, seconds in [(0, 0.3), (signal.SIGSTOP, 4.2), (signal.SIGCONT, 0.5)]:
            for client in host, kernel, tickets:
                client.process.send_signal(sent)
            time.sleep(seconds)
    answers = [client.receive()[:2] for client in (host, kernel, tickets)]
    assert answers == [[10000, crc32c(data)], [0, crc32c(data)], [0]]
