"""ACLs, setuid and setgid. The same calls by the same users must do as they do on ext4."""

import contextlib
import errno
import itertools
import mmap
import os
import random
import stat
from collections import Counter

import pytest
from mount.support import (
    KEEP_SIZE,
    PUNCH_HOLE,
    fails_with,
    fallocate,
    loop_device,
    now_and_after_remount,
    opened,
)
from mount.users import ACCESS, CAP_FOWNER, CAP_FSETID, DEFAULT, User, encode_acl
from volume import MIB, run

ALICE, BOB, CAROL, TEAM = 1000, 1001, 1002, 2000
USERS = {
    "root": {"uid": 0},
    "root without CAP_FSETID": {"uid": 0, "without": [CAP_FSETID]},
    "root without CAP_FOWNER": {"uid": 0, "without": [CAP_FSETID, CAP_FOWNER]},
    "alice": {"uid": ALICE, "groups": [TEAM]},
    "bob": {"uid": BOB, "groups": [7, TEAM]},
    "carol": {"uid": CAROL},
    "a container's root, who is alice": {"uid": 0, "id_map": f"0 {ALICE} 3"},
    "a container's root, who is root": {"uid": 0, "id_map": "0 0 1001"},
    "a container's user, who is bob": {"uid": 1, "id_map": f"0 {ALICE} 3"},
}
SEEDS = int(os.environ.get("GPUNVME_TEST_SEEDS", "2"))


@pytest.fixture
def users(needs_root):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(User(**how)) for name, how in USERS.items()}


@pytest.fixture
def shared(make_volume, needs_root):
    volume = make_volume().format().mount("allow_other")
    volume.path.chmod(0o777)
    return volume


@pytest.fixture
def ext4(scratch, needs_root):
    folder = scratch / "ext4"
    folder.mkdir()
    with loop_device(scratch / "ext4.img", 64 * MIB) as device:
        run("mkfs.ext4", "-q", "-b4096", device)
        run("mount", device, folder)
        try:
            (folder / "lost+found").rmdir()
            folder.chmod(0o777)
            yield folder
        finally:
            run("umount", folder)


def write(path, flags=0):
    with opened(path, os.O_WRONLY | flags) as fd, mmap.mmap(-1, 4096) as aligned:
        os.write(fd, aligned)


def write_direct(path):
    write(path, os.O_DIRECT)


def truncate(path):
    os.truncate(path, 5000)


def ftruncate(path):
    with opened(path, os.O_WRONLY) as fd:
        os.ftruncate(fd, 100)


def open_truncating(path):
    os.close(os.open(path, os.O_WRONLY | os.O_TRUNC))


def allocate(path, mode=0):
    with opened(path, os.O_WRONLY) as fd:
        fallocate(fd, mode, 0, 8192)


def punch(path):
    allocate(path, PUNCH_HOLE | KEEP_SIZE)


def copy_range(path):
    with opened(path, os.O_RDWR) as fd:
        os.copy_file_range(fd, fd, 10, 0, 4096)


def touch(path):
    os.utime(path)


def read(path):
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def rights(path):
    return [os.access(path, right, effective_ids=True) for right in range(1, 8)]


def acls(path):
    return {name: os.getxattr(path, name).hex() for name in os.listxattr(path)}


def make(path, kind, mode, umask):
    os.umask(umask)
    if kind == "file":
        with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode):
            pass
    elif kind == "folder":
        os.mkdir(path, mode)
    elif kind == "link":
        os.symlink("nowhere", path)
    elif kind == "unnamed":
        with opened(path.parent, os.O_WRONLY | os.O_TMPFILE, mode) as fd:
            return oct(os.fstat(fd).st_mode), os.fstat(fd).st_gid, acls(fd)
    else:
        os.mknod(path, stat.S_IFSOCK | mode)


def facts(path):
    if not os.path.lexists(path):
        return None
    info = path.lstat()
    names = os.listxattr(path, follow_symlinks=False)
    return oct(info.st_mode), info.st_uid, info.st_gid, names and acls(path)


def tree(root):
    return {str(path.relative_to(root)): facts(path) for path in root.rglob("*")}


WRITES = [write, write_direct, truncate, ftruncate, open_truncating, allocate, punch, copy_range]


def random_acl(rng, ids):
    def named():
        return {id: rng.randrange(8) for id in rng.sample(ids, rng.randrange(3))}

    base = [rng.choice([7, 7, 6, rng.randrange(8)]) for _ in range(4)]
    if rng.random() < 0.25:
        return encode_acl(*base[:3])
    return encode_acl(*base, users=named(), groups=named())


def random_call(rng, name, kinds, paths):
    """A function, a relative path and more arguments."""
    ids = [0, 1, 2, 1000] if "container" in name else [0, ALICE, BOB, CAROL, TEAM]
    mode = rng.randrange(0o10000) | rng.choice([0, 0o666, 0o777])
    path = rng.choice(paths)
    if len(paths) < 10 or rng.random() < 0.15:
        folder = rng.choice([path for path in paths if path.endswith((".", "folder"))])
        kind, umask = rng.choice(kinds), rng.choice([0, 0o22, 0o77, rng.randrange(0o1000)])
        return make, f"{folder}/{rng.randrange(10**6)}{kind}", kind, mode, umask
    path = rng.choice(paths[1:])
    calls = [
        (os.chmod, path, mode),
        (os.chown, path, rng.choice([-1, *ids]), rng.choice(ids)),
        (os.setxattr, path, rng.choice([ACCESS, DEFAULT]), random_acl(rng, ids)),
        (os.setxattr, path, ACCESS, random_acl(rng, ids)),
        (rng.choice([read, rights, acls, touch]), path),
        (os.removexattr, path, rng.choice([ACCESS, DEFAULT]))
        if rng.random() < 0.3
        else (rights, path),
    ]
    if path.endswith("file"):
        calls += [(rng.choice(WRITES), path)] * 3
    elif path.endswith("folder"):
        calls += [(os.setxattr, path, DEFAULT, random_acl(rng, ids))] * 4
    return rng.choice(calls)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls_by_many_users_do_as_on_ext4(users, shared, ext4, seed):
    rng, paths, outcomes = random.Random(seed), ["."], Counter()
    kinds = ["file", "file", "folder", "folder", "link", "socket"]
    if (
        users["root"](make, shared / "probe", "unnamed", 0o600, 0) != "ENOTSUP"
    ):  # needs libfuse 3.17
        kinds.append("unnamed")
    for step in range(1200):
        name = rng.choice(list(users))
        function, path, *args = random_call(rng, name, kinds, paths)
        before = facts(ext4 / path)
        wanted, got = (
            (users[name](function, root / path, *args), facts(root / path))
            for root in (ext4, shared.path)
        )
        assert got == wanted, f"step {step}: {name}: {function.__name__}{path, *args} on {before}"
        outcomes[str(got[0])] += 1
        if got[1] and not before:
            paths.append(path)
            outcomes["inherited"] += bool(got[1][3])
    assert all(outcomes[outcome] for outcome in ("None", "EACCES", "EPERM", "inherited"))
    assert tree(shared.remount().path) == tree(ext4)


def chown_to_nobody_new(path):
    os.chown(path, -1, -1)


def chown_to_own_group(path):
    os.chown(path, -1, os.getegid())


def set_acl(path):
    os.setxattr(path, ACCESS, encode_acl(6, 6, 6, mask=6))


def set_plain_acl(path):
    os.setxattr(path, ACCESS, encode_acl(6, 6, 6))


def test_every_change_clears_setuid_and_setgid_as_on_ext4(users, shared, ext4):
    changes = [*WRITES, chown_to_nobody_new, chown_to_own_group, set_acl, set_plain_acl, touch]
    owners = [(ALICE, TEAM), (ALICE, CAROL), (0, 0)]
    cases = itertools.product(users, changes, [0o6666, 0o2666, 0o6776], owners)
    cases = {
        f"{name}, {change.__name__}, {mode:o}, {owner}": (name, change, mode, owner)
        for name, change, mode, owner in cases
    }
    for root, (label, (_, _, mode, owner)) in itertools.product([ext4, shared], cases.items()):
        (root / label).write_bytes(bytes(4096))
        os.chown(root / label, *owner)
        (root / label).chmod(mode)
    shared.remount()
    for label, (name, change, _, _) in cases.items():
        wanted, got = (
            (users[name](change, root / label), facts(root / label)) for root in (ext4, shared)
        )
        assert got == wanted, label
    assert tree(shared.remount().path) == tree(ext4)
    assert facts(shared / f"carol, write, 6666, {ALICE, TEAM}")[0] == "0o100666"
    assert facts(shared / f"bob, write, 6666, {ALICE, TEAM}")[0] == "0o102666"


def test_mv_keeps_an_acl_and_it_is_enforced(users, shared, scratch):
    acl = encode_acl(6, 0, 0, mask=6, users={CAROL: 6})
    (scratch / "secret").write_text("for carol")
    os.chown(scratch / "secret", ALICE, TEAM)
    os.setxattr(scratch / "secret", ACCESS, acl)
    assert run("mv", scratch / "secret", shared.path).stderr == ""
    for _ in now_and_after_remount(shared):
        assert os.getxattr(shared / "secret", ACCESS) == acl
        assert users["bob"](read, shared / "secret") == "EACCES"
        assert users["carol"](write, shared / "secret") is None
    (shared / "secret").chmod(0o640)
    assert users["carol"](write, shared / "secret") == "EACCES"
    assert users["carol"](read, shared / "secret") is None


def test_the_largest_acl_is_inherited(volume):
    def of_size(count):
        return encode_acl(7, 5, 0, mask=7, users=dict.fromkeys(range(count - 4), 5))

    with fails_with(errno.E2BIG):
        os.setxattr(volume.path, DEFAULT, of_size(512))
    os.setxattr(volume.path, DEFAULT, of_size(511))
    (volume / "folder").mkdir()
    for _ in now_and_after_remount(volume):
        assert acls(volume / "folder") == dict.fromkeys([ACCESS, DEFAULT], of_size(511).hex())


def test_a_containers_root_sees_no_trusted_attribute(users, shared):
    os.setxattr(shared.path, "trusted.a", b"1")
    assert users["root"](os.listxattr, shared.path) == ["trusted.a"]
    assert users["a container's root, who is root"](os.listxattr, shared.path) == []


def create_and_read(count):
    os.umask(0o22)
    for name in map(str, range(count)):
        with opened(name) as fd:
            os.write(fd, b"x")
        read(name)


def read_all_twice(count):
    for name in 2 * list(map(str, range(count))):
        read(name)


def test_acls_cost_an_owner_no_request_and_others_one_a_file(shared):
    """Paths are relative, since Linux may never cache the ACL of a FUSE mount's root."""

    def lookups_by(uid, function):
        with User(uid) as user:
            assert user(os.chdir, shared / "alice") is None
            start = len(shared.log)
            assert user(function, 50) is None
        return shared.log[start:].count("opcode: GETXATTR")

    (shared / "alice").mkdir()
    os.chown(shared / "alice", ALICE, ALICE)
    shared.remount("allow_other", "debug")
    assert lookups_by(ALICE, create_and_read) <= 50  # a write asks for security.capability
    assert lookups_by(BOB, read_all_twice) == 50
