"""Formats, mounts and checks a volume with the programs in $GPUNVME_BUILD (default: build)."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import time
from pathlib import Path

import ciphertext

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("GPUNVME_BUILD", "build")
ENCRYPTED = bool(os.environ.get("GPUNVME_TEST_ENCRYPTED"))
OPTIONS = os.environ.get("GPUNVME_TEST_OPTIONS", "")  # for every mount
KEY = bytes(range(32))
CHEAP = ["--kdf-memory=8K", "--kdf-passes=1"]

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40


def put_file(path, content, mode):
    """Others may be running the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.chmod(mode)
    return draft.replace(path)


def program(name):
    """A program of the build, or when every volume is encrypted a script that gives it KEY."""
    if not ENCRYPTED:
        return BUILD / name
    key = put_file(BUILD / "tests/keyed/key", KEY, 0o644)
    option = ["-o", f"key_file={key}"] if name.endswith("mount.gpunvme") else ["--key-file", key]
    cost = CHEAP if name.endswith("mkfs.gpunvme") else []
    command = shlex.join(map(str, [BUILD / name, *option, *cost]))
    return put_file(key.parent / name, f'#!/bin/sh\nexec {command} "$@"\n'.encode(), 0o755)


MKFS = program("bin/mkfs.gpunvme")
MOUNT = program("bin/mount.gpunvme")
FSCK = program("bin/fsck.gpunvme")
RESIZE = program("bin/resize.gpunvme")


def as_stored(image, ino, data, offset):
    """The block at `offset` of a file that holds `data`, as it is on the volume in `image`."""
    block = data[offset : offset + 4096].ljust(4096, b"\0")
    if not ENCRYPTED:
        return block
    key = ciphertext.derived_key(image, KEY, ino)
    return ciphertext.xts(key, offset // 4096, block)


def find_metadata(image, needle):
    """Every place in a one-member image whose metadata has `needle`, as it is or once decrypted."""
    key, places = ENCRYPTED and ciphertext.derived_key(image, KEY, 0), []
    with open(image, "rb") as file:
        for number, block in enumerate(iter(lambda: file.read(4096), b"")):
            if key and number >= 256 and block != bytes(4096):
                block = ciphertext.xts(key, number - 256, block, encrypt=False)
            if needle in block:
                places.append(number * 4096 + block.index(needle))
    return places


def run(*command, check=True, timeout=100, **kwargs):
    """Runs a command and captures its output as text. With `check`, a failure shows that output."""
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        errors="backslashreplace",
        timeout=timeout,
        **kwargs,
    )
    if check:
        assert result.returncode == 0, (
            f"{result.args} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
    return result


def wait_until(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.002)


def threads(pid):
    """The text of each thread's /proc status, by its ID. Threads may end meanwhile."""
    found = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            found[int(task.name)] = (task / "status").read_text()
    return found


def threads_named(pid, prefix):
    return [tid for tid, status in threads(pid).items() if status.startswith(f"Name:\t{prefix}")]


def wait_until_asleep(pid, seconds=0.5):
    """Waits until no thread of the process has run, or waited for a disk, for that long."""

    def states():
        facts = r"(?:State|ctxt_switches):\s+(\w+)"
        return [re.findall(facts, status) for status in threads(pid).values()]

    def stays_asleep():
        before = states()
        time.sleep(seconds)
        return states() == before and all(facts[0] == "S" for facts in before)

    wait_until(stays_asleep, f"process {pid} sleeps for {seconds} s")


def mount_entry(path):
    """The (source, type, options) of what is mounted on `path`, or None. Never touches `path`."""

    def unescape(field):
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))

    for line in reversed(Path("/proc/self/mounts").read_bytes().splitlines()):
        source, target, kind, options = map(unescape, line.split(b" ")[:4])
        if target == str(path):
            return source, kind, options.split(",")
    return None


class Volume:
    """A volume and its mount point, both in `folder`. As a context manager it cleans up.

    The daemon runs in the foreground as a child, so every unmount checks its exit status. With
    `lifetime_s` it dies after that long: no signal frees a caller whose request is never answered.
    """

    def __init__(self, folder, members=1, meta=False, devices=None, lifetime_s=0):
        self.folder = Path(folder).resolve()
        self.path = self.folder / "mnt"
        self.path.mkdir(parents=True)
        self.members = devices or [self.folder / f"member{i}.img" for i in range(members)]
        self.meta = self.folder / "meta.img" if meta else None
        self.lifetime_s = lifetime_s
        self.options = ()
        self.daemon = None
        self._log = self.folder / "daemon.log"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __truediv__(self, name):
        return self.path / name

    @property
    def devices(self):
        return [*([self.meta] if self.meta else []), *self.members]

    @property
    def source(self):
        """The devices as mount.gpunvme takes them."""
        return ",".join(map(str, self.devices))

    @property
    def pid(self):
        return self.daemon.pid

    @property
    def log(self):
        """What the daemon has logged, over all its runs."""
        return self._log.read_text(errors="backslashreplace")

    def format(self, *args, size="256M"):
        """Runs mkfs. Pass size=None for devices that exist."""
        sizing = ["--size", size] if size else []
        meta = ["--meta", self.meta] if self.meta else []
        run(MKFS, *sizing, *meta, *args, *self.members)
        return self

    def mount(self, *options, **popen_args):
        assert not self.daemon
        self.options = options
        command = [MOUNT, self.source, self.path, "--foreground", "-o", OPTIONS]
        if options:
            command += ["-o", ",".join(options)]
        if self.lifetime_s:
            popen_args.setdefault("preexec_fn", lambda: signal.alarm(self.lifetime_s))
        with self._log.open("ab") as log:
            self.daemon = subprocess.Popen(command, stdout=log, stderr=log, **popen_args)
        wait_until(lambda: mount_entry(self.path) or self.daemon.poll() is not None, "it mounts")
        if self.daemon.returncode is not None:
            self.wait()
        os.statvfs(self.path)  # answered only once the daemon serves
        return self

    def wait(self, status=0):
        """Waits for the daemon to exit with `status`."""
        if self.daemon.returncode is None and hasattr(os, "pidfd_open"):  # conda's lacks it
            pidfd = os.pidfd_open(self.pid)
            select.select([pidfd], [], [], 60)
            os.close(pidfd)
        self.daemon.wait(60)
        daemon, self.daemon = self.daemon, None
        assert daemon.returncode == status, f"the daemon's status: {daemon.returncode}\n{self.log}"

    def unmount(self):
        run("fusermount3", "-u", self.path)
        self.wait()

    def remount(self, *options, **popen_args):
        """Empties every cache. Keeps the options, unless new ones are given."""
        self.unmount()
        return self.mount(*(options or self.options), **popen_args)

    def kill(self):
        """Ends the daemon with no chance to commit, and clears the dead mount away."""
        self.daemon.kill()
        self.wait(-signal.SIGKILL)
        run("fusermount3", "-u", "-z", self.path)

    @contextlib.contextmanager
    def stopped(self):
        """Runs the body once every thread of the daemon has stopped."""
        self.daemon.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self.pid, os.WUNTRACED)
            yield
        finally:
            self.daemon.send_signal(signal.SIGCONT)

    def check(self):
        """Asserts that fsck finds nothing wrong, in metadata or data."""
        run(FSCK, "-n", "--data", *self.devices)

    def close(self):
        """Leaves nothing mounted or running, whatever state a failed test left."""
        if self.daemon:
            self.daemon.kill()
            self.daemon.wait()
            self.daemon = None
        if mount_entry(self.path):
            run("fusermount3", "-u", "-z", self.path)

    def status(self, field):
        """A number from the daemon's /proc status, such as VmHWM (in KiB) or Threads."""
        text = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[1])

    def free_bytes(self):
        usage = os.statvfs(self.path)
        return usage.f_bfree * usage.f_frsize
