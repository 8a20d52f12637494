"""keeper FOLDER COMMAND...: runs a command in a new FOLDER, and leaves nothing of either behind.

SIGTERM stops the command. A signal to its process group would not do, since Check gives each test
a group of its own. The keeper adopts orphans, so every process stays among its descendants."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
MNT_DETACH = 2
KILL_LIMIT_S = 5  # a process that is stuck in a driver may never die

libc = ctypes.CDLL(None)


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    found = [os.getpid()]
    for parent_pid in found:
        found += children.pop(parent_pid, [])
    return found[1:]


def describe(state: str) -> None:
    """Names each process, and where in the kernel it waits."""
    for pid in descendants():
        words = []
        for name in ("comm", "wchan"):
            with contextlib.suppress(OSError):
                words.append(Path(f"/proc/{pid}/{name}").read_text(errors="replace").strip())
        print(f"{state}: process {pid}", *words)


def kill_all() -> None:
    deadline = time.monotonic() + KILL_LIMIT_S
    while (pids := descendants()) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    describe("cannot be killed")


def remove(folder: Path) -> None:
    mount = folder / "mnt"
    if "mnt" in os.listdir(folder) and libc.umount2(bytes(mount), MNT_DETACH):
        with contextlib.suppress(FileNotFoundError):
            subprocess.call(["fusermount3", "-u", "-z", "-q", mount])
    shutil.rmtree(folder, ignore_errors=True)


def main(folder: Path, command: list[str]) -> int:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    folder.mkdir()
    child = subprocess.Popen(command, cwd=folder)
    while child.poll() is None and not stops:
        time.sleep(0.02)
    status = child.returncode
    if status is None:
        describe("still running")
        child.send_signal(signal.SIGUSR1)  # the worker prints its stacks
        time.sleep(0.2)
    elif status < 0:
        print(f"the case died: {signal.strsignal(-status)}")
    kill_all()
    remove(folder)
    return 1 if status is None or status < 0 else status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
