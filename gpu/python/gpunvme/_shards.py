"""Finds the files of a checkpoint, from its folder or from its index."""

import errno
import os
import re
from pathlib import Path

from ._errors import FormatError, brief, lookalike
from ._header import MAX_HEADER_BYTES, parse_json

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

Shards = dict[Path, list[str] | None]  # the tensors to take from each file, or None for all


def read_index(path: Path) -> dict[Path, list[str]]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_HEADER_BYTES:
            raise FormatError(f"{path}: the index is too large: over {MAX_HEADER_BYTES:,} bytes")
        data = file.read(MAX_HEADER_BYTES)
    if words := lookalike(data[:64]):
        raise FormatError(f"{path}: not an index of shards: {words}")
    weight_map = parse_json(data, f"{path}: the index").get("weight_map")
    if not isinstance(weight_map, dict):
        raise FormatError(f"{path}: not an index of shards: it has no weight_map")
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or re.search(r"^$|^/|(^|/)\.\.(/|$)|\0", shard):
            raise FormatError(
                f"{path}: the shard of {brief(name)} is {brief(shard)}, "
                "which is not a file within the index's folder"
            )
        shards.setdefault(os.path.normpath(shard), []).append(name)
    return {path.parent / shard: names for shard, names in sorted(shards.items())}


def _whole_series(names: list[str]) -> list[str] | None:
    """If they all belong to one numbered series: all of that, so that a missing one is noticed."""
    parts = [re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5,6})\.safetensors)", name) for name in names]
    if not parts[0] or not all(part and part.group(1, 3) == parts[0].group(1, 3) for part in parts):
        return None
    first = 0 if int(parts[0][2]) == 0 else 1
    series = [f"{parts[0][1]}{first + i:05}{parts[0][3]}" for i in range(int(parts[0][4]))]
    return sorted({*series, *names})


def _in_folder(folder: Path) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for usual in ("model" + SUFFIX, "model" + INDEX_SUFFIX):
        if usual in names:
            return [usual]
    found = [name for name in names if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in names if name.endswith(SUFFIX)]
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"the folder has no {SUFFIX} file", str(folder))
    series = _whole_series(found)
    if not series and len(found) > 1:
        raise FormatError(f"{folder}: it holds several checkpoints; name one of {brief(found)}")
    return series or found


def find_shards(paths: list[Path]) -> Shards:
    shards: Shards = {}
    for given in paths:
        for path in [given / name for name in _in_folder(given)] if given.is_dir() else [given]:
            shards.update(read_index(path) if path.suffix.lower() == ".json" else {path: None})
    return shards
