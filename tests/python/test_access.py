"""Saving over a checkpoint lets in nobody whom the old one kept out."""

import os
import struct

import gpunvme
import numpy as np
import pytest

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
TEAM = 2000


def acl(group):
    """Also rw for the owner and user 1000, and nothing for others."""
    entries = [(1, 6, -1), (2, 6, 1000), (4, group, -1), (16, 6, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def save_over(path):
    gpunvme.save_safetensors({"a": np.ones(9)}, path)
    found = os.getxattr(path, ACCESS) if ACCESS in os.listxattr(path) else None
    return path.stat().st_mode & 0o777, path.stat().st_gid, found


def test_the_group_and_the_acl_are_kept(folder, needs_root):
    (folder / "f").touch()
    os.chown(folder / "f", -1, TEAM)
    os.setxattr(folder / "f", ACCESS, acl(group=0))
    assert save_over(folder / "f") == (0o660, TEAM, acl(group=0))


def test_a_file_with_no_acl_gains_none_from_its_folder(folder):
    (folder / "f").touch(0o640)
    os.setxattr(folder, DEFAULT, acl(group=0))
    assert save_over(folder / "f") == (0o640, os.getegid(), None)


@pytest.mark.parametrize("has_acl", [False, True])
def test_a_group_that_cannot_be_kept_passes_no_rights_on(scratch, needs_root, monkeypatch, has_acl):
    def refuse(*_):
        raise PermissionError

    (scratch / "f").touch(0o640)
    os.chown(scratch / "f", -1, TEAM)
    if has_acl:
        os.setxattr(scratch / "f", ACCESS, acl(group=4))
    monkeypatch.setattr(os, "fchown", refuse)
    wanted = (0o660, os.getegid(), acl(group=0)) if has_acl else (0o600, os.getegid(), None)
    assert save_over(scratch / "f") == wanted
