"""Loading and saving safetensors, against the safetensors package itself."""

import errno
import json
import os
import re
from pathlib import Path

import gpunvme
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from gpunvme._header import DTYPES
from samples import assert_same, by_hand, pattern, python, raw, store
from volume import MIB


def every_dtype():
    tensors = {"scalar": torch.tensor(2.5), "empty": torch.zeros(3, 0), 'naïve\n"': torch.ones(1)}
    for i, (code, dtype) in enumerate(DTYPES.items()):
        count = 70_001 if i % 3 == 0 else 5
        data = torch.frombuffer(
            bytearray(pattern(3 * count * dtype.itemsize, i)), dtype=torch.uint8
        )
        data = data % 2 if code == "BOOL" else data
        tensors[code] = data.view(getattr(torch, dtype.name)).reshape(3, count)
    return tensors


def assert_arrays_match(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        assert (f"torch.{array.dtype}", array.shape) == (
            str(tensors[name].dtype),
            tensors[name].shape,
        )
        assert array.flags.aligned and array.flags.writeable
        is_equal = array.tobytes() == raw(tensors[name])
        assert is_equal, name


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_real_model_is_downloaded_to_a_volume_loaded_and_saved(model, make_volume):
    volume = make_volume().format(size="1G").mount()
    snapshot = huggingface_hub.snapshot_download(
        model, allow_patterns=["model.safetensors", "config.json"], cache_dir=volume / "hub"
    )
    path = Path(snapshot, "model.safetensors")
    assert path.is_symlink() and path.resolve().is_relative_to(volume.path)
    volume.remount()

    want = safetensors.torch.load_file(path)
    assert len(want) > 75
    assert_arrays_match(gpunvme.load_safetensors(path), want)
    got = gpunvme.load_safetensors(snapshot, device="cpu")
    assert_same(got, want)
    gpunvme.save_safetensors(got, volume / "copy.safetensors", gpunvme.safetensors_metadata(path))
    assert_same(safetensors.torch.load_file(volume / "copy.safetensors"), want)


def test_every_dtype_goes_both_ways(folder):
    tensors = every_dtype()
    safetensors.torch.save_file(tensors, folder / "theirs", {"step": "7"})
    assert_same(gpunvme.load_safetensors(folder / "theirs", "cpu"), tensors)
    assert gpunvme.safetensors_metadata(folder / "theirs") == {"step": "7"}
    gpunvme.save_safetensors(tensors, folder / "ours", {"é": "7"})
    assert_same(safetensors.torch.load_file(folder / "ours"), tensors)
    with safetensors.safe_open(folder / "ours", "pt") as file:
        assert file.metadata() == {"é": "7"}

    with pytest.raises(TypeError, match="NumPy has no float4"):
        gpunvme.load_safetensors(folder / "theirs")
    del tensors["F4"]
    arrays = gpunvme.load_safetensors(folder / "theirs", keys=tensors)
    assert_arrays_match(arrays, tensors)
    gpunvme.save_safetensors(arrays, folder / "ours")
    assert_same(safetensors.torch.load_file(folder / "ours"), tensors)


@pytest.mark.parametrize("pad", range(8))
def test_tensors_are_aligned_whatever_the_header_and_their_order(scratch, pad):
    tensors, header, data = every_dtype(), {}, b""
    codes = {f"torch.{dtype.name}": code for code, dtype in DTYPES.items()}
    del tensors["F4"]
    for name, tensor in tensors.items():
        span = [len(data), len(data := data + raw(tensor))]
        header[name] = {
            "dtype": codes[str(tensor.dtype)],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    path = store(scratch / "f", by_hand(dict(reversed(header.items())), data, pad))
    got = gpunvme.load_safetensors(path, framework="pt")
    assert_same(got, tensors)
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in got.values())
    assert_arrays_match(gpunvme.load_safetensors(path), tensors)


def test_blocks_land_in_place_and_neighbours_share_commands(scratch, closing_stats):
    arrays = {f"{i:03}": np.full(25_001, i, np.float32) for i in range(200)}
    safetensors.numpy.save_file(arrays, scratch / "f")
    gpunvme.load_safetensors(scratch / "f")
    assert closing_stats[0]["bytes_staged"] < 40_000 and closing_stats[0]["commands"] < 60


def test_each_tensor_frees_its_own_memory_and_survives_a_fork_and_the_exit(scratch):
    arrays = {name: np.full(8 * MIB + 1, ord(name), np.uint32) for name in "abc"}
    safetensors.numpy.save_file(arrays, scratch / "f")
    script = """if 1:
        import atexit, os, sys, gpunvme
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        def show():
            print(view.min(), view.max(), flush=True)
        atexit.register(show)
        arrays = gpunvme.load_safetensors(sys.argv[1])
        view, before = arrays["b"][::-1], resident()
        del arrays
        print(round((before - resident()) / (32 << 20)), flush=True)
        if not os.fork():
            show()
            view[:] = 0
            os._exit(0)
        os.wait()
    """
    assert python(script, scratch / "f").splitlines() == ["2", "98 98", "98 98"]


def test_a_model_is_filled_in_place_with_its_tied_weights(folder):
    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
        model[1].weight = model[0].weight
        return model.bfloat16()

    saved = make()
    safetensors.torch.save_model(saved, folder / "one-name")
    gpunvme.save_safetensors(saved.state_dict(), folder / "both-names")
    assert_same(safetensors.torch.load_file(folder / "both-names"), saved.state_dict())
    for name in ("one-name", "both-names"):
        model = make()
        gpunvme.load_safetensors(folder / name, out=model.state_dict())
        assert_same(model.state_dict(), saved.state_dict())

    area = torch.zeros(400, dtype=torch.bfloat16)
    for out, error, words in (
        (
            {"1.bias": torch.zeros(50)},
            ValueError,
            r"bfloat16 \(50,\) in the checkpoint, but float32",
        ),
        ({"1.bias": bytearray(99)}, ValueError, "100 bytes in the checkpoint"),
        ({"1.bias": bytes(100)}, TypeError, "'1.bias': the destination is read-only"),
        ({"1.bias": area[:50], "other": torch.zeros(1)}, KeyError, "lacks .'other'"),
        ({"1.bias": area[:50], "0.weight": area.view(50, 8)}, ValueError, "overlap"),
    ):
        with pytest.raises(error, match=words):
            gpunvme.load_safetensors(folder / "both-names", out=out)
    assert not area.any()


def test_views_are_saved_by_their_values(scratch, monkeypatch):
    monkeypatch.setattr(gpunvme._bulk, "_WRITTEN_AT_ONCE", 1000)
    base = torch.arange(6000.0).reshape(60, 100)
    tensors = {
        "transposed": base.T,
        "slice": base[10:20, 5:50:3],
        "row": base[7],
        "expanded": base[0, :1].expand(500),
        "conjugate": torch.complex(base, base).conj(),
        "parameter": torch.nn.Parameter(base),
    }
    arrays = {"big-endian": base.numpy().astype(">f4"), "fortran": np.asfortranarray(base.numpy())}
    gpunvme.save_safetensors(tensors | arrays | {"number": np.int64(3)}, scratch / "f")
    want = tensors | dict.fromkeys(arrays, base) | {"number": torch.tensor(3)}
    assert_same(safetensors.torch.load_file(scratch / "f"), want)
    gpunvme.save_safetensors({}, scratch / "f")
    assert (
        safetensors.torch.load_file(scratch / "f") == gpunvme.load_safetensors(scratch / "f") == {}
    )


@pytest.mark.parametrize("name, limit", [("f", None), ("model.safetensors.index.json", MIB)])
def test_a_save_that_fails_leaves_the_old_checkpoint_and_nothing_else(make_volume, name, limit):
    volume = make_volume().format(size="32M").mount()
    old, path = {"a": torch.ones(MIB), "b": torch.ones(3)}, volume / name
    gpunvme.save_safetensors(old, path, max_shard_bytes=limit)
    before = sorted(os.listdir(volume.path))
    for bad, error, words in (
        (torch.zeros(10 * MIB), OSError, f"Errno {errno.ENOSPC}.*mnt/(f|model)"),
        (torch.eye(2).to_sparse(), TypeError, "'b': the tensor is sparse"),
        (torch.zeros(1, dtype=torch.complex128), TypeError, "'b' is torch.complex128"),
        ([1], TypeError, "'b' is a list"),
    ):
        with pytest.raises(error, match=words):
            gpunvme.save_safetensors({"a": torch.zeros(MIB), "b": bad}, path, max_shard_bytes=limit)
        assert sorted(os.listdir(volume.path)) == before
    assert_same(gpunvme.load_safetensors(path, "cpu"), old)


@pytest.mark.parametrize("renamed", [False, True])
def test_new_shards_stay_only_if_their_index_took_its_name(scratch, monkeypatch, renamed):
    path, replace = scratch / "model.safetensors.index.json", os.replace
    old, new = {"a": torch.ones(3)}, {"a": torch.zeros(3)}
    gpunvme.save_safetensors(old, path, max_shard_bytes=MIB)
    before = sorted(os.listdir(scratch))

    def interrupted(source, target):
        if renamed or target != path:
            replace(source, target)
        if target == path:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpunvme.save_safetensors(new, path, max_shard_bytes=MIB)
    assert_same(gpunvme.load_safetensors(path, "cpu"), new if renamed else old)
    assert renamed or sorted(os.listdir(scratch)) == before


def test_a_save_is_durable_and_keeps_the_files_mode(make_volume):
    volume = make_volume().format().mount("commit=3600")
    store(volume / "f", b"old").chmod(0o440)
    gpunvme.save_safetensors({"a": torch.ones(9)}, volume / "f")
    volume.kill()
    volume.mount()
    assert os.listdir(volume.path) == ["f"] and (volume / "f").stat().st_mode & 0o777 == 0o440
    assert_same(gpunvme.load_safetensors(volume / "f", "cpu"), {"a": torch.ones(9)})
    with pytest.raises(IsADirectoryError):
        gpunvme.save_safetensors({}, volume.path)
    with pytest.raises(FileNotFoundError, match="none/f'"):
        gpunvme.save_safetensors({}, volume / "none/f")


def test_a_checkpoint_that_huggingface_sharded_is_loaded(folder):
    tensors = {f"layer{i}": torch.full((1000,), i, dtype=torch.bfloat16) for i in range(7)}
    huggingface_hub.save_torch_state_dict(dict(tensors), folder, max_shard_size=5000)
    index, shards = folder / "model.safetensors.index.json", sorted(folder.glob("*.safetensors"))
    assert len(shards) == 4
    for path in (folder, index, shards):
        assert_same(gpunvme.load_safetensors(path, "cpu"), tensors)
    index.write_text(index.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert list(gpunvme.load_safetensors(index, keys=["layer6"])) == ["layer6"]
    with pytest.raises(KeyError, match="layer7"):
        gpunvme.load_safetensors(index, keys=["layer7"])

    index.unlink()
    assert_same(gpunvme.load_safetensors(folder, "cpu"), tensors)
    shards[1].rename(folder / "other.safetensors")
    with pytest.raises(gpunvme.FormatError, match="several checkpoints"):
        gpunvme.load_safetensors(folder)
    (folder / "other.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00004"):
        gpunvme.load_safetensors(folder)


def test_saving_shards_again_replaces_them_and_no_other_file(scratch):
    index = scratch / "model.safetensors.index.json"
    store(scratch / "base.safetensors", b"kept")
    index.write_text(json.dumps({"weight_map": {"a": "base.safetensors"}}))
    for value in (1.0, 2.0, 3.0):
        tensors = {name: torch.full((100,), value) for name in "abcde"}
        gpunvme.save_safetensors(tensors, index, max_shard_bytes=800)
        shards = set(json.loads(index.read_text())["weight_map"].values())
        assert set(os.listdir(scratch)) == {*shards, index.name, "base.safetensors"}
        parts = [safetensors.torch.load_file(scratch / shard) for shard in sorted(shards)]
        assert [list(part) for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
        assert_same(gpunvme.load_safetensors(scratch, "cpu"), tensors)
    assert "model-00003-of-00003.safetensors" in shards


def entry(begin=0, end=4, **fields):
    return {"dtype": "F32", "shape": [1], "data_offsets": [begin, end]} | fields


GOOD = by_hand({"w": entry()}, b"1234")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DAMAGED = {
    "is empty": b"",
    "Git LFS pointer": LFS,
    "web page": b"<!DOCTYPE html><title>403</title>",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "use load_npy": b"\x93NUMPY\x01\x00v\x00{'descr'",
    "starts with zeros": bytes(5000),
    "header is too large: it claims 100,000,001": (100_000_001).to_bytes(8, "little") + b"{}",
    "header is too large: it claims 18,446": b"\xff" * 8 + b"{}",
    "not valid JSON": by_hand(b'{"w":'),
    "not valid JSON: maximum recursion": by_hand(b'{"w":' + b"[" * 100_000),
    "not valid JSON: 'utf-8'": by_hand(b'{"\xff":1}'),
    "'w' lacks one of": by_hand(b'{"w":1,"w":2}'),
    "must map strings": by_hand({"__metadata__": {"a": 1}}),
    "lacks one of": by_hand({"w": {}}),
    "unknown dtype 'F7'": by_hand({"w": entry(dtype="F7")}),
    "impossible shape [-1]": by_hand({"w": entry(shape=[-1])}),
    "impossible shape [0, 4": by_hand({"w": entry(0, 0, shape=[0, 2**62])}),
    "impossible data_offsets": by_hand({"w": entry(-4, 0)}),
    "needs 8 bytes for its shape": by_hand({"w": entry(shape=[2])}, b"1234"),
    "'x' overlaps": by_hand({"w": entry(), "x": entry(2, 6)}, b"123456"),
    "after a gap": by_hand({"w": entry(2, 6)}, b"123456"),
    "2 bytes follow": GOOD + b"\r\n",
    "cut off": by_hand({"w": entry(0, 2**62, shape=[2**60])}),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_file_is_refused_with_its_cause(scratch, words):
    with pytest.raises(gpunvme.FormatError, match=f"^{scratch}/f: .*{re.escape(words)}"):
        gpunvme.load_safetensors(store(scratch / "f", DAMAGED[words]))


def test_a_file_cut_anywhere_is_said_to_be_cut_off(scratch):
    for length in range(1, len(GOOD)):
        with pytest.raises(gpunvme.FormatError, match=f"cut off: it has {length} bytes"):
            gpunvme.load_safetensors(store(scratch / "f", GOOD[:length]))


@pytest.mark.parametrize(
    "index, words",
    [
        (LFS, "Git LFS pointer"),
        (b"[]", "not a JSON object"),
        (b'{"weight_map": {"w": "f"', "not valid JSON"),
        (b'{"architectures": []}', "no weight_map"),
        (b'{"weight_map": {"w": "../f"}}', "not a file within"),
        (b'{"weight_map": {"w": "/f"}}', "not a file within"),
        (b'{"weight_map": {"w": null}}', "not a file within"),
        (b'{"weight_map": {"w": "f", "x": "./f"}}', r"puts \['x'\] here"),
    ],
)
def test_a_damaged_index_is_refused_with_its_cause(scratch, index, words):
    store(scratch / "f", GOOD)
    with pytest.raises(gpunvme.FormatError, match=words):
        gpunvme.load_safetensors(store(scratch / "index.json", index))


def test_a_device_that_cannot_be_had_is_refused(scratch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = store(scratch / "f", GOOD)
    for arguments, error, words in (
        ({"device": "cuda"}, RuntimeError, "no GPU"),
        ({"device": "meta"}, ValueError, "CPU or a CUDA device"),
        ({"device": "cuda", "framework": "numpy"}, ValueError, "cannot be on"),
        ({"framework": "jax"}, ValueError, "'jax'"),
    ):
        with pytest.raises(error, match=words):
            gpunvme.load_safetensors(path, **arguments)
    with pytest.raises(gpunvme.FormatError, match="'w' is in .*f too"):
        gpunvme.load_safetensors([path, store(scratch / "g", GOOD)])


def test_what_names_no_file_is_refused(scratch):
    with pytest.raises(FileNotFoundError, match="list of files is empty"):
        gpunvme.load_safetensors(scratch.glob("*.safetensors"))
    with store(scratch / "f", GOOD).open("rb") as file, pytest.raises(TypeError, match="path"):
        gpunvme.load_safetensors(file)
    with pytest.raises(IsADirectoryError):
        gpunvme.save_safetensors({"w": np.ones(1)}, f"{scratch}/step-1/")
    assert not (scratch / "step-1").exists()
