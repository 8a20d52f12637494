"""Processes that act as other users, in user namespaces too, and the encoding of ACLs."""

import ctypes
import errno
import multiprocessing
import os
import struct
from pathlib import Path

from mount.support import checked, libc

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHERS = (1 << bit for bit in range(6))
CAP_FOWNER, CAP_FSETID = 3, 4
CLONE_NEWUSER = 0x10000000


def encode_acl(owner, group, others, mask=None, users=(), groups=()):
    """`users` and `groups` map IDs to permissions."""
    entries = [(OWNER, owner, -1), (OWNING_GROUP, group, -1), (OTHERS, others, -1)]
    entries += [(MASK, mask, -1)] * (mask is not None)
    entries += [(USER, bits, uid) for uid, bits in dict(users).items()]
    entries += [(GROUP, bits, gid) for gid, bits in dict(groups).items()]
    entries.sort(key=lambda entry: (entry[0], entry[2]))
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def drop_capabilities(numbers):
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    checked(libc.capget(header, sets))
    sets[0] &= ~sum(1 << number for number in numbers)
    checked(libc.capset(header, sets))


class User:
    """`user(function, *args)` gives the function's result, or the name of its errno.

    `id_map` is a line of uid_map and gid_map, for a user namespace that the IDs are then in.
    """

    def __init__(self, uid, groups=(), without=(), id_map=None):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=self._serve, args=(theirs, uid, groups, without, id_map)
        )
        self.process.start()
        theirs.close()
        if id_map:
            self.pipe.recv()
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{self.process.pid}/{name}").write_text(id_map)
            self.pipe.send(None)

    @staticmethod
    def _serve(pipe, uid, groups, without, id_map):
        if id_map:
            checked(libc.unshare(CLONE_NEWUSER))
            pipe.send(None)
            pipe.recv()
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        drop_capabilities(without)
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(function(*args))
            except OSError as error:
                pipe.send(errno.errorcode[error.errno])

    def __call__(self, function, *args):
        self.pipe.send((function, args))
        return self.pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()
        self.pipe.close()
