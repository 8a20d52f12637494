"""The store for KV caches."""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import pickle
import random
import shutil
import signal
import sqlite3
import stat
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gpunvme
import numpy as np
import pytest
from gpunvme.kv import Store
from gpunvme.kv._index import Index, Rows
from lib import probes
from samples import pattern, python
from test_device import Allocation, context, cuda_array  # noqa: F401
from volume import KIB, MIB, as_stored, wait_until

SIZE = 60 * KIB - 16  # so that a file takes 60 KiB, with a seal or without
ROOM = 60 * KIB


def content(key, nbytes=SIZE):
    return pattern(nbytes, key)


def put(store, *keys, nbytes=SIZE, replace=True):
    return store.put(keys, [content(key, nbytes) for key in keys], replace=replace)


def present(store, keys, nbytes=SIZE):
    """The keys that are hits, each of which must be right."""
    buffers = [bytearray(nbytes) for _ in keys]
    hits = [
        (k, b) for k, b, hit in zip(keys, buffers, store.get(keys, buffers), strict=True) if hit
    ]
    assert all(buffer == content(key, nbytes) for key, buffer in hits)
    return [key for key, _ in hits]


def path_of(folder, key):
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()}.kv"


def bytes_in(folder, drafts=True):
    """Of every file but the index."""
    files = [*folder.iterdir(), *(folder.glob(".gpunvme/drafts/*") if drafts else ())]
    return sum(path.stat().st_size for path in files if path.is_file())


@contextlib.contextmanager
def child(work):
    """Runs `work` in a forked process, which is killed afterwards. Gives a function that waits."""
    pid = os.fork()
    if not pid:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    try:
        yield lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status
    finally:
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)


def test_an_object_is_a_file_and_comes_back_into_other_pages(folder):
    pools = [np.frombuffer(pattern(40_000, i), "u1").reshape(8, 5000) for i in range(2)]
    targets, memory = [np.zeros((8, 5000), "u1") for _ in pools], Allocation(30_000)
    want = b"".join(pool[[6, 1, 3]].tobytes() for pool in pools)
    with Store(folder / "new/kv", "1MB") as store:
        assert store.put(["a", "none"], [gpunvme.Pages(*pools)[[6, 1, 3]], b""]) == [True, True]
    assert path_of(folder / "new/kv", "a").read_bytes()[:30_000] == want
    with pickle.loads(pickle.dumps(store)) as store:
        buffers = [gpunvme.Pages(*targets)[[0, 7, 2]], bytearray(5), cuda_array(memory), []]
        assert store.get(["a", "b", b"a", "none"], buffers) == [True, False, True, True]
        assert b"".join(pool[[0, 7, 2]].tobytes() for pool in targets) == memory.fetch() == want
        assert store.put(["c"], [cuda_array(memory)]) and store.get(
            ["c"], [got := bytearray(30_000)]
        )
        assert got == want
        assert store.sizes(["a", "b", "none"]) == [30_000, None, 0]
        assert store.delete(["a", "b"]) == [True, False]
        assert store.contains(["a", "c"]) == [False, True]
        counts = {"hits": 4, "misses": 1, "damaged": 0, "stored": 1, "refused": 0, "evicted": 0}
        assert store.stats() == {"objects": 2, "bytes": 36 * KIB, **counts}


def test_any_text_is_a_key_and_no_other_file_is_touched(scratch):
    keys = [
        "",
        ".",
        "../x",
        "/etc/x",
        "a\0b",
        "a",
        "A",
        "é",
        "e\u0301",
        "\ud800",
        "x" * 9999,
        "'; --",
    ]
    (scratch / "kv").mkdir()
    (scratch / "kv/notes.kv").write_text("mine")
    with Store(scratch / "kv", MIB) as store:
        assert all(store.put(keys, [bytes([i]) for i in range(len(keys))]))
        buffers = np.zeros((len(keys), 1), "u1")
        assert all(store.get(keys, list(buffers))) and buffers.ravel().tolist() == [
            *range(len(keys))
        ]
    Store(scratch / "kv", 0).close()
    assert sorted(path.name for path in scratch.glob("*/*")) == [".gpunvme", "notes.kv"]
    assert os.listdir(scratch) == ["kv"]


def test_bad_arguments_are_named_and_lose_nothing(folder):
    with pytest.raises(ValueError, match="max_bytes is 'much'"):
        Store(folder / "kv", "much")
    with Store(folder / "kv", MIB) as store:
        put(store, "a")
        for nbytes in (SIZE - 1, SIZE + 1, SIZE + 16, 0):
            with pytest.raises(ValueError, match=f"has {SIZE:,} bytes, but .* {nbytes:,}"):
                store.get(["a"], [bytearray(nbytes)])
        with pytest.raises(ValueError, match="2 keys"):
            store.put(["a", "b"], [b"x"])
        with pytest.raises(TypeError, match="a list"):
            store.contains("abc")
        with pytest.raises(TypeError, match="str or bytes"):
            store.contains([7])
        with pytest.raises(TypeError, match="read-only"):
            store.get(["a"], [bytes(SIZE)])
        assert present(store, ["a"]) == ["a"]
    with pytest.raises(ValueError, match="closed"):
        store.contains(["a"])


def test_the_least_recently_used_goes_first_whoever_used_it(folder):
    with Store(folder / "kv", 4 * ROOM) as store:
        for key in "abcd":
            put(store, key)
        with child(lambda: present(store, ["a"]) and store.close()) as wait:
            wait()
        present(store, ["b"])
        put(store, "e")
        assert store.contains(list("abcde")) == [True, True, False, True, True]
    with Store(folder / "kv", 2 * ROOM) as store:
        assert present(store, list("abcde")) == ["b", "e"]
        assert store.stats()["evicted"] == 2


def test_a_use_reaches_other_handles_while_its_own_is_idle(scratch):
    with Store(scratch, 2 * ROOM) as idle, Store(scratch, 2 * ROOM) as busy:
        put(busy, "b", "a")
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            present(idle, ["a"])
        present(idle, ["a"])
        wait_until(lambda: not idle._folder._uses, "the use is recorded")
        put(busy, "c")
        assert present(busy, list("abc")) == ["a", "c"]


def test_the_start_of_a_list_outlasts_its_end(scratch, monkeypatch):
    monkeypatch.setattr(gpunvme.kv._store, "_AT_ONCE", 2)
    with Store(scratch, 3 * ROOM) as store:
        assert put(store, *"abcde") == [True, True, True, False, False]
        put(store, "f")
        assert present(store, list("abcdef")) == ["a", "b", "f"]
        assert store.put(["a"], [bytes(MIB)]) == [False]
        assert present(store, list("abf")) == ["b", "f"], "neither stale, nor evicted in vain"


def test_a_replaced_object_counts_for_its_new_size(folder):
    with Store(folder / "kv", MIB) as store:
        for nbytes, charged in [(9000, 12 * KIB), (10, 4 * KIB), (20_000, 20 * KIB)]:
            put(store, "a", nbytes=nbytes)
            assert present(store, ["a"], nbytes) and store.stats()["bytes"] == charged
        assert store.put(["a", "b"], [b"x", b"y"], replace=False) == [True, True]
        assert store.sizes(["a", "b"]) == [20_000, 1]


def test_a_pin_holds_against_every_process_and_ends_with_its_own(folder):
    with Store(folder / "kv", 2 * ROOM) as store:
        put(store, "a", "b")
        assert store.pin(["b", "b", "c"]) == [True, True, False]
        store.unpin(["b"])
        reader, writer = os.pipe()

        def pin_and_stay():
            assert put(store, "c") == store.pin(["c"]) == [True]
            os.write(writer, b"!")
            time.sleep(100)

        with child(pin_and_stay):
            os.close(writer)
            assert os.read(reader, 1)
            assert put(store, "d") == [False] and present(store, list("abcd")) == ["b", "c"]
        os.close(reader)
        assert put(store, "d") == [True] and present(store, list("abcd")) == ["b", "d"]


@pytest.mark.parametrize("same_handle", [True, False])
def test_an_object_that_is_being_evicted_cannot_be_pinned(scratch, monkeypatch, same_handle):
    with Store(scratch, ROOM) as store, Store(scratch, ROOM) as other, ThreadPoolExecutor(1) as one:
        put(store, "a")
        pins, unlink = [], store._folder._unlink

        def pin_and_unlink(name):
            pins.append(one.submit((store if same_handle else other).pin, ["a"]))
            time.sleep(0.1)
            return unlink(name)

        monkeypatch.setattr(store._folder, "_unlink", pin_and_unlink)
        assert put(store, "b") == [True] and pins[0].result() == [False]


def test_pins_are_spread_since_the_kernel_searches_a_files_locks(scratch):
    keys = [str(i) for i in range(640)]
    with Store(scratch, "1GB") as store:
        assert all(store.put(keys, [b""] * len(keys))) and all(store.pin(keys))
        infos = filter(Path.exists, Path("/proc/self/fdinfo").iterdir())
        counts = [path.read_text().count("OFDLCK") for path in infos]
        assert sum(counts) == len(keys) and max(counts) < 30


def test_the_umask_decides_who_may_share_the_folder(folder, its_volume):
    before = os.umask(0o002)
    try:
        with Store(folder / "kv", MIB) as store:
            put(store, "a")
            modes = {p.name: p.stat().st_mode for p in (folder / "kv").rglob("*")}
    finally:
        os.umask(before)
    assert ("index-wal" if its_volume else "index-journal") in modes
    assert all(mode & stat.S_IWGRP for mode in modes.values())


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(gpunvme.kv._crew, "_LEAST_PART_BYTES", 10_000)


def test_threads_share_a_large_call(folder, small_parts, monkeypatch):
    threads, move = set(), gpunvme.kv._store.move
    noted = lambda *args: threads.add(threading.get_ident()) or move(*args)  # noqa: E731
    monkeypatch.setattr(gpunvme.kv._store, "move", noted)
    sizes = dict(zip("abcdefg", [0, 90_000, 1, 5000, 70_000, 30_000, 0], strict=True))
    want, memory = [content(*pair) for pair in sizes.items()], Allocation(30_000)
    with Store(folder / "kv", MIB) as store:
        for _ in range(2):
            assert all(store.put(sizes, want)) and len(threads) > 1
        os.truncate(path_of(folder / "kv", "e"), 5)
        store.delete(["c"])
        buffers = [cuda_array(memory) if k == "f" else bytearray(n) for k, n in sizes.items()]
        assert store.get(sizes, buffers) == [True, True, False, True, False, True, True]
        assert [buffers[1], buffers[3], memory.fetch()] == want[1::2]
        assert store.put(["b", "h"], [want[1], buffers[5]]) == [True, True]
        assert store.get(["h"], [got := bytearray(30_000)]) == [True] and got == want[5]
        assert store.stats()["damaged"] == 1
        kept = store._folder  # as by a cycle, until the next collection
    others = threads - {threading.get_ident()}
    wait_until(lambda: not others & {t.ident for t in threading.enumerate()}, "the threads end")
    del kept


def test_many_callers_share_the_queues_of_striped_ssds(make_ssd, make_volume, small_parts):
    volume = make_volume(devices=[make_ssd().address for _ in range(2)])
    volume.format("--stripe", "64K", size=None).mount()
    with Store(volume / "kv", 20 * ROOM) as store, ThreadPoolExecutor(4) as threads:
        assert store.path_name == "direct"
        list(threads.map(churn, [store] * 4, range(4), [4] * 4))
    assert_sound(volume / "kv", 20 * ROOM)


def test_an_interrupted_call_waits_until_its_buffers_are_out_of_use(small_parts):
    ended, begun = [], threading.Event()

    def work(run):
        if not run.start:
            begun.wait()
            raise KeyboardInterrupt
        begun.set()
        time.sleep(0.1)
        ended.append(run)

    with pytest.raises(KeyboardInterrupt):
        gpunvme.kv._crew.Crew().share(work, [SIZE, SIZE])
    assert ended


def interrupt(work, nsteps):
    """A signal's handler can run at a Python function's start, and after a call to C. This raises
    KeyboardInterrupt after `nsteps` such places in `work`, and returns it; or None if it ends."""
    error = KeyboardInterrupt()

    def count(frame, event, arg):
        nonlocal nsteps
        nsteps -= event in ("call", "c_return")
        if nsteps < 0:
            raise error

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(count)
        work()
        sys.setprofile(None)
    return error if nsteps < 0 else None


def test_an_interrupt_anywhere_in_a_put_blocks_nobody(scratch):
    """A traceback keeps every generator that the call had begun, and so any lock of theirs."""

    def work():
        keys, other, one = map(str, itertools.count()), Store(scratch, 4096), ThreadPoolExecutor(1)
        nfds = len(os.listdir("/proc/self/fd"))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for nsteps in itertools.count():
            signal.alarm(60)
            other.put([victim := next(keys)], [b""])
            with Store(scratch, 4096) as store:
                error = interrupt(functools.partial(store.put, [next(keys)], [b""]), nsteps)
                for each in (store, other):
                    one.submit(each.stats).result()
                    one.submit(each.pin, [victim]).result()
                    each.unpin([victim])
            if not error:
                assert nsteps > 100 and other.contains([victim]) == [False]
                return
            error.__traceback__ = None
            assert len(os.listdir("/proc/self/fd")) < nfds + 10, "the folder is closed"

    with child(work) as wait:
        assert wait() == 0
    Store(scratch, 0).close()
    assert bytes_in(scratch) == 0


def test_work_that_got_no_thread_is_never_done_after_its_call(small_parts, monkeypatch):
    """As under a container's limit on processes."""
    crew, runs = gpunvme.kv._crew.Crew(), []

    def work(run):
        runs.append(run.start)
        return [run.start]

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
        assert crew.share(work, [SIZE, SIZE]) == [0, 1] and crew._threads._work_queue.empty()
    assert crew.share(lambda run: [run.start], [SIZE, SIZE]) == [0, 1]
    crew._threads.shutdown()
    assert runs == [0, 1]


def test_a_draft_is_swept_although_its_folder_was_long_empty(folder):
    with Store(folder / "kv", MIB) as store:
        time.sleep(0.05)
        put(store, "a")
        with mock.patch.object(os, "listdir", None):
            put(store, "b")
        draft = folder / "kv/.gpunvme/drafts/job.0"
        with store._folder.pins.holding([".gpunvme/drafts/job"]):
            gpunvme.write_files(draft.parent, {draft.name: b"x"})
            time.sleep(0.05)
            assert put(store, "c") and draft.exists()
        assert put(store, "d") and not draft.exists()


def test_a_large_put_works_while_python_exits(scratch):
    program = """import atexit, sys, gpunvme.kv
store = gpunvme.kv.Store(sys.argv[1], "1GB")
atexit.register(lambda: print(store.put(["a", "b"], [bytes(16 << 20)] * 2)))"""
    assert python(program, scratch) == "[True, True]\n"


def churn(store, seed, nrounds=10**9):
    rng = random.Random(seed)
    for _ in range(nrounds):
        put(store, *(str(rng.randrange(60)) for _ in range(4)), replace=rng.random() < 0.5)
        present(store, [str(rng.randrange(60)) for _ in range(4)])
    assert store.stats()["damaged"] == 0


def assert_sound(folder, max_bytes):
    """Every file is whole, and has its row, since a bound of 0 then leaves none."""
    assert bytes_in(folder, drafts=False) <= max_bytes
    with Store(folder, max_bytes) as store:
        assert bytes_in(folder) <= max_bytes
        keys = [str(i) for i in range(60)]
        assert len(present(store, keys)) == len(list(folder.glob("*.kv")))
        assert store.stats()["damaged"] == 0
        churn(store, 0, 3)
    with Store(folder, 0) as store:
        assert store.stats()["bytes"] == bytes_in(folder) == 0


def test_threads_and_processes_share_the_bound_and_may_be_killed(folder, small_parts):
    with Store(folder / "kv", 20 * ROOM) as store:
        for seed in range(0, 12, 4):
            with contextlib.ExitStack() as children, ThreadPoolExecutor(2) as threads:
                for i in (2, 3):
                    children.enter_context(child(lambda: churn(store, seed + i)))  # noqa: B023
                list(threads.map(churn, [store] * 2, [seed, seed + 1], [8] * 2))
            assert bytes_in(folder / "kv", drafts=False) <= 20 * ROOM
            (folder / "kv/.gpunvme/drafts/of-a-dead-process.0").write_bytes(bytes(MIB))
            assert put(store, "0") == [True] and bytes_in(folder / "kv") <= 20 * ROOM
    assert_sound(folder / "kv", 20 * ROOM)


def test_a_kill_of_the_daemon_leaves_each_object_whole_or_absent(volume):
    folder = volume / "kv"
    with Store(folder, 20 * ROOM) as store, ThreadPoolExecutor(2) as threads:
        for seed in range(3):
            churn(store, seed, 2)
            workers = [threads.submit(churn, store, 10 * seed + i) for i in (1, 2)]
            for _ in range(5):
                os.fsync(fd := os.open(folder, os.O_RDONLY))  # a commit at any point of theirs
                os.close(fd)
            volume.kill()
            assert all(isinstance(worker.exception(), OSError) for worker in workers)
            with pytest.raises(OSError, match="not mounted"):
                put(store, "1")
            assert not os.listdir(volume.path)
            volume.mount()
            assert 0 < bytes_in(folder, drafts=False) <= 20 * ROOM
    assert_sound(folder, 20 * ROOM)


def flip_on_disk(volume, path):
    """In the file's second block, beneath its file system if that is a volume."""
    if not volume:
        return probes.flip_bit(path, 4096)
    image = volume.members[0]
    block = as_stored(image, path.stat().st_ino, path.read_bytes(), 4096)
    volume.unmount()
    with open(image, "rb") as file:  # freed blocks may hold the same bytes
        places = [
            4096 * i for i, each in enumerate(iter(lambda: file.read(4096), b"")) if each == block
        ]
    for place in places or pytest.fail("the block is not in the image"):
        probes.flip_bit(image, place)
    volume.mount()


@pytest.fixture
def its_volume(request, folder):
    on_volume = request.node.callspec.params["folder"] == "proxy"
    return request.getfixturevalue("volume") if on_volume else None


@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "lengthen"])
def test_a_damaged_object_is_a_counted_miss_and_is_stored_again(folder, its_volume, harm, caplog):
    with Store(folder / "kv", MIB) as store:
        put(store, *"abc")
    path = path_of(folder / "kv", "b")
    if harm == "flip":
        flip_on_disk(its_volume, path)
    else:
        os.truncate(path, {"cut": 8192, "empty": 0, "lengthen": MIB}[harm])
    with Store(folder / "kv", MIB) as store:
        assert present(store, list("abc")) == ["a", "c"]
        assert store.stats().items() >= {"damaged": 1, "misses": 1, "hits": 2, "objects": 2}.items()
        assert path.name in caplog.text
        assert store.put(["b"], [content("b")], replace=False) and present(store, ["b"])


def test_without_a_volume_another_keys_file_is_damage_too(scratch):
    with Store(scratch, MIB) as store:
        put(store, "a", "b")
        shutil.copy(path_of(scratch, "a"), path_of(scratch, "b"))
        assert present(store, ["a", "b"]) == ["a"]


def test_a_volume_reached_through_its_mount_holds_the_same_objects(volume, monkeypatch):
    with Store(volume / "kv", MIB) as store:
        put(store, "a")
    flip_on_disk(volume, path_of(volume / "kv", "a"))
    with Store(volume / "kv", MIB) as store:
        put(store, "b")
    monkeypatch.setenv("GPUNVME_PATH", "local")
    with Store(volume / "kv", MIB) as store:
        assert store.path_name == "local" and present(store, ["a", "b"]) == ["b"]
        assert store.stats()["damaged"] == 1


@pytest.mark.parametrize("harm", ["delete", "overwrite", "flip"])
def test_an_index_that_is_lost_is_made_again(folder, its_volume, harm):
    with Store(folder / "kv", 20 * ROOM) as store:
        churn(store, 1, 8)
    index = folder / "kv/.gpunvme/index"
    if harm == "delete":
        index.unlink()
    elif harm == "flip" and its_volume:
        flip_on_disk(its_volume, index)
    else:
        index.write_bytes(index.read_bytes()[:4096] + pattern(12_288))
    with Store(folder / "kv", 20 * ROOM) as store:
        assert put(store, "0") == [True] and store.stats()["objects"] == 20
    assert_sound(folder / "kv", 20 * ROOM)


@pytest.mark.parametrize("same_handle", [True, False])
def test_a_put_that_outlives_its_index_gets_rows_in_the_next(folder, monkeypatch, same_handle):
    write = gpunvme.kv._store._write
    with Store(folder / "kv", MIB) as store, Store(folder / "kv", MIB) as other:

        def write_late(*args):
            for path in (folder / "kv/.gpunvme").glob("index*"):
                path.unlink()
            assert (store if same_handle else other).stats()["objects"] == 0
            return write(*args)

        monkeypatch.setattr(gpunvme.kv._store, "_write", write_late)
        assert put(store, "a", "b") == [True, True] and other.stats()["objects"] == 2


@pytest.mark.parametrize("files", ["index", "index-*"])
@pytest.mark.parametrize("step", ["connecting", "in a transaction", "idle"])
def test_the_index_may_be_deleted_at_any_step(folder, monkeypatch, files, step):
    paths = []

    def delete():
        paths.extend((folder / "kv/.gpunvme").glob(files))
        for path in paths:
            path.unlink()
        monkeypatch.undo()

    with Store(folder / "kv", 20 * ROOM) as store:
        churn(store, 0, 3)
        if step == "connecting":
            with child(lambda: None) as wait:  # a fork ends the connection
                wait()
        if step == "idle":
            delete()
        else:
            owner, name = (Index, "_complete") if step == "connecting" else (Rows, "totals")
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *args: (real(*args), delete())[0])
        churn(store, 1, 1)
        assert paths
        program = "import sys, gpunvme.kv; gpunvme.kv.Store(*sys.argv[1:]).put(['new'], [b''])"
        python(program, store.path, "1GB")
        assert store.stats()["objects"] == len(list(store.path.glob("*.kv")))


def failing_first(errors, function):
    """It takes each error from the list as it raises it."""

    def call(*args, **kwargs):
        if errors:
            raise errors.pop()
        return function(*args, **kwargs)

    return call


def test_an_error_that_passes_costs_the_index_nothing(scratch):
    """So SQLite reports a full disk, which may have room again by the time that we look."""
    with Store(scratch, 2 * ROOM) as store:
        assert put(store, "a") == put(store, "b") == [True] and present(store, ["a"])
    errors = [sqlite3.OperationalError("disk I/O error")]
    connect = failing_first(errors, sqlite3.connect)
    os.utime(path_of(scratch, "a"), (0, 0))
    with mock.patch.object(sqlite3, "connect", connect), Store(scratch, ROOM) as store:
        assert not errors and present(store, ["a", "b"]) == ["a"]


@pytest.mark.parametrize("words", ["disk I/O error", "database or disk is full"])
def test_a_use_outlasts_a_transaction_that_fails(scratch, monkeypatch, words):
    errors = [sqlite3.OperationalError(words)]
    with Store(scratch, 3 * ROOM) as store:
        assert put(store, "c", "b", "a") == [True] * 3
        monkeypatch.setattr(Rows, "touch", failing_first(errors, Rows.touch))
        store.touch(["a"])
        assert put(store, "d") == [True] and not errors
        assert present(store, list("abcd")) == ["a", "c", "d"]


def test_after_a_reboot_files_whose_rows_were_lost_are_found(scratch):
    with Store(scratch, 20 * ROOM) as store:
        churn(store, 1, 8)
    with contextlib.closing(sqlite3.connect(scratch / ".gpunvme/index")) as db:
        db.executescript("DELETE FROM objects WHERE used % 2; UPDATE totals SET boot = 'other'")
    assert_sound(scratch, 20 * ROOM)


def test_after_a_reboot_any_page_of_the_index_may_be_an_old_one(scratch):
    index, reboot = scratch / "kv/.gpunvme/index", "UPDATE totals SET boot = 'other'"
    versions = []
    for seed in range(2):
        with Store(scratch / "kv", 20 * ROOM) as store:
            churn(store, seed, 3)
        with contextlib.closing(sqlite3.connect(index)) as db:
            db.executescript(reboot)
        versions.append([*map(bytes, np.frombuffer(index.read_bytes(), "u1").reshape(-1, 4096))])
    for i, pages in enumerate(itertools.product(*zip(*versions, strict=True))):
        folder = shutil.copytree(scratch / "kv", scratch / str(i))
        (folder / ".gpunvme/index").write_bytes(b"".join(pages))
        with Store(folder, 20 * ROOM) as store:
            assert store.stats()["bytes"] >= bytes_in(folder)
        assert_sound(folder, 20 * ROOM)


def test_off_a_volume_nothing_is_mapped_since_a_full_disk_could_make_that_a_sigbus(scratch):
    with Store(scratch, MIB) as store:
        assert put(store, "a") and str(scratch) not in Path("/proc/self/maps").read_text()


def test_the_folder_may_be_deleted_while_it_is_in_use(folder):
    with Store(folder / "kv", MIB) as store:
        put(store, "a")
        shutil.rmtree(folder / "kv")
        assert put(store, "b") == [True] and present(store, ["a", "b"]) == ["b"]
        (folder / "kv/.gpunvme/drafts").rmdir()  # as by a cleaner of empty folders
        assert put(store, "b") == [True] and present(store, ["b"])


def fill(path):
    with open(path, "ab", buffering=0) as file:
        for nbytes in (MIB, 4096):
            with pytest.raises(OSError) as caught:
                while True:
                    file.write(bytes(nbytes))
            assert caught.value.errno == errno.ENOSPC


def test_a_full_volume_is_a_bound_too(make_volume):
    volume = make_volume().format(size="64M").mount()
    keys = [str(i) for i in range(48)]
    with Store(volume / "kv", "1TB") as store:
        for first in range(0, 48, 4):
            assert all(put(store, *keys[first : first + 4], nbytes=2 * MIB))
        assert store.put(["huge"], [bytes(70 * MIB)]) == [False]
        kept = present(store, keys, 2 * MIB)
        assert kept[-8:] == keys[-8:] and "0" not in kept and store.stats()["objects"] == len(kept)
    fill(volume / "other")
    with Store(volume / "kv", "1TB") as store:
        assert present(store, kept[-1:], 2 * MIB)
        assert all(put(store, "x", "y", nbytes=2 * MIB))
        assert len(present(store, kept, 2 * MIB)) >= 8


def test_no_call_does_more_in_a_larger_store(scratch, monkeypatch):
    """By the steps of SQLite's machine, with no listing of the objects' folder allowed."""

    def steps(count):
        folder, taken, connect = scratch / str(count), [], sqlite3.connect
        with Store(folder, count * 4096) as store:
            store.put(map(str, range(count)), [b"x"] * count)

        def counting(*args, **kwargs):
            db = connect(*args, **kwargs)
            db.set_progress_handler(lambda: taken.append(1), 1)
            return db

        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            patch.setattr(os, "scandir", None)
            with Store(folder, count * 4096) as store:
                assert store.get(["1"], [bytearray(1)]) == store.put(["new"], [b"y"]) == [True]
                assert store.stats()["evicted"] == 1
        return len(taken)

    assert steps(1500) == steps(100)
