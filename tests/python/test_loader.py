"""Listing, slices, conversion and progress; and which files of a folder make its checkpoint."""

import json
import os
import resource
import threading

import gpunvme
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from samples import assert_same, by_hand, raw, store
from volume import MIB

INDEX = "model.safetensors.index.json"


def put(folder, name, **values):
    arrays = {key: np.array([value], "i4") for key, value in values.items()}
    safetensors.numpy.save_file(arrays, folder / name)


def put_index(folder, name=INDEX, **weight_map):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def values(path, **options):
    return {name: int(a[0]) for name, a in gpunvme.load_safetensors(path, **options).items()}


def test_the_listing_places_each_tensor_and_reads_only_headers(scratch, closing_stats):
    tensors = {"a": torch.randn(300, 500), "b": torch.ones(3, dtype=torch.bfloat16)}
    gpunvme.save_safetensors(tensors, scratch / INDEX, max_shard_bytes="100KB")
    closing_stats.clear()
    listing = gpunvme.list_safetensors(scratch)
    assert sum(s["bytes_in_place"] + s["bytes_staged"] for s in closing_stats) <= 4 * 4096
    assert [info[:4] for info in listing.values()] == [
        ("a", "float32", (300, 500), 600_000),
        ("b", "bfloat16", (3,), 6),
    ]
    for name, info in listing.items():
        assert info.file.read_bytes()[info.offset :][: info.nbytes] == raw(tensors[name])


@pytest.mark.parametrize("shape, dim", [((64, 8192), 0), ((64, 8192), 1), ((4, 64, 2048), -2)])
def test_a_rank_reads_only_the_bytes_of_its_slice(volume, shape, dim):
    whole = torch.randn(shape)
    gpunvme.save_safetensors({"w": whole}, volume / "f")
    info = gpunvme.list_safetensors(volume / "f")["w"]
    for rank in range(4):
        with gpunvme.open(volume / "f") as file:
            before = blocks_read(file)
            got = gpunvme.load_safetensors(info.file, "cpu", slices={"w": info.shard(dim, rank, 4)})
            assert blocks_read(file) - before <= whole.nbytes // 4 // 4096 + 2
        assert_same(got, {"w": whole.chunk(4, dim)[rank]})


def blocks_read(file):
    """By the daemon, for every client."""
    return file.volume_stats()["proxy_blocks"]


def test_narrow_columns_share_commands(scratch, closing_stats):
    whole = np.arange(20_000 * 16, dtype="i4").reshape(20_000, 16)
    safetensors.numpy.save_file({"w": whole}, scratch / "f")
    got = gpunvme.load_safetensors(scratch / "f", slices={"w": np.s_[:, 4:8]})
    assert np.array_equal(got["w"], whole[:, 4:8]) and closing_stats[0]["commands"] < 100


def test_a_failure_on_any_thread_fails_the_load(scratch, monkeypatch):
    monkeypatch.setattr(gpunvme._bulk, "_STEP_BYTES", MIB // 8)
    monkeypatch.setattr(gpunvme._bulk, "_count_threads", lambda: 4)
    path, whole = scratch / "f", np.arange(MIB, dtype="i4")
    safetensors.numpy.save_file({"w": whole}, path)
    assert np.array_equal(gpunvme.load_safetensors(path)["w"], whole)
    with pytest.raises(gpunvme.FormatError, match="cut off while it was being read"):
        gpunvme.load_safetensors(path, progress=lambda done, _: done or os.truncate(path, 4 * MIB))


def test_uneven_shards_are_cut_as_dtensor_cuts_them(scratch):
    gpunvme.save_safetensors({"w": np.arange(5)}, scratch / "f")
    info = gpunvme.list_safetensors(scratch / "f")["w"]
    parts = [
        gpunvme.load_safetensors(info.file, slices={"w": info.shard(0, rank, 4)})["w"].tolist()
        for rank in range(4)
    ]
    assert parts == [[0, 1], [2, 3], [4], []]


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"slices": {"v": 0}}, KeyError, "lacks .'v'"),
        ({"slices": {"w": (0, 0)}}, IndexError, "'w': the index has too many axes"),
        ({"slices": {"w": 1}}, IndexError, "outside an axis"),
        ({"slices": {"w": [0]}}, TypeError, "integers, slices"),
        ({"slices": {"w": np.s_[::-1]}}, ValueError, "forwards"),
        ({"dtype": "int8"}, ValueError, "must be a floating one"),
    ],
)
def test_a_bad_slice_or_dtype_is_refused(scratch, options, error, words):
    put(scratch, "f", w=1)
    with pytest.raises(error, match=words):
        gpunvme.load_safetensors(scratch / "f", **options)


def test_only_floating_tensors_are_converted(scratch):
    stored = {"ids": torch.tensor([2**40 + 1]), "mask": torch.tensor([True])}
    floats = {"w": torch.randn(9).bfloat16(), "q": torch.randn(9).to(torch.float8_e4m3fn)}
    safetensors.torch.save_file(stored | floats, scratch / "f")
    want = stored | {name: tensor.half() for name, tensor in floats.items()}
    assert_same(gpunvme.load_safetensors(scratch / "f", dtype=torch.float16), want)
    arrays = gpunvme.load_safetensors(scratch / "f", dtype=np.float16)
    assert_same({name: torch.from_numpy(array) for name, array in arrays.items()}, want)


def test_progress_rises_to_the_total_on_the_calling_thread(scratch, monkeypatch, capsys):
    monkeypatch.setattr(gpunvme._bulk, "_STEP_BYTES", MIB // 8)
    monkeypatch.setattr(gpunvme._bulk, "_count_threads", lambda: 4)
    monkeypatch.setattr(gpunvme._bulk, "_WRITTEN_AT_ONCE", MIB)
    tensors, path = {name: torch.ones(MIB) for name in "ab"}, scratch / INDEX
    for call in (
        lambda progress: gpunvme.save_safetensors(
            tensors, path, max_shard_bytes="4MiB", progress=progress
        ),
        lambda progress: gpunvme.load_safetensors(path, progress=progress),
    ):
        seen = []
        call(lambda *counts, seen=seen: seen.append((*counts, threading.get_ident())))
        done, totals, threads = zip(*seen, strict=True)
        assert (set(totals), set(threads)) == ({8 * MIB}, {threading.get_ident()})
        assert list(done) == sorted(set(done)) and len(done) > 2
        assert (done[0], done[-1]) == (0, 8 * MIB) and capsys.readouterr().err == ""
        call(True)
        assert "8 of 8 MB (100%)" in capsys.readouterr().err
        with pytest.raises(ZeroDivisionError):
            call(lambda done, total: done and 1 / 0)
        assert_same(gpunvme.load_safetensors(path, "cpu"), tensors)


@pytest.mark.parametrize("size, count", [("5GB", 1), ("2 kb", 2), ("1.9KiB", 3), (2e3, 2)])
def test_the_size_of_a_shard_may_have_a_unit(scratch, size, count):
    arrays = {name: np.zeros(1000, "u1") for name in "abc"}
    gpunvme.save_safetensors(arrays, scratch / INDEX, max_shard_bytes=size)
    assert len(list(scratch.glob("*.safetensors"))) == count
    with pytest.raises(ValueError, match="'5 gigs', but must be a size"):
        gpunvme.save_safetensors(arrays, scratch / INDEX, max_shard_bytes="5 gigs")


@pytest.mark.parametrize("stem", ["model", "unet"])
def test_a_file_beside_shards_is_never_taken_for_them(scratch, stem):
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    put(scratch, single, a=1, b=1)
    new = {name: np.array([2], "i4") for name in "ab"}
    gpunvme.save_safetensors(new, scratch / index, max_shard_bytes=4)
    with pytest.raises(gpunvme.FormatError, match=f"several checkpoints.*{index}"):
        values(scratch)
    assert values(scratch / index) == {"a": 2, "b": 2}

    (scratch / index).rename(scratch / "aside")
    with pytest.raises(gpunvme.FormatError, match="several checkpoints.*00001-of-00002"):
        values(scratch)
    (scratch / "aside").rename(scratch / index)
    for shard in scratch.glob("*-of-*"):  # as save_pretrained() does, which leaves the index
        shard.unlink()
    assert values(scratch) == {"a": 1, "b": 1}
    put_index(scratch, index, a=single, b=single)
    assert values(scratch) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    "pattern, first",
    [
        ("unet-{:05}-of-00002.fp16.safetensors", 1),
        ("model.fp16-{:05}-of-00002.safetensors", 1),
        ("model.safetensors-{:05}-of-000002.safetensors", 1),
        ("v2_{}_of_2.safetensors", 1),
        ("model-{:05}-of-00002.safetensors", 0),
    ],
)
def test_half_a_series_is_an_error_and_all_of_it_loads(scratch, pattern, first):
    put(scratch, pattern.format(first), a=1)
    with pytest.raises(FileNotFoundError, match=pattern.format(first + 1)):
        values(scratch)
    put(scratch, pattern.format(first + 1), b=2)
    assert values(scratch) == {"a": 1, "b": 2}


def test_a_variants_index_is_found_and_the_plain_model_preferred(scratch):
    put(scratch, "part.safetensors", a=1)
    put(scratch, "other.safetensors", z=0)
    put_index(scratch, "model.safetensors.index.fp16.json", a="part.safetensors")
    assert values(scratch) == {"a": 1}
    put(scratch, "model.safetensors", a=2)
    assert values(scratch) == {"a": 2}


def test_an_index_only_names_the_shards(scratch):
    put(scratch, "1", a=1, omitted=3, twice=4)
    put(scratch, "2", b=2, misplaced=6, twice=5)
    put_index(scratch, a="1", b="2", misplaced="1", twice="1")
    want = {"a": 1, "b": 2, "omitted": 3, "twice": 5, "misplaced": 6}
    assert values(scratch) == want
    assert all(values(scratch, keys=name) == {name: want[name]} for name in want)
    (scratch / "2").unlink()
    assert values(scratch, keys="a") == {"a": 1}


def test_more_shards_than_descriptors_are_saved_and_loaded(folder):
    arrays = {f"w{i}": np.array([i], "i4") for i in range(100)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 90, limits[1]))
    try:
        gpunvme.save_safetensors(arrays, folder / INDEX, max_shard_bytes=4)
        assert values(folder) == {name: int(name[1:]) for name in arrays}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def replace_the_last(done, total):
        if not done:
            gpunvme.save_safetensors(arrays, folder / "model-00100-of-00100.safetensors")

    with pytest.raises(gpunvme.FormatError, match="00100.safetensors: the file changed"):
        values(folder, progress=replace_the_last)


def test_one_memory_cannot_take_two_values(scratch):
    stored = {"embed": torch.ones(4, 3), "head": torch.ones(4, 3)}
    stored["head"][-1, -1] = 2
    safetensors.torch.save_file(stored, scratch / "f")
    tied = torch.zeros(4, 3)
    with pytest.raises(ValueError, match="'embed' and 'head' are tied in memory, but differ"):
        gpunvme.load_safetensors(scratch / "f", out={"embed": tied, "head": tied})
    assert not tied.any()


W = '"w":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}'


@pytest.mark.parametrize(
    "text",
    [
        '{"__metadata__":{"a":"1","a":"2"},W}',
        '{"__metadata__":null,W}',
        '{"w":{"dtype":"I8","shape":[3],"data_offsets":[0,3]},W}',
        '{"w":{"dtype":"U8","x":1,"x":2,"shape":[3],"data_offsets":[0,3]}}',
        '{"w":["U8",[3],[0,3]]}',
        '{"w":{"dtype":{"U8":null},"shape":[3],"data_offsets":[0,3]}}',
        '{"z":["F6_E2M3",[2,2],[0,3]],"w":["U8",[0],[3,3]]}',
        '{"z":["F4",[2,1],[0,1]],"w":["U8",[2],[1,3]]}',
        pytest.param(" " * 5000 + "{W}\n\t", id="padded"),
    ],
)
def test_a_header_that_safetensors_accepts_gives_the_same_result(scratch, text):
    path = store(scratch / "f", by_hand(text.replace("W", W).encode(), b"\xfd\xfe\xff"))
    with safetensors.safe_open(path, "pt") as file:
        assert gpunvme.safetensors_metadata(path) == (file.metadata() or {})
        assert sorted(gpunvme.list_safetensors(path)) == file.keys()
        want = {"w": file.get_tensor("w")}
    assert_same(gpunvme.load_safetensors(path, "cpu", keys="w"), want)
    assert_same({"w": torch.from_numpy(gpunvme.load_safetensors(path, keys="w")["w"])}, want)
