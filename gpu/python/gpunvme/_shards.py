"""Finds the files of a checkpoint, from its folder or from its index."""

import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from ._errors import FormatError, brief, lookalike
from ._header import MAX_HEADER_BYTES, parse_json

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

# A variant, such as fp16, may come before or after the numbers, and inside an index's suffix.
_INDEX = re.compile(r"(.*)\.safetensors\.index(\.[^.]+)?\.json", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d+)([-_]of[-_](\d+)(.*)\.safetensors)", re.DOTALL)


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


class _Candidate(NamedTuple):
    """Files in a folder that would make a checkpoint."""

    stem: str
    names: list[str]
    missing: str | None = None  # a shard of a numbered series

    @property
    def is_index(self) -> bool:
        return self.names[0].endswith(".json")


def _series(parts: list[re.Match[str]]) -> _Candidate:
    """Some series count from 0."""
    prefix, first, rest, count, variant = min(parts, key=lambda part: int(part[2])).groups()
    numbers, start = {int(part[2]) for part in parts}, min(int(first), 1)
    absent = next((i for i in range(start, start + int(count)) if i not in numbers), None)
    missing = None if absent is None else f"{prefix}{absent:0{len(first)}}{rest}"
    stem = prefix.rstrip("-_.").removesuffix(SUFFIX) + variant
    return _Candidate(stem, [part[0] for part in parts], missing)


def _candidates(names: list[str]) -> list[_Candidate]:
    found, series = [], dict[object, list[re.Match[str]]]()
    for name in names:
        if index := _INDEX.fullmatch(name):
            found.append(_Candidate(index[1] + (index[2] or ""), [name]))
        elif part := _NUMBERED.fullmatch(name):
            series.setdefault(part.group(1, 3), []).append(part)
        elif name.endswith(SUFFIX):
            found.append(_Candidate(name.removesuffix(SUFFIX), [name]))
    return found + [_series(parts) for parts in series.values()]


def _likeliest(folder: Path, found: list[_Candidate]) -> list[_Candidate]:
    """Drops other models, and what earlier saves left. Of two that are whole, neither is dropped:
    nothing tells which is the newer."""
    indexed = {each.stem for each in found if each.is_index}
    has_model = any(each.stem == "model" and not each.missing for each in found)
    stems = {"model"} if has_model else indexed or {each.stem for each in found}
    found = [each for each in found if each.stem in stems]
    for index in [each for each in found if each.is_index]:
        single = _Candidate(index.stem, [index.stem + SUFFIX])
        found = [each for each in found if each.stem != index.stem or each in (index, single)]
        if single in found:
            shards = read_index(folder / index.names[0])
            if folder / single.names[0] in shards:
                found.remove(single)
            elif not any(map(os.path.lexists, shards)):
                found.remove(index)
    whole = {each.stem for each in found if not each.missing}
    return [each for each in found if not each.missing or each.stem not in whole]


def _in_folder(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = _likeliest(folder, _candidates(names))
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"the folder has no {SUFFIX} file", str(folder))
    if len(found) > 1:
        raise FormatError(
            f"{folder}: it holds several checkpoints; name one of "
            f"{brief([each.names[0] for each in found])}, or delete the one that is out of date"
        )
    if found[0].missing:
        raise FileNotFoundError(errno.ENOENT, "a shard is missing", str(folder / found[0].missing))
    return [folder / name for name in found[0].names]


def find_parts(paths: list[Path]) -> list[Path]:
    """Files and indexes, in place of folders."""
    return [part for path in paths for part in (_in_folder(path) if path.is_dir() else [path])]
