"""`gpunvme info` and `gpunvme label`."""

import json
import os
import signal

import pytest
from support import NOBODY
from volume import BUILD, ENCRYPTED, MIB, MKFS, MOUNT, RESIZE, run

GPUNVME = BUILD / "bin/gpunvme"


def info(*devices):
    return json.loads(run(GPUNVME, "info", "--json", *devices).stdout)


def labels(volume):
    return {device["label"] for device in info(*volume.devices)}


@pytest.fixture
def striped(make_volume):
    return make_volume(members=2, meta=True).format("-L", "old", size="16M")


def test_size_and_use_are_those_of_df_mounted_or_not(striped):
    (striped.mount() / "file").write_bytes(bytes(3 * MIB))
    space = os.statvfs(striped.remount("ro").path)
    sizes = {"size_bytes": space.f_blocks * 4096}
    sizes["used_bytes"] = (space.f_blocks - space.f_bfree) * 4096
    [member] = info(striped.members[1])
    assert member.items() >= (sizes | {"mounted_on": str(striped.path), "in_use": True}).items()
    striped.unmount()
    for device in info(*striped.devices):
        assert "mounted_on" not in device and not device["in_use"]
        assert "size_bytes" not in device if ENCRYPTED else device.items() >= sizes.items()
    assert "size_bytes" not in info(striped.members[1])[0]
    assert run(GPUNVME, "stat", striped.meta).stdout == run(GPUNVME, "info", striped.meta).stdout


def test_what_is_no_volume_fails_and_the_rest_are_still_shown(striped, scratch):
    (scratch / "empty").touch()
    os.mkfifo(scratch / "pipe")
    result = run(GPUNVME, "info", "empty", "pipe", striped.meta, "none", cwd=scratch, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 3
    assert "empty: not a gpunvme volume" in result.stderr and "metadata" in result.stdout


def test_a_missing_devices_error_gives_the_uuid(striped):
    for devices in (striped.devices[:2], striped.members):
        result = run(MOUNT, ",".join(map(str, devices)), striped.path, check=False)
        assert "is missing" in result.stderr and info(striped.meta)[0]["uuid"] in result.stderr


def test_the_label_changes_mounted_or_not_and_stays_text(striped):
    odd = 'é "a"\n/b' + "x" * 54
    run(GPUNVME, "label", odd, striped.source)
    assert info(striped.source) == info(*striped.devices)
    assert labels(striped) == {odd}
    properties = run(GPUNVME, "info", "--udev", striped.meta).stdout.splitlines()
    assert len(properties) == 7 and properties[-1].startswith(
        r"ID_FS_LABEL_ENC=é\x20\x22a\x22\x0a\x2f"
    )
    striped.mount()
    for label, name in (("", striped.members[0]), ("new", striped.path)):
        run(GPUNVME, "label", label, name)
        assert labels(striped) == {label}
    striped.kill()
    assert labels(striped) == {"new"}


def test_a_mount_is_found_by_any_device_under_any_name(make_volume, scratch):
    volume, other = (make_volume(members=2).format("-L", "old", size="16M") for _ in range(2))
    first, second = volume.members
    volume.members = [first]
    volume.mount(f"device={second}")
    volume.members = [first, second]
    other.mount()
    os.link(second, scratch / "link")
    for name in (second, scratch / "link"):
        assert info(name)[0]["mounted_on"] == str(volume.path)
        run(GPUNVME, "label", name.name, name)
        assert labels(volume) == {name.name}
        assert run(RESIZE, name).stdout.startswith("still")
    for words in ([GPUNVME, "label", "both"], [RESIZE]):
        assert "one volume at a time" in run(*words, volume.path, other.path, check=False).stderr

    first.rename(scratch / "moved")
    run(MKFS, "--size", "16M", first)
    run(GPUNVME, "label", "newcomer", first)
    newcomer, moved = info(first, scratch / "moved")
    (scratch / "moved").replace(first)
    assert newcomer["label"] == "newcomer" and "mounted_on" not in newcomer
    assert (moved["label"], moved["mounted_on"]) == ("link", str(volume.path))


def test_a_refused_label_changes_nothing(striped):
    def refusal(*words):
        result = run(GPUNVME, "label", *words, check=False)
        assert result.returncode and labels(striped) == {"old"}
        return result.stderr

    assert "give the label" in refusal("new")
    assert "is missing" in refusal("new", *striped.members)
    assert "64 bytes" in refusal("x" * 64, *striped.devices)
    assert "limit is 63" in refusal("x" * 5000, striped.mount().path)
    assert "read-only" in refusal("new", striped.remount("ro").path)
    striped.remount("rw").daemon.kill()
    striped.wait(-signal.SIGKILL)
    assert "daemon has died" in refusal("new", striped.path)


def test_another_user_may_neither_label_nor_grow(needs_root, striped):
    striped.mount("allow_other")
    # The checkout may be closed to that user.
    stranger = ["setpriv", f"--reuid={NOBODY}", "--inh-caps=+dac_read_search"]
    stranger += ["--ambient-caps=+dac_read_search"]
    for words in (["gpunvme", "label", "new"], ["resize.gpunvme"]):
        result = run(*stranger, BUILD / "bin" / words[0], *words[1:], striped.path, check=False)
        assert result.returncode == 1 and "only root" in result.stderr
