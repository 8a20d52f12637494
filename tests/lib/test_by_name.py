"""gnv_read_files() and gnv_write_files(), which must behave as open(2) and rename(2) would."""

import ctypes
import errno
import fcntl
import mmap
import os
import pickle
import random
import resource
import select
import signal
import stat
import struct
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from probes import BLOCK, find_block, flip_bit, held
from ssd.ssd import CLIENTS
from volume import BUILD, KIB, MIB, MOUNT, run, wait_until

LIB = ctypes.CDLL(str(BUILD / "lib/libgpunvme.so"))
LIB.gnv_last_error.restype = ctypes.c_char_p
AT_FDCWD, REQUIRE_DIRECT, SYNC = -100, 1, 8
USER, OTHER, GROUP = 1234, 1235, 4321


class Iovec(ctypes.Structure):
    _fields_ = [("base", ctypes.c_void_p), ("len", ctypes.c_size_t)]


class Object(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("iov", ctypes.POINTER(Iovec)),
        ("niov", ctypes.c_size_t),
        ("off", ctypes.c_int64),
        ("result", ctypes.c_ssize_t),
    ]


def call(function, folder, buffers, off=0, flags=0):
    """`folder` is a path or a descriptor. Each buffer goes as three parts."""
    objects = (Object * len(buffers))()
    for entry, (name, buffer) in zip(objects, buffers.items(), strict=True):
        cuts = [0, len(buffer) // 3, len(buffer) // 2, len(buffer)]
        parts = [(ctypes.addressof(buffer) + cuts[i], cuts[i + 1] - cuts[i]) for i in range(3)]
        entry.name, entry.iov, entry.niov = os.fsencode(name), (Iovec * 3)(*parts), 3
        entry.off = off
    fd = folder if isinstance(folder, int) else os.open(folder, os.O_RDONLY)
    returned = function(fd, objects, ctypes.c_size_t(len(objects)), flags)
    if fd is not folder:
        os.close(fd)
    results = [entry.result for entry in objects]
    assert returned == next((result for result in results if result < 0), 0)
    return results


def write(folder, files, **kwargs):
    buffers = {name: ctypes.create_string_buffer(data, len(data)) for name, data in files.items()}
    return call(LIB.gnv_write_files, folder, buffers, **kwargs)


def read(folder, names, room=100, **kwargs):
    buffers = {name: ctypes.create_string_buffer(room) for name in names}
    results = call(LIB.gnv_read_files, folder, buffers, **kwargs)
    return [n if n < 0 else b.raw[:n] for n, b in zip(results, buffers.values(), strict=True)]


def fork(work):
    """Gives the child's ID, and where its answer comes."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, pickle.dumps(work()))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    return pid, open(reader, "rb")


def in_child(work, uid=None, groups=()):
    def as_user():
        if uid:
            os.setgroups(groups)
            os.setgid(uid)
            os.setuid(uid)
        return work()

    pid, answer = fork(as_user)
    with answer:
        result = answer.read()
    os.waitpid(pid, 0)
    return pickle.loads(result)


@contextmanager
def descriptor(path, flags=os.O_RDONLY):
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


@pytest.fixture
def volume(make_volume):
    return make_volume().format().mount(*([] if os.geteuid() else ["allow_other"]))


@pytest.fixture(params=["volume", "local"])
def folder(request, scratch):
    path = request.getfixturevalue("volume").path if request.param == "volume" else scratch
    (path / "top").mkdir()
    return path / "top"


def round_trip(folder):
    sizes = [0, 1, BLOCK - 1, BLOCK, 64 * KIB, 64 * KIB + 1, MIB + 5]
    (folder / "a/b").mkdir(parents=True)
    names = [f"{prefix}{size} é\n" for size in sizes for prefix in ("", "a/", "a/b/../b//")]
    files = {name: random.Random(name).randbytes(sizes[i // 3]) for i, name in enumerate(names)}
    assert write(folder, files) == [len(data) for data in files.values()]
    for _ in ["unknown to the kernel", "known"]:
        assert read(folder, files, 2 * MIB) == list(files.values())
        assert read(folder, files, 5000, off=4000) == [data[4000:9000] for data in files.values()]
        assert read(folder, [names[5], "absent"], 0) == [b"", -errno.ENOENT]
        assert {name: (folder / name).read_bytes() for name in files} == files
    return True


def test_files_come_back_as_they_were_written(folder):
    round_trip(folder)


def test_files_come_back_on_every_path(path, mounted):
    assert in_child(lambda: round_trip(mounted.path))
    expected = [1] if path == "direct" else [-errno.ENOTSUP]
    assert in_child(lambda: write(mounted.path, {"f": b"x"}, flags=REQUIRE_DIRECT)) == expected


@pytest.mark.parametrize("path", ["proxy", "direct"], indirect=True)
def test_files_come_back_from_an_encrypted_volume(path, make_ssd, make_volume, scratch):
    (scratch / "key").write_text("a passphrase")
    volume = make_volume(fsck=False, devices=[make_ssd().address] if path == "direct" else None)
    size = None if path == "direct" else "256M"
    volume.format("--key-file", scratch / "key", "--kdf-memory", "8M", size=size)
    volume.mount(f"key_file={scratch / 'key'}")
    assert in_child(lambda: round_trip(volume.path))


def test_any_number_of_files_and_folders_need_few_descriptors(folder):
    files = {f"{i % 100}/{i}" if i < 300 else f"{i}": b"%d" % i for i in range(1500)}
    for i in range(100):
        (folder / str(i)).mkdir()

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        write(folder, files)
        return read(folder, files) == list(files.values())

    assert in_child(work)


def test_a_bad_object_gets_the_kernels_error_and_stops_no_other(folder):
    (folder / "dir").mkdir()
    (folder / "file").write_text("file")
    os.mkfifo(folder / "fifo")
    bad = {
        "": errno.ENOENT,
        "dir": errno.EISDIR,
        "dir/": errno.EISDIR,
        "..": errno.EISDIR,
        "absent/f": errno.ENOENT,
        "file/f": errno.ENOTDIR,
        "n" * 256: errno.ENAMETOOLONG,
        "dir/" * 1100: errno.ENAMETOOLONG,
    }
    errors = [-err for err in bad.values()]
    assert write(folder, dict.fromkeys([*bad, "n" * 255], b"x")) == [*errors, 1]
    assert read(folder, [*bad, "n" * 255, "fifo"]) == [*errors, b"x", -errno.EINVAL]
    assert read(folder, ["file", "absent", "dir"])[1] == -errno.ENOENT
    assert LIB.gnv_last_error() == b"absent: No such file or directory"
    assert write(folder, {"f": b"x"}, off=1) == read(folder, ["file"], off=-1) == [-errno.EINVAL]
    assert read(folder, ["file"], flags=SYNC) == [-errno.EINVAL]
    assert read(-1, ["file"]) == write(999, {"f": b"x"}) == [-errno.EBADF]
    assert sorted(os.listdir(folder)) == ["dir", "fifo", "file", "n" * 255]


def test_a_folder_may_be_the_current_one_or_only_a_path(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with descriptor(folder, os.O_PATH) as fd:
        assert write(fd, {"a": b"a"}) + write(AT_FDCWD, {"b": b"b"}, flags=SYNC) == [1, 1]
        assert read(AT_FDCWD, ["a", folder / "b"]) == read(fd, ["a", "b"]) == [b"a", b"b"]


def test_a_link_is_followed_to_read_and_replaced_to_write(folder):
    write(folder, {"target": b"target"})
    os.symlink("target", folder / "soft")
    os.link(folder / "target", folder / "hard")
    assert read(folder, ["soft", "hard"]) == [b"target"] * 2
    write(folder, {"soft": b"1", "hard": b"2"})
    assert read(folder, ["soft", "hard", "target"]) == [b"1", b"2", b"target"]
    assert (folder / "target").stat().st_nlink == 1


def test_the_kernels_caches_follow(folder):
    assert not (folder / "f").exists()
    before = folder.stat().st_mtime_ns
    time.sleep(0.01)
    write(folder, {"f": b"one"})
    assert folder.stat().st_mtime_ns > before
    write(folder, {"f": b"second"})
    with open(folder / "f", "rb") as old:
        assert old.read() == b"second"
        write(folder, {"f": b"the third"})
        assert ((folder / "f").read_bytes(), (folder / "f").stat().st_size) == (b"the third", 9)
        assert (os.pread(old.fileno(), 99, 0), os.fstat(old.fileno()).st_nlink) == (b"second", 0)
    assert os.listdir(folder) == ["f"]


def test_a_store_through_a_mapping_is_read(folder):
    write(folder, {"f": b"old"})
    with open(folder / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"new"
        assert read(folder, ["f"]) == [b"new"]


def test_reading_drops_no_lock(folder):
    def is_locked():
        with open(folder / "f", "r+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    write(folder, {"f": b"data"})
    os.symlink("f", folder / "link")
    with open(folder / "f", "r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert read(folder, ["f", "link"]) == [b"data"] * 2 and in_child(is_locked)
        assert read(999, [folder / "f"]) == [b"data"] and in_child(is_locked)
    assert not in_child(is_locked)


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_folder_keeps_its_lock(volume, own_mounts, has_proc):
    def is_locked(fd):
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query)
        return struct.unpack_from("h", found)[0] == fcntl.F_RDLCK

    def work():
        if not has_proc:
            libc, new_mounts, detach, recursive_private = ctypes.CDLL(None), 0x20000, 2, 0x44000
            assert not libc.unshare(new_mounts)
            assert not libc.mount(None, b"/", None, ctypes.c_ulong(recursive_private), None)
            assert not libc.umount2(b"/proc", detach)
        with descriptor(volume.path) as fd:
            fcntl.lockf(fd, fcntl.LOCK_SH)
            results = write(fd, {"f": b"x", "./g": b"y"}, flags=SYNC) + read(fd, ["f", "./g"])
            return results, is_locked(fd)

    assert in_child(work) == ([1, 1, b"x", b"y"], True)


def test_a_threads_own_user_is_the_one_that_counts(folder, needs_root):
    def work(fd):
        before = read(fd, ["link"])  # the library's own threads start as root
        ctypes.CDLL(None).setfsuid(USER)
        return before + read(fd, ["f", "link"]) + write(fd, {"f": b"x", "new": b"x"})

    write(folder, {"f": b"root's"})
    (folder / "f").chmod(0o600)
    os.symlink("f", folder / "link")
    with descriptor(folder) as fd:
        assert in_child(lambda: work(fd)) == [b"root's"] + [-errno.EACCES] * 4


@pytest.mark.parametrize("forbidden", ["writing", "creating", "reading"])
def test_a_sandbox_holds(volume, forbidden):
    libc = ctypes.CDLL(None)
    create_ruleset, restrict_self, no_new_privs, get_seccomp = 444, 446, 38, 21
    right = {"writing": 1 << 1, "reading": 1 << 2, "creating": 1 << 8}[forbidden]
    if forbidden != "writing" and libc.prctl(get_seccomp) > 0:
        pytest.skip("under a seccomp filter, the library does not look for a sandbox")
    ruleset = libc.syscall(create_ruleset, struct.pack("Q", right), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        pytest.skip("this kernel has no Landlock")

    def work():
        assert not libc.prctl(no_new_privs, *map(ctypes.c_ulong, [1, 0, 0, 0]))
        assert not libc.syscall(restrict_self, ruleset, 0)
        return write(volume.path, {"f": b"x", "new": b"x"}) + read(volume.path, ["f"])

    write(volume.path, {"f": b"old"})
    results = in_child(work)
    os.close(ruleset)
    no = -errno.EACCES
    assert results == ([1, 1, no] if forbidden == "reading" else [no, no, b"old"])


@contextmanager
def stalled_write(mounted, folder, files, results, uid=0):
    """The body runs while a child's files have their leases, and wait for the SSD."""
    ready, go = os.pipe(), os.pipe()

    def work(fd):
        keeper = ctypes.c_void_p()  # of a session whose route was proved before the stall
        LIB.gnv_open(os.fsencode(mounted / "keeper"), os.O_CREAT, 0, ctypes.byref(keeper))
        ctypes.CDLL(None).setfsuid(uid)
        os.write(ready[1], b"x")
        os.read(go[0], 1)
        return write(fd, files)

    with descriptor(folder) as fd:
        pid, answer = fork(lambda: work(fd))
    try:
        os.read(ready[0], 1)
        mounted.ssd.faulty_queues, mounted.ssd.stall = CLIENTS, 1
        os.write(go[1], b"x")
        wait_until(lambda: held(mounted.path)["leases"] >= len(files), "the leases")
        yield answer
    finally:
        mounted.ssd.stall = 0
        with answer:
            results += pickle.load(answer)
        os.waitpid(pid, 0)
        for fd in ready + go:
            os.close(fd)


def test_a_call_times_out_if_the_daemon_has_stopped_since_the_last(volume, monkeypatch):
    (volume / "dir").mkdir()
    with descriptor(volume.path) as fd, ThreadPoolExecutor() as pool:
        assert write(fd, {"dir/old": b"old"}) == [3]
        monkeypatch.setenv("GPUNVME_TIMEOUT_MS", "300")
        with volume.stopped():
            calls = [pool.submit(read, fd, ["dir/old"]), pool.submit(write, fd, {"new": b"new"})]
            assert [done.result(30) for done in calls] == [[-errno.ETIMEDOUT]] * 2
        monkeypatch.delenv("GPUNVME_TIMEOUT_MS")
        assert read(fd, ["dir/old", "new"]) == [b"old", -errno.ENOENT]


@pytest.mark.parametrize("path", ["direct"], indirect=True)
def test_a_long_list_times_out_on_a_stopped_daemon(path, mounted, monkeypatch):
    monkeypatch.setenv("GPUNVME_TIMEOUT_MS", "1000")
    files, results = {str(i): bytes(BLOCK) for i in range(1000)}, []
    with stalled_write(mounted, mounted.path, files, results) as answer:
        with mounted.stopped():
            answered = select.select([answer], [], [], 30)[0]
    assert answered and set(results) == {-errno.ETIMEDOUT}
    assert os.listdir(mounted.path) == ["keeper"]


@pytest.mark.parametrize("path", ["direct"], indirect=True)
@pytest.mark.parametrize("change", [("chmod", "755"), ("setfacl", "-m", f"u:{USER}:rx")])
def test_a_folder_that_is_closed_during_a_write_gets_no_file(path, mounted, needs_root, change):
    mounted.remount("allow_other")
    (mounted / "dir").mkdir()
    (mounted / "dir").chmod(0o777)
    results = []
    with stalled_write(mounted, mounted / "dir", {"f": bytes(BLOCK)}, results, USER):
        run(*change, mounted / "dir")
    assert results == [-errno.EACCES] and not os.listdir(mounted / "dir")


@pytest.mark.parametrize("path", ["direct"], indirect=True)
def test_a_volume_that_turns_read_only_during_a_write_gets_no_file(path, mounted, needs_root):
    (mounted / "keeper").touch()
    results = []
    with stalled_write(mounted, mounted.path, {"f": bytes(BLOCK)}, results):
        run(MOUNT, mounted.source, mounted.path, "-o", "remount,ro")
    assert results == [-errno.EROFS] and os.listdir(mounted.path) == ["keeper"]
    assert held(mounted.path)["read_only"]


def test_a_call_gives_its_leases_back_to_a_daemon_that_sleeps(volume):
    files = {str(i): bytes(BLOCK) for i in range(40)}
    for work in (write, lambda *args: read(*args, BLOCK)):
        for cpus in ({min(os.sched_getaffinity(0))}, os.sched_getaffinity(0)):
            for task in os.listdir(f"/proc/{volume.pid}/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(task), cpus)
            with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, cpus)) as one:
                assert set(one.submit(work, volume.path, files).result()) <= {BLOCK, bytes(BLOCK)}
            wait_until(lambda: not held(volume.path)["leases"], "the leases are put")


def test_a_plain_name_does_not_pass_through_the_kernel(volume):
    """It would see the file opened, and tell whoever watches."""
    libc = ctypes.CDLL(None)
    watch = libc.inotify_init1(os.O_NONBLOCK)
    in_open = 0x20
    libc.inotify_add_watch(watch, os.fsencode(volume.path), in_open)

    def work():
        no_new_privs = 38  # which is no sandbox yet
        assert not libc.prctl(no_new_privs, *map(ctypes.c_ulong, [1, 0, 0, 0]))
        return write(volume.path, {"quiet": b"x"}) + read(volume.path, ["quiet", "./quiet"])

    assert in_child(work) == [1, b"x", b"x"]
    (volume / "loud").touch()
    events = os.read(watch, 4096)
    os.close(watch)
    assert b"loud" in events and b"quiet" not in events


def facts(path):
    names = os.listxattr(path)
    info = path.stat()
    return info.st_mode, info.st_uid, info.st_gid, {name: os.getxattr(path, name) for name in names}


def test_a_new_file_is_as_open_would_make_it(folder, needs_root):
    for name, mode in {"plain": 0o777, "setgid": 0o2770, "acl": 0o777}.items():
        (folder / name).mkdir()
        os.chown(folder / name, 0, GROUP)
        (folder / name).chmod(mode)
    run("setfacl", "-d", "-m", f"u:{OTHER}:rw,o::-", folder / "acl")

    def work(fd):
        os.umask(0o027)
        for name in os.listdir(fd):
            os.close(os.open(f"{name}/opened", os.O_CREAT, 0o666, dir_fd=fd))
        return write(fd, {f"{name}/written": b"x" for name in os.listdir(fd)})

    with descriptor(folder) as fd:
        assert in_child(lambda: work(fd), USER, [GROUP]) == [1, 1, 1]
    for inner in folder.iterdir():
        assert facts(inner / "written") == facts(inner / "opened")
    assert stat.S_IMODE((folder / "plain/written").stat().st_mode) == 0o640


def test_permissions_hold(volume, needs_root):
    modes = {"public": 0o644, "private": 0o600, "group": 0o640, "denied": 0o644, "barred": 0o604}
    for name, mode in {"shut": 0o744, "sticky": 0o1777, "open": 0o777}.items():
        (volume / name).mkdir()
        (volume / name).chmod(mode)
    write(volume.path, dict.fromkeys([*modes, "shut/f", "sticky/f", "open/f"], b"root's"))
    for name, mode in modes.items():
        os.chown(volume / name, 0, GROUP)
        (volume / name).chmod(mode)
    run("setfacl", "-m", f"u:{USER}:-", volume / "denied")
    volume.remount("allow_other")
    no = -errno.EACCES
    with descriptor(volume.path) as fd:
        assert in_child(
            lambda: write(fd, dict.fromkeys(["new", "public", "sticky/f", "open/f"], b"mine")), USER
        ) == [no, no, -errno.EPERM, 4]
        got = in_child(lambda: read(fd, [*modes, "shut/f", "sticky/f"]), USER, [GROUP])
    assert got == [b"root's", no, b"root's", no, no, no, b"root's"]
    assert os.listdir(volume / "sticky") == ["f"]


def test_the_limit_on_a_files_size_holds(folder):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MIB, 64 * MIB))
        return write(folder, {"over": bytes(64 * MIB + 1), "under": b"x"})

    assert in_child(work) == [-errno.EFBIG, 1] and os.listdir(folder) == ["under"]


def test_mounts_hold(own_mounts, volume, scratch):
    (volume / "dir").mkdir()
    write(volume.path, {"file": b"hidden", "dir/file": b"hidden"})
    (scratch / "cover").mkdir()
    (scratch / "cover/file").write_text("cover")
    (scratch / "readonly").mkdir()
    points = [scratch / "readonly", volume / "file", volume / "dir"]
    try:
        run("mount", "--bind", "-o", "ro", volume.path, points[0])
        assert write(points[0], {"new": b"x", "file": b"x"}) == [-errno.EROFS] * 2
        assert read(points[0], ["file"]) == [b"hidden"]
        run("mount", "--bind", scratch / "cover/file", points[1])
        run("mount", "--bind", scratch / "cover", points[2])
        assert read(volume.path, ["file", "dir/file"]) == [b"cover"] * 2
        assert write(volume.path, {"file": b"x", "dir/new": b"x"}) == [-errno.EBUSY, 1]
    finally:
        for point in reversed(points):
            run("umount", point, check=False)
    assert sorted(os.listdir(volume.path)) == ["dir", "file"] and (scratch / "cover/new").exists()


def test_a_file_that_does_not_fit_leaves_the_old_one(make_volume):
    volume = make_volume().format(size="16M").mount()
    write(volume.path, {"f": b"old"})
    assert write(volume.path, {"f": bytes(20 * MIB), "g": b"x"}) == [-errno.ENOSPC, 1]
    assert b"f: the volume is full" in LIB.gnv_last_error() and read(volume.path, "f") == [b"old"]


def test_damage_fails_its_own_file_alone(make_volume):
    volume = make_volume(fsck=False).format().mount()
    files = {name: random.Random(name).randbytes(BLOCK) for name in "ab"}
    write(volume.path, files)
    volume.unmount()
    flip_bit(volume.members[0], find_block(volume.members[0], files["a"]))
    assert read(volume.mount().path, files, BLOCK) == [-errno.EIO, files["b"]]


@pytest.mark.parametrize("options, flags", [((), SYNC), (("sync",), 0), (("dirsync",), 0)])
def test_what_was_to_be_durable_outlasts_a_kill(make_volume, options, flags):
    volume = make_volume().format().mount("commit=600", *options)
    assert write(volume.path, {"f": b"kept"}, flags=flags) == [4]
    volume.kill()
    assert (volume.mount() / "f").read_bytes() == b"kept"


def is_whole(data):
    return len(data) == data[0] * 1000 + 1 and data.count(data[0]) == len(data)


def test_readers_and_kills_see_whole_files_and_nothing_is_left_behind(volume):
    """Only the first name is ever opened, so the daemon replaces the others itself."""
    names, rng = ["opened", "a", "b", "c"], random.Random(1)

    def rewrite(seed):
        choices = random.Random(seed)
        while True:
            n = choices.randrange(100)
            write(volume.path, dict.fromkeys(names, bytes([n]) * (n * 1000 + 1)))

    write(volume.path, dict.fromkeys(names, b"\0"))
    for turn in range(8):
        writers = [fork(lambda seed=2 * turn + i: rewrite(seed)) for i in range(2)]
        for _ in range(rng.randrange(20, 60)):
            assert all(map(is_whole, read(volume.path, names, 100 * KIB)))
            assert is_whole((volume / "opened").read_bytes())
        for pid, answer in writers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            answer.close()
    wait_until(lambda: sorted(os.listdir(volume.path)) == sorted(names), "parked files to go")
    assert read(volume.path, names, 100 * KIB) == [(volume / name).read_bytes() for name in names]


def test_the_kernel_agrees_with_the_daemon_after_races_on_names(volume):
    """One call installs all the names, and the opener comes the other way, so they meet."""
    for turn in range(10):
        names = [f"{turn}.{i}" for i in range(150)]
        assert not any((volume / name).exists() for name in names)
        pid, answer = fork(lambda names=names: write(volume.path, dict.fromkeys(names, b"x")))
        wait_until((volume / names[0]).exists, "the first name")
        for name in reversed(names):
            os.close(os.open(volume / name, os.O_CREAT))
        with answer:
            assert pickle.load(answer) == [1] * len(names)
        os.waitpid(pid, 0)
        assert [(volume / name).read_bytes() for name in names] == [b"x"] * len(names)


@pytest.mark.parametrize("path", ["direct"], indirect=True)
def test_queues_outlast_the_last_file_for_a_moment_and_keep_no_mount_busy(path, mounted):
    def work():
        start = time.monotonic()
        write(mounted.path, {"f": bytes(BLOCK)})
        assert held(mounted.path)["queues"] or time.monotonic() - start > 0.9
        wait_until(lambda: not held(mounted.path)["queues"], "the queues to go")
        assert read(mounted.path, ["f"], 1) == [b"\0"]
        return run("fusermount3", "-u", mounted.path).returncode

    assert in_child(work) == 0
    mounted.wait()
