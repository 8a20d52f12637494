"""The daemon as a process: crashes, signals, idleness and memory."""

import ctypes
import json
import mmap
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MODEL, digest, opened, pattern, sync
from volume import BUILD, KIB, MIB, mount_entry, run, threads_named, wait_until, wait_until_asleep

# A build with a sanitizer has no command of its own.
GPUNVME = os.environ.get("GPUNVME_TEST_COMMAND", BUILD / "bin/gpunvme")


def test_a_kill_keeps_what_was_synced(make_volume):
    volume = make_volume().format().mount("commit=3600")
    (volume / "parent").mkdir()
    (volume / "parent/child").mkdir()
    sync(volume / "parent")
    (volume / "new").write_bytes(pattern(3 * MIB + 1))
    sync(volume / "new")
    os.rename(volume / "new", volume / "checkpoint")
    sync(volume.path)
    with opened(volume / "checkpoint") as fd:
        os.write(fd, pattern(2 * MIB, salt=1))
    volume.kill()
    volume.check()
    assert (volume.mount() / "checkpoint").read_bytes() == pattern(3 * MIB + 1)
    (volume / "parent/child/file").write_text("usable")
    assert (volume.remount() / "parent/child/file").read_text() == "usable"


def test_a_file_that_was_unlinked_and_open_at_a_kill_is_reclaimed(volume):
    free = volume.free_bytes()
    with opened(volume / "f") as fd:
        os.write(fd, pattern(8 * MIB))
        os.unlink(volume / "f")
        os.fsync(fd)
        volume.kill()
    volume.mount()
    wait_until(lambda: volume.free_bytes() > free - MIB, "its space is free")


@pytest.mark.in_memory
def test_the_timer_commits(make_volume):
    volume = make_volume().format(size="16M").mount("commit=0.05")
    (volume / "f").write_text("never synced")
    wait_until_asleep(volume.pid)
    volume.kill()
    assert (volume.mount() / "f").read_text() == "never synced"


@pytest.mark.parametrize("option", ["sync", "dirsync"])
def test_synchronous_mounts_need_no_fsync(make_volume, option):
    volume = make_volume().format().mount(option, "commit=3600")
    (volume / "dir").mkdir()
    (volume / "dir/f").write_text("data")
    volume.kill()
    text = (volume.mount() / "dir/f").read_text()
    assert text == ("data" if option == "sync" else "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
@pytest.mark.threads
def test_a_signal_unmounts_a_busy_volume_and_commits(make_volume, number):
    volume = make_volume().format().mount("commit=3600")
    with opened(volume / "f") as fd:
        os.write(fd, pattern(MIB))
        with mmap.mmap(fd, 0) as mapping:
            mapping[:5] = b"dirty"
            volume.daemon.send_signal(number)
            volume.wait()
    assert not mount_entry(volume.path)
    assert (volume.mount() / "f").read_bytes() == b"dirty" + pattern(MIB)[5:]


def test_an_idle_daemon_never_wakes(make_volume):
    volume = make_volume().format().mount("commit=0.1")
    (volume / "f").write_bytes(pattern(8 * MIB))
    with opened(volume / "f", os.O_RDONLY | os.O_DIRECT) as fd:
        for _ in range(4):
            os.read(fd, MIB)
        wait_until_asleep(volume.pid, 2)  # which is 20 commit periods


def test_memory_stays_near_the_cache_size(make_volume):
    volume = make_volume().format(size="1G").mount("cache=8M")
    start = volume.status("VmRSS") * KIB
    data = pattern(16 * MIB)
    with opened(volume / "large") as fd:
        for offset in range(0, 128 * MIB, 60_000):
            os.write(fd, data[offset % MIB : offset % MIB + 60_000])
    for i in range(10_000):
        os.symlink("t" * 3000, volume / f"{i:0200}")
    with opened(volume / "large") as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    digest(volume / "large")
    assert volume.status("VmHWM") * KIB - start < 24 * MIB


def refuse_huge_pages():
    """Or a worker that starts late would add 2 MiB at one touch of its buffer."""
    pr_set_thp_disable = 41
    ctypes.CDLL(None).prctl(pr_set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def test_the_inodes_that_the_kernel_remembers_cost_little(make_volume):
    def look_up(numbers):
        for number in numbers:
            os.stat(volume / str(number))
        return volume.status("RssAnon") * KIB

    volume = make_volume().format().mount()
    for number in range(70_000):
        os.mknod(volume / str(number))
    # Only lookups are measured: commits leave up to 1 MiB of spare nodes, as their timing has it.
    volume.remount("cache=4M", preexec_fn=refuse_huge_pages)
    cache_is_full = look_up(range(30_000))
    assert look_up(range(30_000, 70_000)) - cache_is_full < 40_000 * 32


@pytest.mark.threads
def test_parallel_users_each_agree_with_their_model(make_volume):
    volume = make_volume().format().mount("cache=16M", "commit=0.1")
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda seed: run(MODEL, volume.path, seed, 1000), range(6))
        assert {result.stdout for result in results} == {"1000 operations agree\n"}


@pytest.mark.threads
@pytest.mark.in_memory
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_busy_client_gets_right_bytes_from_several_of_the_controllers_threads(make_volume):
    def count_engines():
        return len(threads_named(volume.pid, "gnv-ctl"))

    def bench_spreads():
        wait_until(lambda: not count_engines(), "the last client's controller has gone")
        command, most = [GPUNVME, "bench", "--json", "--size=8M", volume.path], 0
        with subprocess.Popen(command, stdout=subprocess.PIPE) as bench:
            while bench.poll() is None:
                most = max(most, count_engines())
                time.sleep(0.01)
            assert bench.returncode == 0 and json.load(bench.stdout)["bytes_compared"]
        return most > 1

    volume = make_volume().format(size="64M").mount()
    wait_until(bench_spreads, "the controller starts a second thread", 90)
