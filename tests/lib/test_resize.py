"""resize.gpunvme, on volumes that are not mounted."""

import os

import pytest
from probes import store
from volume import GIB, MIB, RESIZE, run


@pytest.mark.parametrize("members", [1, 3])
def test_a_volume_grows_with_its_members_and_keeps_its_files(members, make_volume):
    volume = make_volume(members=members).format(size="32M").mount()
    data = store(volume / "old", 10 * MIB)
    refusal = run(RESIZE, volume.source, check=False)
    assert refusal.returncode == 1 and "already mounted" in refusal.stderr
    volume.unmount()

    for member in volume.members:
        assert run(RESIZE, *volume.devices).stdout.startswith("still")
        os.truncate(member, 2 * GIB)
    assert run(RESIZE, volume.source).stdout.startswith("grew")
    volume.mount()
    assert volume.free_bytes() > members * 1.9 * GIB
    new = store(volume / "new", 120 * MIB, 1)
    volume.remount()
    assert (volume / "old").read_bytes() == data and (volume / "new").read_bytes() == new


@pytest.mark.parametrize("args", [[], ["--size", "1G"], ["missing"], ["noise"]])
def test_resize_refuses_bad_input_and_changes_nothing(args, scratch):
    data = store(scratch / "noise", 20 * MIB)
    result = run(RESIZE, *args, cwd=scratch, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert (scratch / "noise").read_bytes() == data
