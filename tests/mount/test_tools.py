"""The programs that people use to fill a volume."""

import os

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support import now_and_after_remount, pattern, snapshot
from volume import MIB, run


@pytest.fixture
def tree(scratch):
    """A bit of everything that a copy has to keep."""
    root = scratch / "tree"
    (root / "a/b/c").mkdir(parents=True)
    (root / "empty").mkdir(mode=0o700)
    for salt, size in enumerate([0, 1, 4095, 4096, 4097, 131073, 5 * MIB + 13]):
        (root / f"a/{size}").write_bytes(pattern(size, salt))
    for i in range(200):
        (root / f"a/b/c/{i} é").write_bytes(pattern(i * 37, i))
    with open(root / "sparse", "wb") as file:
        file.seek(9 * MIB)
        file.write(b"island")
        file.truncate(20 * MIB)
    os.link(root / "a/4097", root / "a/b/twin")
    os.symlink("../nowhere", root / "a/dangling")
    os.mkfifo(root / "fifo")
    os.chmod(root / "a/1", 0o4751)
    os.setxattr(root / "a/4095", "user.origin", b"\0\xff")
    os.utime(root / "a/0", ns=(1, 1_234_567_890_123_456_789))
    return root


COPIES = {
    "cp": 'cp -a "$1/." "$2"',
    "rsync": 'rsync -aHXS --modify-window=-1 "$1/" "$2"',
    "tar": 'tar -C "$1" --format=posix --xattrs -Sc . | tar -C "$2" --xattrs -xp',
}


@pytest.mark.parametrize("tool", COPIES)
def test_a_copy_keeps_everything(volume, tree, tool):
    for source, target in [(tree, volume / "in"), (volume / "in", volume / "within")]:
        target.mkdir()
        assert run("bash", "-o", "pipefail", "-c", COPIES[tool], "-", source, target).stderr == ""
    for _ in now_and_after_remount(volume):
        assert snapshot(volume / "in") == snapshot(volume / "within") == snapshot(tree)
        assert (volume / "within/sparse").stat().st_blocks * 512 < MIB


def test_git_clones_commits_and_repacks(volume, tree):
    def git(folder, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return run("git", "-C", folder, *identity, *words).stdout

    git(tree, "init")
    git(tree, "add", "a")
    git(tree, "commit", "-m", "first")
    git(volume.path, "clone", "--no-local", tree, "clone")
    clone = volume / "clone"
    git(clone, "mv", "a/b", "moved")
    git(clone, "commit", "-m", "second")
    git(clone, "gc")
    for _ in now_and_after_remount(volume):
        git(clone, "fsck", "--strict")
        assert git(clone, "status", "--porcelain") == ""
        assert git(clone, "rev-parse", "HEAD^") == git(tree, "rev-parse", "HEAD")


def test_safetensors_saves_and_maps_a_file(volume):
    weights = np.random.default_rng(1).random((700, 1000), dtype=np.float32)
    save_file({"weights": weights}, volume / "model.safetensors")
    for _ in now_and_after_remount(volume):
        with safe_open(volume / "model.safetensors", framework="np") as model:
            assert np.array_equal(model.get_tensor("weights"), weights)


def test_a_program_runs_from_the_volume(volume):
    run("cp", "/bin/echo", volume / "echo")
    for _ in now_and_after_remount(volume):
        assert run(volume / "echo", "hello").stdout == "hello\n"
