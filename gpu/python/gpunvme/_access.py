"""Carries who may use a file over to the file that replaces it."""

import errno
import os
import stat
import struct
from pathlib import Path
from typing import NamedTuple

_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")  # after four bytes of version: a tag, permissions and an ID
_ACL_GROUP_OBJ = 4


class Access(NamedTuple):
    mode: int
    gid: int
    acl: bytes | None


def _read_acl(file: Path | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


def read_access(path: Path) -> Access | None:
    """None if there is no such file."""
    try:
        status, acl = path.stat(), _read_acl(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL
        raise OSError(code, "not a regular file", str(path))
    return Access(stat.S_IMODE(status.st_mode), status.st_gid, acl)


def _for_another_group(access: Access) -> Access:
    """Its members get no more than they had as others."""
    others = access.mode & 7
    if access.acl is None:
        return access._replace(mode=access.mode & (~0o070 | others << 3))
    entries = (
        _ACL_ENTRY.pack(tag, allowed & others if tag == _ACL_GROUP_OBJ else allowed, who)
        for tag, allowed, who in _ACL_ENTRY.iter_unpack(access.acl[4:])
    )
    return access._replace(acl=access.acl[:4] + b"".join(entries))


def grant_access(descriptor: int, access: Access) -> None:
    try:
        os.fchown(descriptor, -1, access.gid)
    except OSError:
        if os.fstat(descriptor).st_gid != access.gid:
            access = _for_another_group(access)
    if access.acl is not None:
        os.setxattr(descriptor, _ACL, access.acl)
    elif _read_acl(descriptor) is not None:  # from the folder's default
        os.removexattr(descriptor, _ACL)
    os.fchmod(descriptor, access.mode)
