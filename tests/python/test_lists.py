"""Lists of buffers, pages, ranges, batches, scatter lists, streams, and files by name."""

import ctypes
import errno
import gc
import re
import types
import weakref

import gpunvme
import numpy as np
import pytest
import torch
from gpunvme import _lib
from lib import probes
from samples import pattern, raw, store
from test_device import FILL, Allocation, context, cuda, cuda_array, libc  # noqa: F401
from volume import BUILD, MIB, ROOT

DATA = pattern(100_000)


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setenv("GNV_SIMT_KERNELS", str(BUILD / "tests/python/libkernels.so"))


def test_every_call_of_the_header_is_bound_or_is_a_case_of_one_that_is():
    declared = set(re.findall(r"\b(gnv_\w+)\(.", (ROOT / "include/gpunvme.h").read_text()))
    exported = {name for name in declared if hasattr(_lib.lib, name)}
    cases = {"gnv_pread", "gnv_pwrite", "gnv_stream_read", "gnv_stream_write", "gnv_view_get"}
    cases.add("gnv_stream_enqueue_then")  # no Python code may hold a stream up
    cases.add("gnv_view_gather")  # a table's gather on the GPU
    assert exported - cases - set(_lib._PROTOTYPES) == set()


def test_a_list_of_buffers_of_any_kinds_is_one_range_of_the_file(folder):
    strided, memory = torch.zeros(50, 30, dtype=torch.uint8).T, Allocation(8000)
    buffers = [bytearray(5), [np.zeros(0), strided], cuda_array(memory), np.zeros(2, "f8")]
    with gpunvme.open(store(folder / "f", DATA), "r+") as file:
        assert file.readinto(buffers, 3) == 9521
        got = buffers[0] + raw(strided) + memory.fetch() + buffers[3].tobytes()
        assert got == DATA[3:9524]
        assert file.write(buffers, 99_999) == 9521
        assert file.readinto([], 0) == file.write([], 0) == 0
    assert (folder / "f").read_bytes() == DATA[:99_999] + got


@pytest.mark.parametrize("ids", [[5, 0, 2], torch.tensor([5, 0, 2]), np.array([1]), slice(1, 3), 4])
def test_pages_are_those_of_each_array_in_turn(scratch, ids):
    plain, halves = torch.zeros(6, 4, 10), torch.zeros(2, 7, 300, dtype=torch.bfloat16)
    pools = [plain, halves.transpose(0, 1)]
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        count = file.readinto(gpunvme.Pages(*pools)[ids])
    assert b"".join(raw(pool[ids]) for pool in pools) == DATA[:count]
    assert not plain[3].any() and not halves[:, 3].any()


def test_a_page_that_does_not_exist_is_refused():
    pages = gpunvme.Pages(np.zeros((6, 4)), np.zeros((5, 4)))
    for ids, error in [([0, 5], IndexError), ([-1], IndexError), ([True], TypeError)]:
        with pytest.raises(error):
            pages[ids]
    with pytest.raises(TypeError, match="first axis"):
        gpunvme.Pages(bytearray(4))


def test_each_range_has_its_count(folder):
    buffers = [bytearray(9000), [bytearray(4), bytearray(20)], bytearray(5), []]
    with gpunvme.open(store(folder / "f", DATA)) as file:
        assert file.read_ranges(zip(buffers, [7, 99_990, 200_000, 0], strict=True)) == [
            9000,
            10,
            0,
            0,
        ]
    assert buffers[0] == DATA[7:9007] and b"".join(buffers[1])[:10] == DATA[-10:]


def test_a_batch_reports_each_entry_once(folder):
    strided, plain = np.zeros((40, 50), "u1").T, [bytearray(100) for _ in range(600)]
    with gpunvme.Batch() as batch:
        with gpunvme.open(store(folder / "f", DATA)) as a, gpunvme.open(folder / "g", "w") as b:
            reads = batch.read((a, buffer, 100 * i) for i, buffer in enumerate(plain))
            (odd,) = batch.read([(a, [strided, bytearray(9000)], 95_000)])
            (write,) = batch.write([(b, [DATA[:5], DATA[5:]], 0)])
        assert batch.wait(602) == dict.fromkeys(reads, 100) | {odd: 5000, write: len(DATA)}
        assert batch.wait() == batch.wait(timeout=0) == {}
    assert b"".join(plain) == DATA[:60_000] and strided.tobytes() == DATA[95_000:97_000]
    assert (folder / "g").read_bytes() == DATA
    with pytest.raises(ValueError, match="closed"):
        batch.wait()


def test_a_batch_takes_all_of_a_list_or_none(scratch):
    with gpunvme.open(scratch / "f", "w") as file, gpunvme.Batch() as batch:
        with pytest.raises(OSError, match="offset"):
            batch.write([(file, b"a", 0), (file, b"b", -1)])
        assert batch.wait() == {}
    assert (scratch / "f").read_bytes() == b""


def test_a_batch_raises_a_failure_that_nobody_waited_for(make_volume):
    volume = make_volume().format(size="64M").mount()
    with gpunvme.open(volume / "f", "w") as file, pytest.raises(OSError) as caught:
        with gpunvme.Batch() as batch:
            batch.write([(file, bytes(70 * MIB), 0)])
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, file.name)


def test_a_batch_holds_its_buffers_until_they_are_out_of_use(scratch):
    """The entry cannot start before the default stream's work has ended."""
    memory, batch = Allocation(8000), gpunvme.Batch()
    array = type("Array", (), vars(cuda_array(memory, stream=None)))()
    alive = weakref.ref(array)
    with gpunvme.open(store(scratch / "f", DATA)) as file:
        cuda("cuLaunchHostFunc", None, libc.usleep, ctypes.c_void_p(300_000))
        batch.read([(file, array, 0)])
    at_death = []
    weakref.finalize(array, lambda: at_death.append(memory.fetch()))
    del array
    assert alive()
    del batch
    gc.collect()
    assert at_death == [DATA[:8000]]


def test_a_cancelled_entry_is_no_failure_of_the_batch(scratch):
    memories = [Allocation(800) for _ in range(300)]
    with gpunvme.open(store(scratch / "f", DATA)) as file, gpunvme.Batch() as batch:
        file.readinto(cuda_array(memories[0]))  # the first call of all may wait for every stream
        go = hold_up(None)
        try:
            for memory in memories:
                batch.read([(file, cuda_array(memory, stream=None), 0)])
            batch.cancel()
        finally:
            go()
        ended = [getattr(result, "errno", result) for result in batch.wait(300).values()]
    assert len(ended) == 300 and {errno.ECANCELED} <= set(ended) <= {errno.ECANCELED, 800}


def test_a_scatter_list_moves_ranges_of_many_files(folder):
    with gpunvme.open(folder / "a", "w+") as a, gpunvme.open(folder / "b", "w+") as b:
        segments = [(a, DATA[9000:], 9000), (b, [b"x", b"y"], 5), (a, DATA[:9000], 0)]
        assert gpunvme.write_scatter(segments) == {a: len(DATA), b: 2}
        out = np.zeros((3, 10), "u1")
        segments = [(a, out[0], 50), (b, out[1], 0), (a, out[2], 99_995)]
        assert gpunvme.read_scatter(segments) == {a: 15, b: 7}
        assert out.tobytes() == DATA[50:60] + b"\0\0\0\0\0xy\0\0\0" + DATA[-5:] + bytes(5)
        with pytest.raises(OSError, match="two segments"):
            gpunvme.write_scatter([(a, b"12", 0), (a, b"34", 1)], return_exceptions=True)
        assert gpunvme.read_scatter([]) == {}
    assert (folder / "a").read_bytes() == DATA


def test_one_files_failure_is_raised_or_is_its_result(volume):
    data = probes.store(volume / "bad", 8192)
    store(volume / "good", DATA)
    volume.unmount()
    probes.flip_bit(volume.members[0], probes.find_block(volume.members[0], data))
    volume.mount()
    buffer = bytearray(100)
    with gpunvme.open(volume / "bad") as bad, gpunvme.open(volume / "good") as good:
        segments = [(bad, bytearray(9), 0), (good, buffer, 0)]
        results = gpunvme.read_scatter(segments, return_exceptions=True)
        assert (results[bad].errno, results[good], buffer) == (errno.EIO, 100, DATA[:100])
        with pytest.raises(OSError, match="checksum.*bad"):
            gpunvme.read_scatter(segments)
    (volume / "bad").unlink()


def test_files_are_written_and_read_by_name(folder):
    (folder / "sub").mkdir()
    store(folder / "old", DATA)
    contents = {"old": b"new", "sub/é\n": [DATA[:5], np.frombuffer(DATA[5:], "u1")], "empty": []}
    assert gpunvme.write_files(folder, contents) == {"old": 3, "sub/é\n": len(DATA), "empty": 0}
    assert (folder / "old").read_bytes() == b"new" and (folder / "sub/é\n").read_bytes() == DATA

    buffers = {name: bytearray(10) for name in [*contents, "absent"]}
    results = gpunvme.read_files(folder, buffers, 1, return_exceptions=True)
    assert isinstance(results.pop("absent"), FileNotFoundError)
    assert results == {"old": 2, "sub/é\n": 10, "empty": 0} and buffers["sub/é\n"] == DATA[1:11]
    with pytest.raises(FileNotFoundError, match="absent"):
        gpunvme.read_files(folder, buffers)
    with pytest.raises(ValueError, match="null"):
        gpunvme.write_files(folder, {"old\0er": b"x"})


def hold_up(stream):
    """Returns what lets the stream go on."""
    gate = ctypes.create_string_buffer(32)
    libc.sem_init(gate, 0, 0)
    cuda("cuLaunchHostFunc", stream, libc.sem_wait, gate)

    def go():
        libc.sem_post(gate)
        cuda("cuStreamSynchronize", stream)

    return go


def test_stream_calls_take_their_turn_and_hold_their_buffers(folder, kernels):
    source, target = Allocation(16_000), Allocation(16_000)
    stream = types.SimpleNamespace(cuda_stream=source.stream.value)
    array = type("Array", (), vars(cuda_array(source)))()
    alive, offset = weakref.ref(array), ctypes.c_int64()
    with gpunvme.open(store(folder / "f", DATA), "r+") as file:
        assert gpunvme.stream_read([(file, array, 0)], stream).result() == {file: 16_000}
        assert source.fetch() == DATA[:16_000]
        go = hold_up(source.stream)
        cuda("cuMemsetD8Async", source.address, FILL, ctypes.c_size_t(16_000), source.stream)
        gpunvme.stream_write([(file, array, 10)], stream)
        read = gpunvme.stream_read([(file, cuda_array(target), offset)], stream)
        del array
        gc.collect()
        assert alive() and not read.done()
    offset.value = 5
    go()
    assert read.done() and read.result() == {file: 16_000}
    assert target.fetch() == DATA[5:10] + bytes([FILL]) * 15_995
    with gpunvme.open(folder / "f") as file:
        gpunvme.stream_read([(file, cuda_array(target), 0)], 0).result()
    assert not alive()


def test_a_stream_fills_strided_memory_and_pages(folder, kernels):
    memory = Allocation(8000)
    cuda("cuMemsetD8Async", memory.address, 0, ctypes.c_size_t(8000), memory.stream)
    columns = cuda_array(memory, shape=(2, 100), strides=(4000, 4))
    pages = gpunvme.Pages(cuda_array(memory, shape=(8, 250), strides=None))
    with gpunvme.open(store(folder / "f", DATA)) as file:
        segments = [(file, columns, 0), (file, pages[[7, 2]], 1000)]
        assert gpunvme.stream_read(segments, memory.stream.value).result() == {file: 2800}
        with pytest.raises(TypeError, match="not a CUDA stream"):
            gpunvme.stream_read(segments, None)
    got = memory.fetch()
    assert (
        got[:400] + got[4000:4400] == DATA[:800] and got[7000:] + got[2000:3000] == DATA[1000:3000]
    )


def test_buffers_settings_and_the_volumes_counters(volume, monkeypatch):
    monkeypatch.setenv("GPUNVME_TIMEOUT_MS", "12345")
    with gpunvme.open(store(volume / "f", DATA), ordered=False) as file:
        assert file.settings()["timeout_ms"] == 12345
        on_device, on_host = file.alloc_device(8192), file.alloc(8192)
        assert file.readinto([on_device, on_host]) == 16_384 and on_host == DATA[8192:16_384]
        assert file.volume_stats()["proxy_blocks"] >= 4
        gpunvme.write_files(volume.path, {"copy": on_device})
        assert gpunvme.device_pointer(on_host[8:]) == gpunvme.device_pointer(on_host) + 8
    assert (volume / "copy").read_bytes() == DATA[:8192]


def test_a_checksum_is_the_standard_one_whatever_the_memory(scratch):
    data, memory = pattern(2 * MIB + 8), Allocation(MIB + 8).fill_late()
    with gpunvme.open(store(scratch / "f", data)) as file:
        file.readinto(cuda_array(memory), MIB)
    assert gpunvme.crc32c([b"1234", b"", b"56789"]) == 0xE3069283
    assert gpunvme.crc32c([data[:MIB], cuda_array(memory)]) == gpunvme.crc32c(data)
    assert gpunvme.crc32c(data[9:], gpunvme.crc32c(data[:9])) == gpunvme.crc32c(data)
    with pytest.raises(OSError, match="past the end"):
        gpunvme.crc32c(cuda_array(Allocation(800), shape=(10_000,), strides=None))
