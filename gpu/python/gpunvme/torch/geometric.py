"""Features for PyTorch Geometric, from tables that stay in their files."""

from collections.abc import Mapping
from typing import Any

import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from .._file import StrPath
from .._indices import take_key
from .._table import Table
from .._table_files import open_table

__all__ = ["FeatureStore"]


class FeatureStore(torch_geometric.data.FeatureStore):  # type: ignore[misc]
    """Each (group_name, attr_name) is a gpunvme.Table. A graph with one type of node has the group
    None, and may name its tables by attr_name alone. A path is opened with `options`."""

    def __init__(
        self, tables: Mapping[str | tuple[Any, str], Table | StrPath] | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.tables: dict[tuple[Any, str], Table] = {}
        for name, table in (tables or {}).items():
            if not isinstance(table, Table):
                table = open_table(table, **{"framework": "torch", **options})
            self.tables[(None, name) if isinstance(name, str) else name] = table

    def _table(self, attr: TensorAttr) -> Table:
        name = attr.group_name, attr.attr_name
        if name not in self.tables:
            raise KeyError(
                f"the store has no {name}; put a table from gpunvme.create_table() there"
            )
        return self.tables[name]

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        """Adds a Table to the store, or writes rows of one that it has."""
        if isinstance(tensor, Table) and attr.index is None:
            self.tables[attr.group_name, attr.attr_name] = tensor
        else:
            self._table(attr)[... if attr.index is None else attr.index] = tensor
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """PyG's own would remove the whole table first."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: TensorAttr) -> torch.Tensor:
        return torch.as_tensor(self._table(attr)[... if attr.index is None else attr.index])

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        """The table's files stay."""
        return self.tables.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        table = self.tables.get((attr.group_name, attr.attr_name))
        if table is None or attr.index is None:
            return None if table is None else table.shape
        return *take_key(attr.index, len(table)).shape, *table.shape[1:]

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        return [TensorAttr(group, name) for group, name in self.tables]
