"""The package's own exceptions, and the words for files that are not what they were taken for."""

import re


class FormatError(OSError, ValueError):
    """A file is not what it should be. The message names the file and the cause."""

    __module__ = "gpunvme"


class RowIndexError(OSError, IndexError):
    """An index is outside the table. Its `errno` is ERANGE."""

    __module__ = "gpunvme"


_LOOKALIKES = (
    (rb"\Z", "the file is empty"),
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)",
        "it is a Git LFS pointer, not the data; run `git lfs pull`",
    ),
    (rb"(\.\./)*(\.git)?/annex/objects/", "it is a git-annex pointer; run `git annex get`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)",
        "it is a web page, which a failed download may have left; download it again",
    ),
    (rb"\x93NUMPY", "it is a .npy file; use load_npy()"),
    (rb"PK\x03\x04", "it is a zip archive, as torch.save() and numpy.savez() write"),
    (rb"\x80[\x02-\x05]", "it is a pickle"),
    (rb"GGUF", "it is a GGUF file"),
    (rb"\x1f\x8b\x08", "it is compressed with gzip; decompress it"),
    (rb"\x28\xb5\x2f\xfd", "it is compressed with zstd; decompress it"),
    (rb"\0{16}", "it starts with zeros, as an unfinished download may"),
    (rb"(?s).{4}\0{4}\{", "it is a safetensors file; use load_safetensors()"),
)


def lookalike(head: bytes) -> str | None:
    """What a file that starts with `head` is, for one that is known not to be what was wanted."""
    return next((words for pattern, words in _LOOKALIKES if re.match(pattern, head)), None)


def brief(value: object) -> str:
    """Quotes something that came from a file, and so may be of any length."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."


def cut_off(name: object, size: int, needed: int) -> FormatError:
    return FormatError(
        f"{name}: the file is cut off: it has {size:,} bytes and needs {needed:,}; "
        "copy or download it again"
    )
