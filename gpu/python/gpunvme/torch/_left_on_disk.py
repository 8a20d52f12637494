"""Leaves chosen embedding tables of a transformers model in its checkpoint.

transformers builds a model on the meta device, and then loads whatever parameters it has. So a
table's parameter is taken away as the model is built, and an Embedding is put there afterwards.
"""

import contextlib
import copy
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._errors import brief
from .._table_files import match_keys
from ._embedding import Embedding


def _is_within(short: list[str], long: list[str]) -> bool:
    rest = iter(long)
    return all(word in rest for word in short)


def _find_keys(module: str, names: Iterable[str]) -> str:
    """A checkpoint's names may have more or fewer prefixes than the model's, and shards."""
    words, found = module.split("."), set()
    pattern = re.compile(rf"((?:.*\.)?{re.escape(words[-1])})(\.shard_\d+)?\.weight")
    for match in filter(None, map(pattern.fullmatch, names)):
        if _is_within(*sorted([match[1].split("."), words], key=len)):
            found.add(match[1] + (".shard_*.weight" if match[2] else ".weight"))
    found = found & {f"{module}.weight", f"{module}.shard_*.weight"} or found
    if len(found) != 1:
        raise KeyError(
            f"the checkpoint has {brief(sorted(found)) if found else 'no tensor'} for {module}; "
            f"name its tensors, as in tables={{{module!r}: keys}}"
        )
    return found.pop()


def _find_modules(model: Any, name: str) -> dict[str, Any]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {path: module for path, module in modules.items() if f".{path}".endswith(f".{name}")}
    if not found:
        tables = [
            path for path, module in modules.items() if isinstance(module, torch.nn.Embedding)
        ]
        raise KeyError(f"the model has no {name!r}; its embeddings are {brief(tables)}")
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
    for path, module in found.items():
        if not isinstance(module, torch.nn.Embedding) or module.max_norm is not None:
            raise TypeError(f"{path} is not an nn.Embedding without max_norm")
        if f"{path}.weight" in tied or list(modules.values()).count(module) > 1:
            raise ValueError(f"{path} is tied to another weight, so it must be in memory")
    return found


def _check_fit(path: str, module: Any, embedding: Embedding) -> None:
    stored = embedding.stored_dtype
    if embedding.table.shape != tuple(module.weight.shape):
        raise ValueError(
            f"{path} is {tuple(module.weight.shape)} in the model, "
            f"but {embedding.table.shape} in the checkpoint"
        )
    if stored.itemsize < 2 or not stored.is_floating_point:
        raise TypeError(f"{path} is quantized to {stored}, so its rows would need their scales")


def _refuse_to_save(*arguments: object, **options: object) -> NoReturn:
    raise TypeError("the model's tables are on disk, so the saved checkpoint would lack them")


class LeftOnDisk:
    """Finds and checks the tables, before any weight is read."""

    def __init__(
        self,
        tables: str | Iterable[str] | Mapping[str, str | Iterable[str]],
        model_class: Any,
        config: Any,
        checkpoint: list[Path],
        names: Collection[str],
        **options: Any,
    ) -> None:
        self._class = model_class
        self._embeddings: dict[str, Embedding] = {}
        self.keys: set[str] = set()  # of the tensors that are not to be loaded
        with torch.device("meta"):
            outline = model_class(copy.deepcopy(config))
        for name in [tables] if isinstance(tables, str) else tables:
            modules = _find_modules(outline, name)
            given = tables[name] if isinstance(tables, Mapping) else None
            if given and len(modules) > 1:
                raise ValueError(f"{name} names several tables, and each needs keys of its own")
            for path, module in modules.items():
                keys = match_keys(given or _find_keys(path, names), names)
                self._embeddings[path] = Embedding(checkpoint, keys, **options)
                _check_fit(path, module, self._embeddings[path])
                self.keys.update(keys)

    @contextlib.contextmanager
    def stripping(self) -> Iterator[None]:
        """Models that this thread builds meanwhile get no parameter for the tables."""
        thread = threading.get_ident()

        def strip(parent: Any, name: str, child: Any) -> None:
            if (
                type(parent) is self._class
                and child is not None
                and threading.get_ident() == thread
            ):
                for path, module in child.named_modules(prefix=name):
                    if path in self._embeddings and "weight" in module._parameters:
                        weight = module._parameters.pop("weight")
                        module.weight = torch.empty_like(weight, device="meta")

        with torch.nn.modules.module.register_module_module_registration_hook(strip):
            yield

    def graft(self, model: Any) -> None:
        """Each module stays, with its hooks and its own forward(), which may scale the rows."""
        for path, embedding in self._embeddings.items():
            module = model.get_submodule(path)
            if "weight" in module._parameters:
                raise TypeError(
                    f"{path} was replaced as the model loaded, so it cannot stay on disk"
                )
            module.stored = embedding.to(model.device, module.weight.dtype).eval()
            module.weight = embedding.weight
        model.save_pretrained = _refuse_to_save
