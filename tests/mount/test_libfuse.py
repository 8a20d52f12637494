"""What a newer libfuse adds. Each test holds on every version, by the new way or by the old."""

import mmap
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import now_and_after_remount, opened, pattern
from volume import KIB, MIB, wait_until

DIRECT = os.O_RDWR | os.O_DIRECT


@pytest.mark.parametrize("option", ["io_uring", "noio_uring"])
def test_a_choice_of_transport_is_passed_over(make_volume, option):
    volume = make_volume().format().mount(option)
    (volume / "f").write_bytes(pattern(3 * MIB))
    assert (volume.remount() / "f").read_bytes() == pattern(3 * MIB)


@pytest.mark.threads
def test_threads_overwrite_one_file_with_o_direct(volume):
    def write(offset):
        return os.pwrite(fd, data[offset : offset + step], offset)

    data, step = pattern(8 * MIB, salt=1), 100 * KIB + 1
    (volume / "f").write_bytes(pattern(len(data)))
    with opened(volume / "f", DIRECT) as fd, ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(write, range(0, len(data), step))) == len(data)
    for _ in now_and_after_remount(volume):
        assert (volume / "f").read_bytes() == data


def count_overlapping_writes(volume, fd):
    """Of two, those that reach a stopped daemon. One that waits for the inode is in state D."""
    os.ftruncate(fd, MIB)
    writers = [threading.Thread(target=os.pwrite, args=(fd, b"x", off)) for off in (0, 64 * KIB)]
    states = []
    with volume.stopped():
        for writer in writers:
            writer.start()
            task = Path(f"/proc/self/task/{writer.native_id}")
            call = task / "syscall"
            wait_until(lambda call=call: call.read_text().split()[1:2] == [hex(fd)], "it waits")
            states.append((task / "stat").read_text().rpartition(")")[2].split()[0])
    for writer in writers:
        writer.join()
    return states.count("S")


def test_o_direct_writes_overlap_alike_on_the_descriptor_that_made_the_file(make_volume):
    volume = make_volume().format().mount()
    with opened(volume / "f", DIRECT | os.O_CREAT) as fd:
        made = count_overlapping_writes(volume, fd)
    with opened(volume / "f", DIRECT) as fd:
        assert made == count_overlapping_writes(volume, fd)


def test_a_shared_mapping_of_an_o_direct_descriptor_is_coherent(volume):
    (volume / "f").write_bytes(bytes(8192))
    with opened(volume / "f", DIRECT) as fd, mmap.mmap(fd, 0) as mapping:
        mapping[:6] = b"mapped"
        assert os.pread(fd, 6, 0) == b"mapped"
        os.pwrite(fd, b"direct", 6)
        assert mapping[:12] == b"mappeddirect"


@pytest.mark.parametrize("flags", [os.O_WRONLY, DIRECT], ids=["buffered", "direct"])
def test_a_write_takes_away_a_files_capabilities(volume, needs_root, flags):
    (volume / "f").write_text("program")
    os.setxattr(volume / "f", "security.capability", struct.pack("<5I", 2 << 24, 1, 0, 0, 0))
    with opened(volume / "f", flags) as fd:
        os.write(fd, b"x")
    assert os.listxattr(volume / "f") == []
