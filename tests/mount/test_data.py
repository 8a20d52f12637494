"""File contents: writes, holes, mappings and reading ahead."""

import errno
import fcntl
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    COLLAPSE_RANGE,
    KEEP_SIZE,
    PUNCH_HOLE,
    ZERO_RANGE,
    fails_with,
    fallocate,
    now_and_after_remount,
    opened,
    pattern,
    run_model,
)
from volume import KIB, MIB, TIB, as_stored, run, wait_until

DIRECT = os.O_RDWR | os.O_CREAT | os.O_DIRECT


def test_overwriting_with_less_shortens_the_file(volume):
    run("sh", "-c", "echo longer >f; echo x >f", cwd=volume.path)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").stat().st_size == 2
        assert (volume / "f").read_text() == "x\n"


def test_what_was_truncated_away_stays_zeros(volume):
    with opened(volume / "f") as fd:
        os.write(fd, pattern(MIB))
        os.ftruncate(fd, 100)
        os.pwrite(fd, b"end", 2 * MIB)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").read_bytes() == pattern(100) + bytes(2 * MIB - 100) + b"end"


def test_appending_after_a_remount_keeps_the_start(volume):
    run("sh", "-c", "echo a >f", cwd=volume.path)
    run("sh", "-c", "echo b >>f", cwd=volume.remount().path)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").read_text() == "a\nb\n"


def test_a_shared_mapping_and_pread_agree(volume):
    expected = bytearray(pattern(MIB + 5))
    expected[4090:4100] = b"0123456789"
    with opened(volume / "f") as fd, opened(volume / "f", DIRECT) as direct:
        os.write(fd, pattern(MIB + 5))
        with mmap.mmap(fd, 0) as mapping:
            mapping[4090:4100] = b"0123456789"
            mapping.flush()
            assert os.pread(direct, 10, 4090) == b"0123456789"
            os.pwrite(fd, b"tail!", MIB)
            assert mapping[MIB:] == b"tail!"
    for _ in now_and_after_remount(volume):
        assert (volume / "f").read_bytes() == expected[:MIB] + b"tail!"


def test_closing_a_duplicate_delivers_dirty_mapped_pages(volume):
    """The library relies on it. No other request could bring the page before the kill."""
    with opened(volume / "f") as fd, opened(volume.path, os.O_RDONLY) as root:
        os.ftruncate(fd, 4096)
        os.close(os.dup(fd))  # the first close learns that the daemon has no FLUSH
        with mmap.mmap(fd, 0) as mapping:
            mapping[:5] = b"dirty"
            os.close(os.dup(fd))
            os.mkdir("commit", dir_fd=root)
            os.fsync(root)
            volume.kill()
            with pytest.raises(OSError):
                os.fsync(fd)
    assert (volume.mount() / "f").read_bytes()[:5] == b"dirty"


def test_a_large_ragged_direct_write_is_whole(volume):
    data = pattern(28_824_000)
    with opened(volume / "f", DIRECT) as fd:
        assert os.write(fd, data) == len(data)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").stat().st_size == len(data)
        assert (volume / "f").read_bytes() == data


def test_fallocate_reserves_punches_and_zeroes(volume):
    expected = bytearray(pattern(MIB)) + bytes(1000)
    expected[5000 : 5000 + 512 * KIB] = bytes(512 * KIB)
    expected[MIB - 10 : MIB] = bytes(10)
    with opened(volume / "f") as fd:
        free = volume.free_bytes()
        fallocate(fd, KEEP_SIZE, 0, 4 * MIB)
        assert (os.fstat(fd).st_size, os.fstat(fd).st_blocks * 512) == (0, 4 * MIB)
        assert volume.free_bytes() <= free - 4 * MIB
        fallocate(fd, 0, 0, MIB)
        assert os.pread(fd, 2 * MIB, 0) == bytes(MIB)
        os.write(fd, pattern(MIB))
        fallocate(fd, PUNCH_HOLE | KEEP_SIZE, 5000, 512 * KIB)
        fallocate(fd, ZERO_RANGE, MIB - 10, 1010)
        with fails_with(errno.EOPNOTSUPP):
            fallocate(fd, COLLAPSE_RANGE, 0, 4096)
        with fails_with(errno.ENOSPC):
            fallocate(fd, KEEP_SIZE, 4 * MIB, TIB)
        fallocate(fd, PUNCH_HOLE | KEEP_SIZE, 4 * MIB, TIB)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").read_bytes() == expected
        assert (volume / "f").stat().st_blocks * 512 == 4 * MIB - 508 * KIB


def test_seeking_finds_holes_and_data(volume):
    with opened(volume / "f") as fd:
        os.pwrite(fd, pattern(8192), MIB)
        os.ftruncate(fd, 3 * MIB)
    for _ in now_and_after_remount(volume):
        with opened(volume / "f") as fd:
            assert os.lseek(fd, 0, os.SEEK_HOLE) == 0
            assert os.lseek(fd, 0, os.SEEK_DATA) == MIB
            assert os.lseek(fd, MIB + 1, os.SEEK_HOLE) == MIB + 8192
            with fails_with(errno.ENXIO):
                os.lseek(fd, 2 * MIB, os.SEEK_DATA)
            with fails_with(errno.ENXIO):
                os.lseek(fd, 3 * MIB, os.SEEK_HOLE)
            assert (os.fstat(fd).st_blocks, os.fstat(fd).st_blksize) == (16, 4096)


def test_copy_file_range_keeps_holes(volume):
    with opened(volume / "from") as source, opened(volume / "to") as target:
        os.pwrite(source, pattern(3 * MIB + 7), 20 * MIB)
        os.ftruncate(source, 40 * MIB)
        os.write(target, pattern(MIB, salt=1))
        assert os.copy_file_range(source, target, 50 * MIB, 0, 3) == 40 * MIB
        assert os.copy_file_range(source, target, 10, 40 * MIB, 0) == 0
    for _ in now_and_after_remount(volume):
        assert (volume / "to").read_bytes() == pattern(3, salt=1) + (volume / "from").read_bytes()
        assert (volume / "to").stat().st_blocks * 512 < 5 * MIB


def test_reflinks_and_fiemap_are_not_supported(volume):
    ficlone, fiemap = 0x40049409, 0xC020660B
    with opened(volume / "from") as source, opened(volume / "to") as target:
        os.write(source, pattern(4096))
        with fails_with(errno.EOPNOTSUPP):
            fcntl.ioctl(target, ficlone, source)
        with fails_with(errno.EOPNOTSUPP):
            fcntl.ioctl(source, fiemap, bytes(32))


def test_a_file_reaches_the_largest_offset(volume):
    largest = 2**63 - 1
    with opened(volume / "f", DIRECT) as fd:
        assert os.pwrite(fd, b"z", largest - 1) == 1
        with fails_with(errno.EINVAL):
            os.pwrite(fd, b"z", largest)
        with fails_with(errno.EFBIG):
            fallocate(fd, 0, largest, 1)
    for _ in now_and_after_remount(volume):
        with opened(volume / "f", DIRECT) as fd:
            assert os.fstat(fd).st_size == largest
            assert os.pread(fd, 3, largest - 3) == b"\0\0z"


@pytest.mark.parametrize("step", [128 * KIB, 300_001, MIB])
def test_reading_ahead_never_returns_old_bytes(volume, step):
    expected = bytearray(pattern(24 * MIB + 77))
    (volume / "f").write_bytes(expected)
    with opened(volume / "f", DIRECT) as reader, opened(volume / "f", DIRECT) as writer:
        for offset in range(0, len(expected) + step, step):
            assert os.pread(reader, step, offset) == expected[offset : offset + step]
            if offset // step in (4 * MIB // step, 12 * MIB // step, 24 * MIB // step):
                os.pwrite(writer, pattern(5000, salt=1), offset + step)
                expected.extend(bytes(max(0, offset + step - len(expected))))
                expected[offset + step : offset + step + 5000] = pattern(5000, salt=1)


def test_the_daemon_reads_ahead_of_a_sequential_reader_only(volume):
    def device_bytes():
        with open(f"/proc/{volume.pid}/io") as counters:
            return int(dict(line.split(": ") for line in counters)["read_bytes"])

    (volume / "f").write_bytes(pattern(32 * MIB))
    offsets = list(range(0, 4 * MIB, 64 * KIB))
    with opened(volume.remount() / "f", DIRECT) as fd:
        start = device_bytes()
        for offset in reversed(offsets):
            os.pread(fd, 64 * KIB, offset)
        middle = device_bytes()
        for offset in offsets:
            os.pread(fd, 64 * KIB, offset)
        assert middle - start < 5 * MIB
        # No answer waits for the reads that run ahead of it.
        wait_until(lambda: device_bytes() - middle > 6 * MIB, "the daemon has read ahead")
        assert device_bytes() - middle < 13 * MIB


def test_damage_spoils_only_its_own_block(make_volume):
    volume = make_volume(fsck=False).format(size="32M").mount()
    data, bad = pattern(8 * MIB), 5 * MIB + 8192
    (volume / "f").write_bytes(data)
    stored = as_stored(volume.members[0], (volume / "f").stat().st_ino, data, bad)
    volume.unmount()
    with open(volume.members[0], "r+b") as image:
        image.seek(image.read().index(stored))
        image.write(bytes([stored[0] ^ 1]))
    with opened(volume.mount() / "f", DIRECT) as fd:
        for offset in range(0, len(data), 8192):
            if offset == bad:
                with fails_with(errno.EIO):
                    os.pread(fd, 8192, offset)
            else:
                assert os.pread(fd, 8192, offset) == data[offset : offset + 8192]
    assert "/f" in volume.log


@pytest.mark.threads
def test_more_readers_than_buffers_all_get_their_bytes(make_volume):
    volume = make_volume().format().mount("cache=4M")
    data = pattern(12 * MIB + 1)
    (volume / "f").write_bytes(data)

    def read(seed):
        chance = random.Random(seed)
        step = chance.choice([70_000, 256 * KIB, MIB])
        offsets = list(range(0, len(data), step))
        if seed % 2:
            chance.shuffle(offsets)
        with opened(volume / "f", DIRECT) as fd:
            return all(os.pread(fd, step, at) == data[at : at + step] for at in offsets)

    with ThreadPoolExecutor(24) as threads:
        assert all(threads.map(read, range(24)))


@pytest.mark.parametrize("seed, options", [(1, "cache=4M"), (2, "commit=0.05")])
def test_random_operations_agree_with_a_model(make_volume, seed, options):
    run_model(make_volume().format().mount(options), seed, count=4000, remount_every=1000)
