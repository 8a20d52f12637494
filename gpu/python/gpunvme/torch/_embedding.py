"""An embedding whose table stays in its files."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._file import StrPath
from .._frameworks import dtype_name
from .._npy import swap_words
from .._table import Table
from .._table_files import open_table

# An operator takes no Python object, so a table goes by a number that is never used again.
_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _new_rows(ids: torch.Tensor, table: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)


def _look_up(ids: torch.Tensor, table: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    found = _tables.get(table)
    if found is None or (found.shape[1], dtype_name(found.dtype)) != (width, dtype_name(dtype)):
        raise RuntimeError("the graph's Embedding is gone, or is another process's; trace it again")
    rows = _new_rows(ids, table, width, dtype)
    if ids.is_cuda:
        found._enqueue(ids.contiguous(), rows)
        swap_words(rows, found._swap_bytes)
    else:
        found.gather(ids, rows)
    return rows


_embedding = torch.library.custom_op(
    "gpunvme::embedding", _look_up, mutates_args=(), device_types=("cpu", "cuda")
)
_embedding.register_fake(_new_rows)


class Weight:
    """Stands for the weight of an nn.Embedding, for code that asks for its shape or dtype, indexes
    it, or passes it to F.embedding(). Anything else would read it all, and is an error."""

    device = torch.device("meta")
    requires_grad = False

    def __init__(self, embedding: "Embedding") -> None:
        self.embedding = embedding

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.like.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.embedding.table.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, key: Any) -> torch.Tensor:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if len(rest) > 1 or not all(isinstance(columns, (int, slice)) for columns in rest):
            raise TypeError("the table stays on disk, so its columns take an integer or a slice")
        rows = torch.as_tensor(self.embedding.table[first]).to(self.embedding.like)
        return rows[(..., *rest)]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.embedding or kwargs.get("max_norm") is not None:
            raise TypeError(f"the table stays on disk, so {function.__name__}() cannot have it all")
        return args[1].embedding(args[0])


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A frozen nn.Embedding whose table is a gpunvme.Table, or what open_table() opens.

    Rows come to the device of their ids. On a GPU, `forward` enqueues one kernel and never waits,
    so a bad id or an I/O error gives rows of NaN, and raises at the next call or check().
    """

    __module__ = "gpunvme.torch"
    like: torch.Tensor

    def __init__(
        self,
        table: Table | StrPath | Iterable[StrPath],
        keys: str | Iterable[str] | None = None,
        *,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(table, Table):
            table = open_table(table, keys=keys, **{"framework": "torch", **options})
        elif keys is not None or options:
            raise TypeError("the table is open already; give its options to open_table()")
        if len(table.shape) != 2:
            raise ValueError(f"an embedding has two dimensions, but the table is {table.shape}")
        stored = getattr(torch, dtype_name(table.dtype), None)
        if not isinstance(stored, torch.dtype):
            raise TypeError(f"PyTorch has no {table.dtype}; open the table with device='cpu'")
        self.table = table
        self.num_embeddings, self.embedding_dim = table.shape
        # As in nn.Embedding, it changes no row that is read. Models make their masks from it.
        self.padding_idx = None if padding_idx is None else range(len(table))[padding_idx]
        self.stored_dtype = stored
        self.register_buffer("like", torch.empty(0, dtype=stored), persistent=False)  # follows to()
        self._register()

    def _register(self) -> None:
        self.number = next(_numbers)
        _tables[self.number] = self.table

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    @property
    def weight(self) -> Weight:
        return Weight(self)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, file={self.table.file.name!r}"

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # nn.Embedding's name for the ids
        rows: torch.Tensor = _embedding(input, self.number, self.embedding_dim, self.stored_dtype)
        return rows.to(self.like.dtype)

    def check(self, wait: bool = True) -> None:
        """Raises any error that a lookup on a GPU has met. See Table.check()."""
        self.table.check(wait)
