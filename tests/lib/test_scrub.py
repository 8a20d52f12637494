"""gpunvme scrub on a mounted volume."""

import json
import os
import pty
import subprocess

from probes import BLOCK, GPUNVME, find_block, flip_bit, run_as_nobody, store
from volume import MIB, find_metadata, run


def scrub(path):
    result = run(GPUNVME, "scrub", "--json", path, check=False)
    return result.returncode, json.loads(result.stdout)


def test_scrub_names_each_damaged_file_though_it_is_cached(volume):
    (volume / "models").mkdir()
    names = ["models/a\nb", "sound", "c"]
    files = [store(volume / name, 6 * MIB, seed) for seed, name in enumerate(names)]
    assert scrub(volume.path) == (
        0,
        {"ok": True, "inodes": 5, "data_bytes": 18 * MIB, "damage": []},
    )

    places = [
        find_block(volume.members[0], files[0][5 * MIB :]),
        find_block(volume.members[0], files[2]),
    ]
    for place in places:
        flip_bit(volume.members[0], place + 7)
    status, report = scrub(volume / "models")
    assert (status, report["ok"], report["data_bytes"]) == (4, False, 18 * MIB)
    assert report["damage"] == [
        {"kind": "data", "file": "/models/a\nb", "offset": 5 * MIB, "length": BLOCK},
        {"kind": "data", "file": "/c", "offset": 0, "length": BLOCK},
    ]
    assert scrub(volume / "sound")[0] == 0
    assert scrub(volume / "c")[1]["damage"] == report["damage"][1:]
    lines = run(GPUNVME, "scrub", volume.path, check=False).stdout.splitlines()
    assert len(lines) == 3 and lines[0].startswith("/models/a\\x0ab: 4096 bytes at 5242880")
    for place in places:
        flip_bit(volume.members[0], place + 7)


def test_scrub_finds_a_damaged_node_that_the_daemon_has_cached(volume):
    store(volume / "a-name-to-find-the-leaf-by", 1)
    image = volume.members[0]
    place = find_metadata(image, b"a-name-to-find-the-leaf-by")[0]
    flip_bit(image, place)
    status, report = scrub(volume.path)
    assert status == 4 and report["damage"][0]["kind"] == "metadata"
    flip_bit(image, place)


def test_scrub_raises_no_alarm_while_files_change(volume):
    script = "while :; do head -c 9M /dev/urandom >a; sync a; mv a b; truncate -s 1000 b; done"
    writer = subprocess.Popen(["sh", "-c", script], cwd=volume.path, start_new_session=True)
    try:
        assert all(scrub(volume.path)[0] == 0 for _ in range(100))
    finally:
        os.killpg(writer.pid, 9)
        writer.wait()
    volume.kill()


def test_scrub_shows_progress_on_a_terminal_only(volume):
    store(volume / "file", 20 * MIB)
    assert run(GPUNVME, "scrub", volume.path).stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run([GPUNVME, "scrub", volume.path], stderr=theirs, stdout=-1, check=True)
    assert b"scrubbing: " in os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)


def test_scrub_refuses_other_file_systems_and_other_users(make_volume, scratch, needs_root):
    assert "not on a mounted gpunvme" in run(GPUNVME, "scrub", scratch, check=False).stderr
    volume = make_volume().format().mount("allow_other")
    result = run_as_nobody(scratch, GPUNVME, "scrub", volume.path, check=False)
    assert result.returncode == 1 and "only root" in result.stderr
