"""Finds the weights of a real model, or generates a file of the same form."""

import json
import os
import random
import struct
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def find_cached() -> Path | None:
    """Looks where huggingface_hub keeps its downloads."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    hub = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub"))
    found = hub.glob(f"models--{MODEL.replace('/', '--')}/snapshots/*/model.safetensors")
    return min(filter(Path.is_file, found), default=None)


def generate(path: Path, mib: int) -> Path:
    """About `mib` MiB of noise, in 16 layers of one matrix and one small vector."""
    rows = mib * (1 << 20) // 16 // (4 * 384)
    header, sizes = {}, []
    for layer in range(16):
        for name, shape in (("weight", [rows, 384]), ("bias", [rows, 1])):
            start = sum(sizes)
            sizes.append(4 * shape[0] * shape[1])
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, start + sizes[-1]]}
            header[f"layer{layer}.{name}"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = random.Random(1)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in sizes:
            file.write(noise.randbytes(size))
    return path
