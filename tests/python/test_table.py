"""Tables on the host: shards, the cache, updates, creation and pickling."""

import copy
import mmap
import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gpunvme
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from samples import python, settle, shards
from volume import BUILD, GIB, MIB, ROOT

WANT = np.arange(3000 * 40, dtype=np.float32).reshape(3000, 40)  # rows of 160 bytes


@pytest.fixture
def npy(folder):
    np.save(folder / "t.npy", WANT)
    return settle(folder / "t.npy")


def test_truth_values_of_any_kind_are_a_mask(scratch):
    np.save(scratch / "t.npy", WANT[:4])
    values = torch.tensor([0, 0, 7, 7])
    masks = [[x == 7 for x in values], [x == 7 for x in values.numpy()], values == 7]
    with gpunvme.open_table(scratch / "t.npy") as table:
        for mask in (*masks, (values == 7).numpy(), (values == 7).tolist()):
            assert np.array_equal(table[mask], WANT[2:4])
            with pytest.raises(TypeError, match="integers"):
                table.gather(mask)
            with pytest.raises(TypeError, match="integers"):
                table.file.gather(mask, 4)
            with pytest.raises(IndexError, match="3 entries, for 4 rows"):
                table[mask[:3]]
        assert np.array_equal(table[iter(masks[0])], WANT[2:4])
        assert np.array_equal(table[[True, 3, values[0]]], WANT[[1, 3, 0]])
        assert np.array_equal(table[[values % 4, values % 2]], WANT[[[0, 0, 3, 3], [0, 0, 1, 1]]])


@pytest.mark.parametrize("cache_bytes", [0, 20_000])
def test_a_table_spans_the_tensors_and_files_of_a_checkpoint(folder, cache_bytes):
    path, rng = shards(folder, WANT), np.random.default_rng(1)
    with gpunvme.open_table(path, keys="t.shard_*.weight", cache_bytes=cache_bytes) as table:
        assert (table.shape, table.dtype, len(table.files)) == (WANT.shape, WANT.dtype, 3)
        for key in (..., -1, slice(2990, 5, -7), *rng.integers(-3000, 3000, (5, 2, 200))):
            assert np.array_equal(table[key], WANT[key])
        with pytest.raises(IndexError, match="index 3000, at position 1"):
            table[[0, 3000]]
    with gpunvme.open_table(path, "cpu", keys=["t.shard_11.weight", "t.shard_0.weight"]) as table:
        assert np.array_equal(table[[0, -1]], WANT[[2750, 249]])


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({}, ValueError, "name the table's tensors"),
        ({"keys": "none.*"}, KeyError, "lacks"),
        ({"keys": ["a", "a"]}, ValueError, "once"),
        ({"keys": ["a", "wide"]}, gpunvme.FormatError, "rows of 'wide'"),
        ({"keys": "scalar"}, gpunvme.FormatError, "no rows"),
        ({"keys": "part*"}, gpunvme.FormatError, r"missing: it has \[0, 2\]"),
        ({"keys": "a", "mode": "w"}, ValueError, "mode"),
        ({"keys": "a", "cache_bytes": 100}, OSError, "the least is 256"),
        ({"keys": "a", "cache_bytes": -1}, OSError, "cache_bytes is -1"),
    ],
)
def test_a_wrong_description_is_refused(scratch, options, error, words):
    tensors = dict.fromkeys(("a", "part0", "part2"), np.zeros((4, 2)))
    tensors |= {"wide": np.zeros((4, 3)), "scalar": np.zeros(())}
    safetensors.numpy.save_file(tensors, scratch / "f.safetensors")
    with pytest.raises(error, match=words):
        gpunvme.open_table(scratch / "f.safetensors", **options)


def test_cached_rows_need_no_command_and_outlast_a_scan(npy):
    hot = np.arange(0, 3000, 60)
    with gpunvme.open_table(npy, cache_bytes=300 * 176) as table:
        for _ in range(4):
            assert np.array_equal(table[hot], WANT[hot])
        before = table.stats()
        assert (before["cache_hits"], before["cache_misses"]) == (150, 50)
        assert np.array_equal(table[hot], WANT[hot])
        assert table.stats()["commands"] == before["commands"]
        assert np.array_equal(table[1000:], WANT[1000:])
        commands = table.stats()["commands"]
        assert np.array_equal(table[hot], WANT[hot]) and table.stats()["commands"] == commands


@pytest.mark.parametrize("stride", [3, 5, 8])
def test_rows_at_a_stride_use_the_whole_cache(npy, stride):
    with gpunvme.open_table(npy, cache_bytes=45 * 8 * 176) as table:
        table[: 300 * stride : stride], table[: 300 * stride : stride]
        assert table.stats()["cache_hits"] == 300


def test_the_cache_follows_a_change_of_taste(npy):
    with gpunvme.open_table(npy, cache_bytes=300 * 176) as table:
        for hot in (np.arange(290), np.arange(1000, 1200)):
            for _ in range(150):
                misses = table.stats()["cache_misses"]
                table[hot]
            assert table.stats()["cache_misses"] == misses


def by_another_table(path, row):
    with gpunvme.open_table(path, mode="r+") as table:
        table[7] = row


def by_another_process(path, row):
    command = ["dd", f"of={path}", f"seek={128 + 7 * 160}", "oflag=seek_bytes", "conv=notrunc"]
    subprocess.run(command, input=row.tobytes(), check=True, capture_output=True)


def by_a_mapping(path, row):
    with open(path, "r+b") as file:
        by_a_mapping.kept = mmap.mmap(file.fileno(), 0)  # so that the page stays dirty
    by_a_mapping.kept[128 + 7 * 160 : 128 + 8 * 160] = row.tobytes()


@pytest.mark.parametrize("change", [by_another_table, by_another_process, by_a_mapping])
def test_a_cache_never_gives_a_row_that_has_changed(npy, change):
    with gpunvme.open_table(npy, cache_bytes=MIB) as table:
        for value in range(6):
            hits = table.stats()["cache_hits"]
            table[7], table[7]
            assert value % 2 or table.stats()["cache_hits"] > hits
            change(npy, np.full(40, value, np.float32))
            assert table[7].tolist() == [value] * 40
            if value % 2:
                settle(npy)
    vars(change).clear()


def test_a_cache_gives_nothing_once_the_daemon_is_gone(volume):
    np.save(volume / "t.npy", WANT)
    with gpunvme.open_table(volume / "t.npy", cache_bytes=MIB) as table:
        table[7], table[7]
        volume.kill()
        with pytest.raises(OSError, match="daemon has ended"):
            table[7]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("kind", ["<f4", ">f4", "shards"])
def test_updates_are_numpys(folder, kind, device):
    want, rng = WANT.copy(), np.random.default_rng(2)
    if kind == "shards":
        path, keys = shards(folder, WANT), "t.shard_*.weight"
    else:
        np.save(path := folder / "t.npy", WANT.astype(kind))
        keys = None
    ids = rng.integers(-3000, 3000, (2, 300))  # with repeats, of which the last wins
    updates = [
        (ids, rng.random((2, 300, 40))),
        (slice(100, 2000), rng.random((1900, 80), np.float32)[:, ::2]),
        (want[:, 0] > 110_000, 5),
        (-1, list(range(40))),
        ([4, 9], torch.full((2, 40), 1.5, dtype=torch.bfloat16)),
        ([], np.zeros((0, 40))),
    ]
    with gpunvme.open_table(path, device, keys=keys, mode="r+", cache_bytes=MIB) as table:
        for key, rows in updates:
            table[key] = rows
            want[key] = rows.float().numpy() if torch.is_tensor(rows) else rows
            assert np.array_equal(table[:], want)
        for key, rows, error in [
            ([0, 3000], 0, IndexError),
            ([0], [1, 2], (ValueError, RuntimeError)),
        ]:
            with pytest.raises(error):
                table[key] = rows
        table.fsync()
    with gpunvme.open_table(path, keys=keys) as table:
        assert np.array_equal(table[:], want)
        with pytest.raises(OSError, match="mode='r\\+'"):
            table[0] = 0


WRITER = """
import gpunvme, itertools, sys
table = gpunvme.open_table(sys.argv[1], mode="r+")
for version in itertools.count(1):
    table[int(sys.argv[2])::14] = version
    if version % 8 == 0:
        table.fsync()
        print(version, flush=True)
"""


def start_writer(path, first):
    env = os.environ | {"PYTHONPATH": f"{ROOT}/gpu/python", "LD_LIBRARY_PATH": f"{BUILD}/lib"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-c", WRITER, path, str(first)], env=env, **pipes)


def test_an_update_is_one_step_for_readers_for_neighbours_and_for_a_kill(volume):
    """Two processes write rows of the same blocks. Each one's rows must always agree."""
    path, rng = volume / "t.npy", random.Random(3)
    gpunvme.create_table(path, (3000, 40), "i4").close()
    with start_writer(path, 0) as one, start_writer(path, 1) as other:
        try:
            synced = [int(writer.stdout.readline()) for writer in (one, other)]
            for cache_bytes in (0, 30_000):
                with gpunvme.open_table(path, cache_bytes=cache_bytes) as table:
                    seen = [0, 0]
                    for first in (0, 1) * 30:
                        [version] = np.unique(table[first::14])
                        assert version >= seen[first]
                        seen[first] = version
            synced = [int(writer.stdout.readline()) for writer in (one, other)]
            time.sleep(rng.random() / 100)
            volume.kill()
        finally:
            one.kill(), other.kill()
    rows = np.load(volume.mount() / "t.npy")
    for first in (0, 1):
        [version] = np.unique(rows[first::14])
        assert version >= synced[first]
    assert not rows[2::14].any()


def test_threads_share_a_small_cache(npy):
    def read(seed):
        for ids in np.random.default_rng(seed).integers(0, 40, (150, 64)) * 74:
            assert np.array_equal(table[ids], WANT[ids])

    with gpunvme.open_table(npy, cache_bytes=24 * 176) as table, ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(4)))
        assert table.stats()["cache_hits"] > 10_000


def test_a_file_that_was_cut_short_is_an_error(npy):
    with gpunvme.open_table(npy, cache_bytes=MIB) as table:
        table[-1]
        os.truncate(npy, 4096)
        with pytest.raises(OSError, match="cut short"):
            table[-1]


def test_a_new_table_may_be_larger_than_memory(folder):
    nrows = 300 * GIB // 256
    with gpunvme.create_table(folder / "t.npy", (nrows, 128), np.float16) as table:
        table[[0, -1]] = [[1], [2]]
        assert table[[0, 1, nrows - 1]].sum(1).tolist() == [128, 0, 256]
    assert np.load(folder / "t.npy", mmap_mode="r")[-1, 5] == 2
    assert (folder / "t.npy").stat().st_blocks * 512 < MIB
    with pytest.raises(FileExistsError):
        gpunvme.create_table(folder / "t.npy", (1,), "u1")


@pytest.mark.parametrize("dtype", [torch.bfloat16, ml_dtypes.bfloat16, "bfloat16"])
def test_a_new_table_of_bfloat16_is_a_safetensors_file(scratch, dtype):
    with gpunvme.create_table(scratch / "t.safetensors", (5, 3), dtype, key="rows") as table:
        table[4] = 1.5
        assert torch.is_tensor(table[4]) == (dtype is torch.bfloat16)
    rows = safetensors.torch.load_file(scratch / "t.safetensors")["rows"]
    assert rows.dtype == torch.bfloat16 and rows.sum(1).tolist() == [0, 0, 0, 0, 4.5]
    for shape, kind, options in [
        ((5,), dtype, {}),
        ((5,), object, {}),
        ((-1,), "u1", {}),
        ((5,), "u1", {"cache_bytes": 1}),
    ]:
        with pytest.raises((TypeError, ValueError, OSError)):
            gpunvme.create_table(scratch / "bad.npy", shape, kind, **options)
        assert not (scratch / "bad.npy").exists()


def test_a_copy_opens_the_files_again_wherever_it_is_made(scratch, monkeypatch):
    np.save(scratch / "t.npy", WANT)
    monkeypatch.chdir(scratch)
    with gpunvme.open_table("t.npy", "cpu", mode="r+", cache_bytes=MIB) as table:
        monkeypatch.chdir("/")
        pickled = pickle.dumps(table)
        with copy.deepcopy(table) as other:
            other[0] = 9
        assert table[0].tolist() == [9] * 40
    np.save(scratch / "t.npy", WANT[1:])
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)
    with open(scratch / "t.npy") as file, gpunvme.open_npy(file.fileno()) as table:
        pytest.raises(TypeError, pickle.dumps, table).match("descriptor")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_data_loaders_worker_reads_a_table(volume, method):
    np.save(volume / "t.npy", WANT[:100])
    with gpunvme.open_table(volume / "t.npy", cache_bytes=MIB) as table:
        table[:]
        options = {"num_workers": 1, "multiprocessing_context": method}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", str(BUILD / "lib"))
            batches = list(torch.utils.data.DataLoader(table, 32, **options))
    assert np.array_equal(torch.cat(batches), WANT[:100])


def test_the_package_imports_no_framework():
    script = "import gpunvme, sys; print({'torch', 'numpy', 'numba'} & set(sys.modules))"
    assert python(script) == "set()\n"
