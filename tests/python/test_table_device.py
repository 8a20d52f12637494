"""Lookups by ids on the GPU: the operator's CUDA path and its kernel, under the simulator."""

import ctypes
import errno
import itertools
import os
import threading
import time
from pathlib import Path

import gpunvme
import numpy as np
import pytest
import torch
from double import (  # noqa: F401
    Array,
    capture,
    cuda,
    current_context,
    driver,
    new_stream,
    set_schedule,
    torch_stream,
)
from gpunvme._lib import check, lib
from gpunvme.torch import Embedding, _embedding
from lib.probes import find_block, flip_bit, store
from samples import settle, shards
from volume import MIB, wait_until

MEMORY_HOST = 0
WANT = np.arange(3000 * 40, dtype=np.float32).reshape(3000, 40)


class Ids(Array):
    """Stands for a CUDA tensor, since PyTorch cannot run on the double. `rows` is made beforehand,
    as PyTorch's allocator would have it in a capture."""

    def __init__(self, shape, dtype):
        super().__init__(shape, dtype)
        self.dtype, self.rows = getattr(torch, str(self.like.dtype)), None

    def contiguous(self):
        return self

    def new_empty(self, shape, dtype):
        self.rows = self.rows or Array(shape, str(dtype).removeprefix("torch."))
        return self.rows


def forward(embedding, ids):
    arguments = embedding.number, embedding.embedding_dim, embedding.stored_dtype
    return _embedding._look_up(ids, *arguments)


@pytest.fixture
def stream(monkeypatch):
    stream = new_stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: torch_stream(stream))
    return stream


@pytest.fixture(params=["local", "proxy", "direct"])
def place(request, monkeypatch):
    """A folder that kernels reach by each path in turn."""
    if request.param == "local":
        return request.getfixturevalue("scratch")
    if request.param == "proxy":
        return request.getfixturevalue("volume").path
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")
    ssds = [request.getfixturevalue("make_ssd")(reorder=1).address for _ in range(2)]
    volume = request.getfixturevalue("make_volume")(devices=ssds)
    return volume.format("--stripe", "64K", size=None).mount().path


@pytest.fixture
def embed(stream):
    """Makes embeddings, and closes them before their volume goes. Name it after the volume."""
    made = []
    yield lambda *args, **options: made.append(Embedding(*args, **options)) or made[-1]
    for embedding in made:
        embedding.table.close()


def npy(folder, array=WANT):
    np.save(folder / "t.npy", array)
    return settle(folder / "t.npy")


def hold(stream):
    gate = threading.Event()
    gate.function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait(60) and None)
    cuda("cuLaunchHostFunc", stream, gate.function, None)
    return gate


def test_the_operator_takes_cuda_tensors():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("gpunvme::embedding", "CUDA")


@pytest.mark.parametrize("cache_bytes", [0, MIB])
def test_a_lookup_is_one_launch_that_waits_for_nothing(place, embed, stream, cache_bytes):
    embedding = embed(shards(place, WANT), "t.shard_*.weight", cache_bytes=cache_bytes)
    for dtype in ("i8", "i4"):
        values = np.random.default_rng(1).integers(0, 3000, (3, 16)).astype(dtype)
        ids = Ids.of(values)
        forward(embedding, ids).fetch()
        ids.rows.store(0)
        gate, before = hold(stream), driver.simt_get_counters()
        rows = forward(embedding, ids)
        embedding.check(wait=False)
        after = driver.simt_get_counters()
        gate.set()
        assert after.launches - before.launches == 1
        assert (after.copies, after.allocations) == (before.copies, before.allocations)
        assert np.array_equal(rows.fetch(), WANT[values])
    assert embedding.table.stats()["cache_hits"] >= 2 * 48 * bool(cache_bytes)


@pytest.mark.parametrize("width, dtype", [(40, "f4"), (3, "f4"), (7, "u1"), (2500, "f2")])
def test_seeded_schedules_fight_over_a_small_cache(place, embed, width, dtype):
    """Many warps read and replace the same few lines."""
    want = np.random.default_rng(0).integers(0, 250, (60, width)).astype(dtype)
    embedding = embed(npy(place, want), cache_bytes=24 * (want[0].nbytes + 16))
    for seed in range(4 if width > 100 else 8):
        set_schedule(seed, (0, 10, 50, 90)[seed % 4], (4, 8, 32)[seed % 3])
        rng = np.random.default_rng(seed)
        values = (rng.zipf(1.2, rng.integers(1, 40 if width > 100 else 600)) + seed * 7) % 60
        assert np.array_equal(forward(embedding, Ids.of(values)).fetch(), want[values]), seed
    embedding.check()
    stats = embedding.table.stats()
    assert stats["cache_hits"] > stats["cache_misses"] / 8 > 0


def test_a_long_lookup_takes_each_warp_several_turns(scratch, embed):
    want = np.arange(50, dtype=np.int32).reshape(50, 1)
    embedding, values = embed(npy(scratch, want), cache_bytes=MIB), np.arange(140_000) % 50
    forward(embedding, Ids.of(values[:50])).fetch()
    assert np.array_equal(forward(embedding, Ids.of(values)).fetch(), want[values])


@pytest.mark.parametrize("bad", [-1, 3000, 1 << 40])
def test_a_bad_id_is_poisoned_and_raises_once_at_the_next_call(folder, embed, bad):
    embedding = embed(npy(folder), cache_bytes=MIB)
    good = Ids.of([5])
    for later in (embedding.check, lambda: forward(embedding, good), lambda: embedding.table[0]):
        rows = forward(embedding, Ids.of([1, bad, 2])).fetch()
        assert np.isnan(rows[1]).all() and np.array_equal(rows[::2], WANT[1:3])
        with pytest.raises(IndexError, match=f"index {bad}, in an earlier lookup"):
            later()
        later()
    forward(embedding, Ids.of([bad]))
    with pytest.raises(IndexError):
        embedding.table.close()


def test_an_error_that_nobody_asked_for_is_a_warning(scratch, stream):
    embedding = Embedding(npy(scratch))
    forward(embedding, Ids.of([3000]))
    with pytest.warns(RuntimeWarning, match="index 3000"):
        del embedding


def test_a_damaged_row_is_poisoned_and_never_cached(volume, embed):
    gpunvme.create_table(volume / "t.npy", (64, 64), "f4").close()
    header = (volume / "t.npy").read_bytes()[:4096]
    data = store(volume / "t.npy", 5 * 4096)
    with open(volume / "t.npy", "r+b") as file:
        file.write(header)
    volume.unmount()
    flip_bit(volume.members[0], find_block(volume.members[0], data[8192:]) + 9)
    embedding = embed(volume.mount() / "t.npy", cache_bytes=MIB)
    for _ in range(2):
        rows = forward(embedding, Ids.of([0, 20, 63])).fetch()
        assert rows.tobytes() == data[4096:4352] + b"\xff" * 256 + data[-256:]
        with pytest.raises(OSError, match="wrong checksum") as caught:
            embedding.check()
        assert caught.value.errno == errno.EIO
    embedding.table.close()
    (volume / "t.npy").unlink()


@pytest.mark.in_memory
def test_a_table_recovers_from_a_timeout(volume, embed, monkeypatch):
    monkeypatch.setenv("GPUNVME_TIMEOUT_MS", "600")
    embedding, ids = embed(npy(volume.path)), Ids.of([5])
    forward(embedding, ids).fetch()
    with volume.stopped():
        assert np.isnan(forward(embedding, ids).fetch()).all()
    with pytest.raises(TimeoutError):
        embedding.check()
    assert np.array_equal(forward(embedding, ids).fetch(), WANT[[5]])


@pytest.mark.parametrize("cache_bytes", [0, MIB])
@pytest.mark.parametrize("replayed", [False, True])
def test_lookups_and_graphs_see_every_update(place, embed, stream, replayed, cache_bytes):
    want, path = WANT.copy(), npy(place)
    embedding, ids = embed(path, mode="r+", cache_bytes=cache_bytes), Ids.of([7, 2999, 8])
    ids.new_empty((3, 40), torch.float32).store(0)
    run = lambda: forward(embedding, ids)  # noqa: E731
    if replayed:
        with capture(stream) as run:  # the table's first use on the GPU
            forward(embedding, ids)
        assert not ids.rows.fetch().any()
    for turn in range(6):
        for values in ([7, 2999, turn], [turn, 7, 7]):
            ids.store(values)
            run()
            assert np.array_equal(ids.rows.fetch(), want[values])
        want[7] = turn
        if turn % 2:
            embedding.table[7] = turn
            settle(path)
        else:
            with open(path, "r+b", 0) as file:
                os.pwrite(file.fileno(), want[7], 128 + 7 * 160)
    embedding.check()
    assert bool(embedding.table.stats()["cache_hits"]) == bool(cache_bytes)


def captured(embedding, stream, values):
    ids = Ids.of(values)
    forward(embedding, ids).fetch()
    with capture(stream) as replay:
        forward(embedding, ids)
    return replay, ids.rows


def test_a_replay_gets_an_update_while_another_thread_frees(volume, embed, stream, monkeypatch):
    """Putting a view with a large cache waits for every kernel, with the session's lock held."""
    monkeypatch.setenv("GPUNVME_TIMEOUT_MS", "3000")
    replay, rows = captured(embed(npy(volume.path)), stream, [7])
    gpunvme.create_table(volume / "large.npy", (66, MIB), "u1").close()
    with gpunvme.open(volume / "large.npy") as large, open(volume / "t.npy", "r+b", 0) as file:
        view = gpunvme.View(large, cache_bytes=65 * MIB, stream=new_stream().value)
        gate, putter = hold(stream), threading.Thread(target=view.put)
        replay()
        putter.start()
        time.sleep(0.3)
        os.pwrite(file.fileno(), WANT[9], 128 + 7 * 160)
        assert putter.is_alive()
        gate.set()
        putter.join()
    assert np.array_equal(rows.fetch(), WANT[[9]])


def test_a_table_keeps_no_buffer_from_being_freed(volume, embed, stream):
    """The keeper would free it, and so wait for the kernel that waits for the keeper."""
    embedding, buffer = embed(npy(volume.path)), ctypes.c_void_p()
    with embedding.table.file._use() as handle:
        check(lib.gnv_mem_alloc(handle, MIB, MEMORY_HOST, ctypes.byref(buffer)))
    captured(embedding, stream, [7])
    mapping, maps = f"\n{buffer.value:x}-", Path("/proc/self/maps")
    assert mapping in maps.read_text()
    check(lib.gnv_mem_free(buffer))
    assert mapping not in maps.read_text()


def test_after_its_own_update_a_replay_needs_no_cuda_call(volume, embed, stream):
    embedding = embed(npy(volume.path), mode="r+")
    replay, rows = captured(embedding, stream, [7])
    for turn in range(3):
        embedding.table[7] = turn
        before = driver.simt_get_counters().calls
        time.sleep(0.15)  # the keeper looks meanwhile
        assert driver.simt_get_counters().calls == before
        replay()
        assert (rows.fetch() == turn).all()


def test_a_view_grows_with_the_extents_of_its_table(place, embed, stream):
    want = np.zeros((2400, 1024), np.float32)
    embedding, values = embed(npy(place, want), mode="r+"), np.arange(0, 2400, 97)
    replay, rows = captured(embedding, stream, values)
    for turn, stride in enumerate((100, 4, 4, 100), 1):
        embedding.table[::stride] = want[::stride] = turn
        replay()
        assert np.array_equal(rows.fetch(), want[values])


def test_an_empty_lookup_sets_no_gpu_up(scratch, embed):
    """Its tensors have no address, so it might choose the wrong one."""
    embedding, ids = embed(npy(scratch), cache_bytes=MIB), Ids.of(np.zeros(0, "i8"))
    ids.new_empty((0, 40), torch.float32)
    before = driver.simt_get_counters().allocations
    assert forward(embedding, ids).shape == (0, 40)
    assert driver.simt_get_counters().allocations == before


def test_an_update_follows_the_lookups_before_it(folder, embed, stream):
    embedding, ids = embed(npy(folder), mode="r+"), Ids.of([7])
    forward(embedding, ids).fetch()
    cuda("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(100_000))
    rows = forward(embedding, ids)
    embedding.table[7] = 0
    assert np.array_equal(rows.fetch(), WANT[[7]])


def test_replays_beside_a_busy_writer_give_whole_rows_that_never_go_back(volume, embed, stream):
    gpunvme.create_table(volume / "t.npy", (200, 40), "i4").close()
    embedding, ids = embed(volume / "t.npy", cache_bytes=20_000), Ids.of(np.arange(300) % 200)
    ids.new_empty((300, 40), torch.int32)
    with capture(stream) as replay:
        forward(embedding, ids)
    written, stop = [0], threading.Event()

    def write():
        with gpunvme.open_table(volume / "t.npy", mode="r+") as table:
            while not stop.wait(0.002):
                table[:] = written[0] + 1
                written[0] += 1

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for turn in itertools.count():
            least = written[0]
            if not writer.is_alive() or (turn >= 12 and least > 1):
                break
            replay()
            rows = ids.rows.fetch()
            assert (rows == rows[:, :1]).all() and least <= rows.min() <= written[0] + 1
    finally:
        stop.set()
        writer.join()
    embedding.check()
    assert turn >= 12 and written[0] > 1


def test_a_replay_after_the_daemons_death_is_poisoned(volume, embed, stream):
    embedding, ids = embed(npy(volume.path), cache_bytes=MIB), Ids.of([7])
    forward(embedding, ids).fetch()
    with capture(stream) as replay:
        forward(embedding, ids)
    volume.kill()
    wait_until(lambda: replay() or np.isnan(ids.rows.fetch()).all(), "the keeper notices")
    with pytest.raises(OSError, match="no view of the table's latest"):
        embedding.check()


def test_closing_waits_for_the_kernels_and_frees_the_cache(folder, stream):
    path, ids = npy(folder), Ids.of([7])
    with gpunvme.open(path) as keeps_the_session:  # noqa: F841
        live = []
        for _ in range(3):
            embedding = Embedding(path, cache_bytes=MIB)
            forward(embedding, ids).fetch()
            with capture(stream):
                forward(embedding, ids)
            ids.rows.store(0)
            cuda("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(30_000))
            forward(embedding, ids)
            del embedding
            assert np.array_equal(ids.rows.fetch(), WANT[[7]])
            counters = driver.simt_get_counters()
            live.append((counters.allocations, counters.registrations, counters.streams))
    assert live[2] <= live[1]


def test_ids_on_the_host_fill_device_memory(folder):
    path, rows = shards(folder, WANT), Array((3, 40), "f4")
    with gpunvme.open_table(path, keys="t.shard_*.weight", cache_bytes=MIB) as table:
        for ids in ([2999, 0, 0], [0, 1500, 2999]):
            assert np.array_equal(table.gather(ids, rows).fetch(), WANT[ids])


def test_memory_that_a_kernel_cannot_use_is_refused(scratch, embed):
    embedding, ids = embed(npy(scratch)), Ids.of([1, 2])
    ids.rows = Array((1, 40), "f4")
    with pytest.raises(OSError, match="past the end of the destination"):
        forward(embedding, ids)
    ids.address = WANT.ctypes.data
    with pytest.raises(OSError, match="cannot reach the indices"):
        forward(embedding, ids)
