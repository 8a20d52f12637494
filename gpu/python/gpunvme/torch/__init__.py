"""gpunvme for PyTorch. Importing this imports torch."""

from ._embedding import Embedding

__all__ = ["Embedding"]
