"""Makes a transformers model whose weights gpunvme reads.

transformers itself renames, ties, converts and places the weights. It is given a stand-in for each,
like the slices that it gets from safetensors, so only a few are in memory beside the model.
"""

import contextlib
import copy
import errno
import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._catalog import Catalog, Files, read_catalog
from ._file import StrPath
from ._frameworks import Torch
from ._header import CODES
from ._load import choose_part, load_new

_FOR_LOADING = ("dtype", "torch_dtype", "quantization_config", "distributed_config")


class _LazyTensor:
    def __init__(self, files: Files, catalog: Catalog, name: str, framework: Torch) -> None:
        self._files, self._catalog, self._name, self._framework = files, catalog, name, framework
        self._entry = catalog[name][1]

    def __getitem__(self, index: Any) -> Any:
        parts = {self._name: choose_part(self._catalog, self._name, index)}
        return load_new(self._files, parts, self._framework)[self._name]

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return CODES[self._entry.dtype.name]

    @property
    def dtype(self) -> Any:
        return self._framework.dtype(self._entry.dtype.name)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)


def _take_config(
    model_class: Any, folder: Path, options: dict[str, Any], trust: bool
) -> tuple[Any, dict[str, Any]]:
    """Takes `config` out of the options, and those that set its fields, such as num_labels. Also
    gives those for the generation settings, to which an Auto class passes none."""
    given = options.pop("config", None)
    if given is not None and not isinstance(given, (str, os.PathLike)):
        return given, {}
    own_class = getattr(model_class, "config_class", None)
    config_class = own_class or importlib.import_module("transformers").AutoConfig
    config = config_class.from_pretrained(given or folder, trust_remote_code=trust)
    names = [name for name in options if name not in _FOR_LOADING and hasattr(config, name)]
    if fields := {name: options.pop(name) for name in names}:
        config = config_class.from_pretrained(given or folder, trust_remote_code=trust, **fields)
    return config, fields if own_class else {}


def _resolve(model_class: Any, config: Any, trust: bool) -> tuple[Any, Any]:
    """An Auto class takes no state_dict, so a model with no memory shows which class it means."""
    if hasattr(model_class, "config_class"):
        return model_class, config
    with Torch(None).module.device("meta"):
        model = model_class.from_config(copy.deepcopy(config), trust_remote_code=trust)
    if type(model.config) is type(config):
        return type(model), config
    text = copy.deepcopy(config.get_text_config())  # the language model of a multimodal one
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return type(model), text


def _weights_of(folder: Path, config: Any, variant: str | None) -> list[Path]:
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds an adapter; load its base model, then use load_adapter()")
    weights = folder / (getattr(config, "transformers_weights", None) or "")
    if variant:
        single = folder / f"model.{variant}.safetensors"
        weights = single if single.exists() else folder / f"model.safetensors.index.{variant}.json"
    extras = (folder / name for name in getattr(type(config), "extra_files", ()))
    return [weights, *filter(Path.exists, extras)]


def _read_generation_config(model: Any, folder: Path, fields: dict[str, Any]) -> Any:
    """Older models keep those settings in config.json."""
    kind = type(model.generation_config)
    if (folder / "generation_config.json").exists():
        return kind.from_pretrained(folder, **fields)
    return kind.from_pretrained(
        folder, config_file_name="config.json", _from_model_config=True, **fields
    )


def from_pretrained(
    model_class: Any,
    folder: StrPath,
    device: Any = None,
    *,
    tables: str | Iterable[str] | Mapping[str, str | Iterable[str]] = (),
    cache_bytes: int = 0,
    require_direct: bool = False,
    verify: bool = True,
    **options: Any,
) -> Any:
    """As `model_class.from_pretrained(folder, **options)`, for a local folder of safetensors.

    The weights are read straight to `device`, which is also the default `device_map`.

    `tables` names embeddings that stay on disk, each with a cache of `cache_bytes`: by their paths
    in the model or the ends of those, and in a mapping with their `keys` as for open_table().
    """
    framework = Torch(device)
    path = Path(os.fsdecode(folder), options.pop("subfolder", ""))
    if not path.is_dir():
        words = "not a folder; for a model on the Hub, use huggingface_hub.snapshot_download()"
        raise FileNotFoundError(errno.ENOENT, words, str(path))
    if framework.on_device:
        if framework.device.index is None:  # transformers reads on threads of its own
            framework = Torch(framework.module.cuda.current_device())
        options.setdefault("device_map", framework.device)
    trust = options.get("trust_remote_code", False)
    config, generation = _take_config(model_class, path, options, trust)
    model_class, config = _resolve(model_class, config, trust)
    weights = _weights_of(path, config, options.pop("variant", None))
    reading, left = {"require_direct": require_direct, "verify": verify}, None
    with Files(**reading) as files:
        catalog = read_catalog(files, weights)
        if tables:
            from .torch._left_on_disk import LeftOnDisk

            left = LeftOnDisk(
                tables, model_class, config, weights, catalog, cache_bytes=cache_bytes, **reading
            )
        names = [name for name in catalog if not left or name not in left.keys]
        state = {name: _LazyTensor(files, catalog, name, framework) for name in names}
        with left.stripping() if left else contextlib.nullcontext():
            result = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    model = result[0] if options.get("output_loading_info") else result
    if left:
        left.graft(model)
    model.name_or_path = model.config.name_or_path = os.fsdecode(folder)
    if model.can_generate() and options.get("generation_config") is None:
        model.generation_config = _read_generation_config(model, path, generation)
    return result
