"""worker CASE CONTEXT: runs one case in the current folder, or on a new volume there."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .cases import CASES, PROBE
from .context import BUNDLE, Context, call, skip

VOLUME_BYTES = 16 << 30  # besides the main job's file; the image is sparse


@contextlib.contextmanager
def volume(size_bytes: int) -> Iterator[Path]:
    """For root this needs no fusermount3: the daemon mounts, and unmounts at SIGTERM.
    After a failure, the keeper clears the daemon and its mount away."""
    image, mount = Path("volume.img").absolute(), Path("mnt").absolute()
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        skip(f"no FUSE here: /dev/fuse: {error.strerror}")
    mount.mkdir()
    call(BUNDLE / "bin/mkfs.gpunvme", "--size", size_bytes, image)
    daemon = subprocess.Popen([BUNDLE / "bin/mount.gpunvme", "--foreground", image, mount])
    while not os.path.ismount(mount):
        if daemon.poll() is not None:
            assert daemon.returncode > 0, f"the daemon's status is {daemon.returncode}"
            skip("FUSE does not mount here; the case's output says why")
        time.sleep(0.01)
    yield mount
    daemon.terminate()
    assert daemon.wait() == 0, f"the daemon's status is {daemon.returncode}"
    call(BUNDLE / "bin/fsck.gpunvme", "-n", "--data", image)


def main(name: str, fields: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    case = next(case for case in [PROBE, *CASES] if case.name == name)
    context = Context(folder=Path.cwd(), **json.loads(fields))
    context.file = context.file and Path(context.file)
    if case.needs_gpu and context.simulated:
        skip("needs a GPU")
    with contextlib.ExitStack() as stack:
        if context.path == "proxy":
            file_bytes = context.file.stat().st_size if context.file else 0
            context.folder = stack.enter_context(volume(VOLUME_BYTES + 2 * file_bytes))
        case.run(context)


if __name__ == "__main__":
    main(*sys.argv[1:])
