"""`gpunvme stat --prometheus`, as promtool reads it."""

import os
import re

from ssd.ssd import make_ssd  # noqa: F401
from volume import BUILD, MIB, run

GPUNVME = BUILD / "bin/gpunvme"


def metrics(path):
    """Gives each series, without its UUID, and its value."""
    text = run(GPUNVME, "stat", "--prometheus", path).stdout
    check = run(BUILD / "tests/install/promtool", "check", "metrics", input=text)
    assert check.stdout + check.stderr == ""
    found = re.findall(r'^gpunvme_(\w+)\{uuid="[-0-9a-f]{36}",?(.*)\} (\S+)$', text, re.M)
    assert len(found) == len(re.findall("^[^#]", text, re.M))
    return {f"{name} {labels}".strip(): float(value) for name, labels, value in found}


def test_traffic_damage_space_and_health_are_reported(make_ssd, make_volume):  # noqa: F811
    ssd = make_ssd(critical_warning=4, size=32 * MIB)
    volume = make_volume(devices=[ssd.address], fsck=False).format(size=None).mount()
    (volume / "file").write_bytes(bytes(range(256)) * (4 * MIB // 256))
    (volume / "damaged").write_bytes(b"\xa7" * 4096)
    volume.unmount()
    with open(ssd.image, "r+b") as image:
        image.seek(image.read().index(b"\xa7" * 4096))
        image.write(b"x")
    volume.mount()
    (volume / "new").write_bytes(bytes(2 * MIB))
    run("sync", volume / "new")
    run(GPUNVME, "cat", volume / "file")
    assert run(GPUNVME, "cat", volume / "damaged", check=False).returncode
    assert run("cat", volume / "damaged", check=False).returncode

    found, space = metrics(volume.path), os.statvfs(volume.path)
    assert 4 * MIB <= found['read_bytes_total by="library"'] < 5 * MIB
    assert 2 * MIB <= found['written_bytes_total by="mount"'] < 3 * MIB
    assert found['errors_total by="library"'] == found['errors_total by="mount"'] == 1
    assert (found["damaged_blocks_total"], found["inodes"], found["read_only"]) == (1, 4, 0)
    assert found["size_bytes"] == space.f_blocks * 4096
    assert found["free_bytes"] == space.f_bavail * 4096
    health = {"up": 1, "resets_total": 0, "critical_warning": 4, "temperature_celsius": 37}
    health |= {"spare_ratio": 0.97, "endurance_used_ratio": 0.04, "media_errors_total": 513}
    assert {name: found[f'ssd_{name} device="{ssd.address}"'] for name in health} == health


def test_labels_and_paths_stay_text(make_volume):
    volume = make_volume().format("-L", os.fsdecode(b'a"} 1\nb\\n%s\xff'), size="16M").mount()
    (folder := volume / 'é"\n\\').mkdir()
    labels = rf'label="a\"}} 1\nb\\n%s\\xff",path="{volume.path}/é\"\n\\"'
    assert metrics(folder)[f"volume_info {labels}"] == 1


def test_a_failure_prints_no_metric():
    result = run(GPUNVME, "stat", "--prometheus", "/", check=False)
    assert (result.returncode, result.stdout) == (1, "") and "not on a mounted" in result.stderr
