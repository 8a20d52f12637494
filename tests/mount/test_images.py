"""A sparse image and its host: space is taken before a change is accepted, and given back."""

import contextlib
import errno
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import allocated, fails_with, fallocate, opened, pattern, sync
from volume import KIB, MIB, run, wait_until


@contextlib.contextmanager
def small_host(folder, kind="tmpfs"):
    """A file system of 24 MiB."""
    host = folder / "host"
    host.mkdir()
    if kind == "tmpfs":
        run("mount", "-t", "tmpfs", "-o", "size=24M", "none", host)
    else:
        run("mkfs.ext4", "-q", "-b4096", "-m0", "-O^has_journal", folder / "host.img", "24M")
        run("mount", "-o", "loop", folder / "host.img", host)
    try:
        yield host
    finally:
        run("umount", "--lazy", host)


@contextlib.contextmanager
def unless_full():
    try:
        yield
    except OSError as error:
        assert error.errno == errno.ENOSPC


def fill(host):
    """Another program takes all that is left."""
    with opened(host / "filler", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd, unless_full():
        while True:
            os.write(fd, bytes(64 * KIB))


def contents(volume):
    return {path.name: path.read_bytes() for path in volume.path.iterdir()}


def finish(volume, expected):
    """The daemon's exit status says that the last commit succeeded."""
    assert contents(volume.remount()) == expected
    volume.unmount()
    volume.check()


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_full_host_refuses_a_write_and_all_before_it_is_kept(
    scratch, make_volume, needs_root, kind
):
    with small_host(scratch, kind) as host:
        volume = make_volume(devices=[host / "vol.img"], fsck=False).format().mount("commit=3600")
        accepted = {}
        with fails_with(errno.ENOSPC):
            for name in map(str, range(40)):
                data = pattern(MIB, int(name))
                with opened(volume / name) as fd:
                    accepted[name] = b""
                    while len(accepted[name]) < MIB:
                        done = len(accepted[name])
                        accepted[name] = data[: done + os.write(fd, data[done : done + 128 * KIB])]
        assert sum(map(len, accepted.values())) > 15 * MIB
        assert "running out of room" in volume.log
        fill(host)
        for name in "0123":
            (volume / name).unlink()
            del accepted[name]
        accepted["again"] = pattern(2 * MIB)
        (volume / "again").write_bytes(accepted["again"])
        finish(volume, accepted)


def test_files_can_be_deleted_after_a_mount_on_a_full_host(scratch, make_volume, needs_root):
    with small_host(scratch) as host:
        volume = make_volume(devices=[host / "vol.img"], fsck=False).format().mount()
        (volume / "old").write_bytes(pattern(8 * MIB))
        volume.unmount()
        fill(host)
        with fails_with(errno.ENOSPC):
            (volume.mount() / "new").touch()
        (volume / "old").unlink()
        (volume / "new").write_bytes(pattern(4 * MIB))
        finish(volume, {"new": pattern(4 * MIB)})


def test_what_fallocate_set_aside_is_there_when_the_host_fills(scratch, make_volume, needs_root):
    with small_host(scratch) as host:
        volume = make_volume(devices=[host / "vol.img"], fsck=False).format().mount()
        with opened(volume / "f") as fd:
            fallocate(fd, 0, 0, 8 * MIB)
            fill(host)
            assert os.write(fd, pattern(8 * MIB)) == 8 * MIB
        finish(volume, {"f": pattern(8 * MIB)})


def test_a_copy_with_holes_where_fallocate_was_refuses_the_write(scratch, make_volume, needs_root):
    original = make_volume().format().mount()
    with opened(original / "f") as fd:
        fallocate(fd, 0, 0, 40 * MIB)
    original.unmount()
    with small_host(scratch) as host:
        run("cp", "--sparse=always", original.members[0], host / "vol.img")
        volume = make_volume(devices=[host / "vol.img"], fsck=False).mount()
        data, done = pattern(40 * MIB), 0
        with opened(volume / "f") as fd, fails_with(errno.ENOSPC):
            while done < len(data):
                done += os.write(fd, data[done : done + 100_000])
        finish(volume, {"f": data[:done].ljust(40 * MIB, b"\0")})


def churn(volume, host, seed):
    """Random changes to files of its own, on a host that others fill. Returns what they hold."""
    rng, files, refusals = random.Random(seed), {}, 0
    for _ in range(400):
        name, choice = f"{seed}-{rng.randrange(12)}", rng.random()
        try:
            if choice < 0.05:
                fill(host)
            elif choice < 0.07:
                os.truncate(host / "filler", 0)
            elif choice < 0.17 and name in files:
                (volume / name).unlink()
                del files[name]
            elif choice < 0.27 and name in files:
                size = rng.randrange(len(files[name]) + 1)
                os.truncate(volume / name, size)
                del files[name][size:]
            else:
                offset, length = rng.randrange(MIB), rng.randrange(1, rng.choice([9000, 900_000]))
                with opened(volume / name) as fd:
                    held, data = files.setdefault(name, bytearray()), rng.randbytes(length)
                    count = os.pwrite(fd, data, offset)
                    held.extend(bytes(max(offset - len(held), 0)))
                    held[offset : offset + count] = data[:count]
                    if choice > 0.9:
                        os.fsync(fd)
        except OSError as error:
            assert error.errno == errno.ENOSPC
            refusals += 1
    assert 0 < refusals < 400
    return files


@pytest.mark.parametrize("meta", [False, True], ids=["one image", "three images"])
@pytest.mark.threads
def test_whatever_is_accepted_on_a_crowded_host_is_kept(scratch, make_volume, needs_root, meta):
    with small_host(scratch) as host:
        volume = make_volume(devices=[host / f"{i}.img" for i in range(1 + meta)], fsck=False)
        volume.meta = host / "meta.img" if meta else None
        volume.format(size="2G").mount()
        (host / "filler").touch()
        with ThreadPoolExecutor(3) as threads:
            models = list(threads.map(lambda seed: churn(volume, host, seed), range(3)))
        finish(volume, {name: data for files in models for name, data in files.items()})


def test_an_image_that_cannot_be_written_keeps_its_last_commit(make_volume):
    volume = make_volume().format().mount()
    (volume / "old").write_bytes(pattern(MIB))
    sync(volume / "old")
    resource.prlimit(volume.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(OSError), opened(volume / "new") as fd:
        os.write(fd, pattern(64 * KIB))
        os.fsync(fd)
    with fails_with(errno.EROFS):
        (volume / "later").touch()
    run("fusermount3", "-u", volume.path)
    volume.wait(status=32)
    assert "File too large" in volume.log and "last commit failed" in volume.log
    volume.check()
    assert (volume.mount("ro") / "old").read_bytes() == pattern(MIB)


@pytest.fixture
def killed_in_a_write(make_volume):
    volume = make_volume(members=2).format().mount("commit=3600")
    (volume / "kept").write_bytes(pattern(MIB))
    sync(volume / "kept")
    (volume / "lost").write_bytes(pattern(64 * MIB))
    volume.kill()
    assert sum(map(allocated, volume.members)) > 60 * MIB
    return volume


def test_the_next_mount_gives_back_what_a_killed_write_took(killed_in_a_write):
    volume = killed_in_a_write.mount()
    wait_until(lambda: sum(map(allocated, volume.members)) < 8 * MIB, "the images shrink")
    assert contents(volume.remount()) == {"kept": pattern(MIB)}


def test_fstrim_gives_it_back_on_request(killed_in_a_write):
    volume = killed_in_a_write.mount("nodiscard").remount()
    assert sum(map(allocated, volume.members)) > 60 * MIB
    if os.environ.get("GPUNVME_TEST_ENCRYPTED"):
        assert "not supported" in run("fstrim", volume.path, check=False).stderr
        return
    free = volume.free_bytes()
    run("fstrim", volume.path)
    assert sum(map(allocated, volume.members)) < 8 * MIB
    assert volume.free_bytes() == free
    assert contents(volume.remount()) == {"kept": pattern(MIB)}


def test_an_image_keeps_little_more_than_its_files(make_volume):
    volume = make_volume().format().mount()
    for name in "abcd":
        (volume / name).write_bytes(pattern(17 * MIB))
    volume.unmount()
    assert allocated(volume.members[0]) < (4 * 17 + 8) * MIB
