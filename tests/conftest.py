"""Fixtures that every pytest suite shares, and the rule that nothing skips in CI."""

import contextlib
import ctypes
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from volume import Volume, run


def forbid_skip_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and "gpu" not in report.keywords:
        report.outcome = "failed"
        report.longrepr = f"only a test marked gpu may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = forbid_skip_in_ci((yield))
    item.has_failed = getattr(item, "has_failed", False) or report.failed
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    report.keywords = {}
    return forbid_skip_in_ci(report)


@pytest.fixture
def scratch(request):
    """An empty folder on a real disk (/tmp may be a tmpfs), which any user may enter."""
    in_memory = request.node.get_closest_marker("in_memory")
    parent = "/dev/shm" if in_memory else os.environ.get("TMPDIR", "/var/tmp")
    folder = Path(tempfile.mkdtemp(prefix="gpunvme-", dir=parent))
    folder.chmod(0o755)
    yield folder.resolve()
    shutil.rmtree(folder)


@pytest.fixture
def needs_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def own_mounts(needs_root):
    """A mount namespace for the test. Outside it, a suite that runs alongside may copy a mount
    into its own, and umount would then not be the end of it. Name it before make_volume."""
    libc, clone_newns, folder = ctypes.CDLL(None), 0x20000, os.getcwd()
    with open("/proc/self/ns/mnt") as original:
        assert libc.unshare(clone_newns) == 0
        run("mount", "--make-rprivate", "/")
        yield
        assert libc.unshare(clone_newns) == libc.setns(original.fileno(), clone_newns) == 0
    os.chdir(folder)


def timeout_of(request):
    marker = request.node.get_closest_marker("timeout")
    setting = request.config.getoption("timeout") or request.config.getini("timeout")
    return int(float(marker.args[0] if marker else setting))


@pytest.fixture
def make_volume(request, scratch):
    """Makes a Volume, not yet formatted. Afterwards each is unmounted, and must pass fsck."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    volumes = []

    def make(fsck=True, **kwargs):
        folder = scratch / f"volume{len(volumes)}"
        volume = cleanup.enter_context(Volume(folder, lifetime_s=timeout_of(request), **kwargs))
        volumes.append((volume, fsck))
        return volume

    with contextlib.ExitStack() as cleanup:
        yield make
        if request.node.has_failed:
            return
        gc.collect()  # a file or a mapping that is only garbage still keeps its mount busy
        for volume, fsck in reversed(volumes):
            if volume.daemon:
                volume.unmount()
            if fsck:
                volume.check()


@pytest.fixture
def volume(make_volume):
    """A new volume of 256 MiB, mounted. `volume / "name"` is a path on it."""
    return make_volume().format().mount()
