"""File I/O through NVMe queue pairs, into and out of host and GPU memory.

>>> weights = gpunvme.load_safetensors("model.safetensors", device="cuda")
>>> with gpunvme.open("cache.bin") as file:
...     file.readinto(tensor, offset=4096)
"""

from ._batch import Batch
from ._buffers import Pages, crc32c
from ._by_name import read_files, write_files
from ._errors import FormatError, RowIndexError
from ._file import File, device_pointer, open
from ._lib import version as __version__
from ._load import TensorInfo, list_safetensors, load_safetensors, safetensors_metadata
from ._npy import load_npy
from ._pretrained import from_pretrained
from ._save import save_safetensors
from ._scatter import Transfer, read_scatter, stream_read, stream_write, write_scatter
from ._table import Table
from ._table_files import create_table, open_npy, open_table
from ._view import View, get_include

__all__ = [
    "Batch",
    "File",
    "FormatError",
    "Pages",
    "RowIndexError",
    "Table",
    "TensorInfo",
    "Transfer",
    "View",
    "__version__",
    "crc32c",
    "create_table",
    "device_pointer",
    "from_pretrained",
    "get_include",
    "list_safetensors",
    "load_npy",
    "load_safetensors",
    "open",
    "open_npy",
    "open_table",
    "read_files",
    "read_scatter",
    "safetensors_metadata",
    "save_safetensors",
    "stream_read",
    "stream_write",
    "write_files",
    "write_scatter",
]
