"""What the package's tests share."""

import json
import os
import random
import sys
import time

import numpy as np
import safetensors.numpy
import torch
from volume import BUILD, ROOT, run


def pattern(nbytes, seed=0):
    return random.Random(seed).randbytes(nbytes)


def store(path, data):
    path.write_bytes(data)
    return path


def raw(tensor):
    """Its bytes, so that NaNs and types with no `==` compare too."""
    flat = tensor.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return bytes(flat.view(torch.uint8).numpy()) if flat.numel() else b""


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        is_equal = raw(got[name]) == raw(tensor)
        assert is_equal, name


def by_hand(header, data=b"", pad=0):
    """A safetensors file, whatever its header says."""
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * pad
    return len(text).to_bytes(8, "little") + text + data


def python(script, *args, interpreter=sys.executable, **env):
    """Runs a script in a new process, and gives its output."""
    env |= {"PYTHONPATH": ROOT / "gpu/python", "LD_LIBRARY_PATH": BUILD / "lib"}
    env = os.environ | {name: str(value) for name, value in env.items()}
    return run(interpreter, "-c", script, *args, env=env).stdout


def settle(path):
    """On `local`, rows are cached only from a file whose last change is some ticks old."""
    time.sleep(0.03)
    return path


def shards(folder, array):
    """A checkpoint with the array as 12 tensors, in three files, at odd offsets."""
    weight_map = {}
    for i in range(3):
        name = f"model-{i + 1:05}-of-00003.safetensors"
        tensors = {f"t.shard_{j}.weight": np.array_split(array, 12)[j] for j in range(i, 12, 3)}
        safetensors.numpy.save_file(tensors | {f"pad{i}": np.zeros(i + 1)}, folder / name)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return settle(folder)
