"""The udev rule and the units, in one boot and shutdown of a real systemd. See `boot`."""

import contextlib
import json
import os
import shutil

import pytest
from ssd.machine import SSD, Machine
from ssd.ssd import Ssd
from volume import BUILD, MIB, ROOT, Volume, run

ABSENT = "0000:05:00.0"  # it has a volume, but cannot be bound
LABEL = "my models/é"

UNITS = {
    "system.conf": """
        [Manager]
        DefaultEnvironment=GPUNVME_SYSROOT=/data/machine GPUNVME_TEST_SSDS=/data
    """,
    "system/sysinit.target.d/early.conf": """
        [Unit]
        Wants=systemd-journald.service systemd-journal-flush.service late.service
        Wants=systemd-udevd.service systemd-udev-trigger.service
        Wants=systemd-udevd-control.socket systemd-udevd-kernel.socket
    """,
    "system/test.service": """
        [Unit]
        SuccessAction=poweroff
        FailureAction=poweroff
        [Service]
        Type=oneshot
        ExecStart=bash -ex /data/script
        StandardOutput=file:/data/out
        StandardError=file:/data/trace
    """,
    "system/systemd-udev-trigger.service.d/own.conf": """
        [Service]
        ExecStart=
        ExecStart=udevadm trigger --action=add {first} {single}
    """,
    # The rest of the striped volume appears only after its mount has begun.
    "system/late.service": """
        [Unit]
        DefaultDependencies=no
        [Service]
        ExecStart=sh -c 'until systemctl is-active srv-striped.mount | grep -q ^activating; \\
            do sleep 0.05; done; sleep 0.3; udevadm trigger --action=add {second} {meta}'
    """,
    "system/gpunvme-scrub@.timer.d/soon.conf": """
        [Timer]
        OnActiveSec=10ms
        AccuracySec=1ms
        RandomizedDelaySec=0
    """,
    # It keeps a file open and unsynced until the shutdown stops it.
    "system/writer.service": """
        [Service]
        Type=forking
        ExecStart=sh -c 'exec 3>/srv/striped/open; cat /data/noise >&3; sleep 1000 &'
    """,
}

FSTAB = f"""
    LABEL=my\\040models/é /srv/striped gpunvme commit=3600 0 0
    UUID={{uuid}} /srv/single gpunvme commit=3600 0 2
    {SSD} /srv/ssd gpunvme commit=3600,x-systemd.requires=gpunvme-bind@{SSD}.service 0 0
    {ABSENT} /srv/absent gpunvme nofail,x-systemd.requires=gpunvme-bind@{ABSENT}.service 0 0
"""

SCRIPT = """
    mounts() {{ findmnt -rno TARGET,FSTYPE -t fuse.gpunvme,fuseblk.gpunvme | sort | xargs; }}
    mounts
    lsblk -Jdo FSTYPE,LABEL,UUID {first} {second} {meta} {single} | tr -d '\\n'; echo
    systemctl is-active "systemd-fsck@$(systemd-escape -p /dev/disk/by-uuid/{uuid})"

    systemctl enable --now gpunvme-scrub@srv-striped.timer
    until journalctl -o cat -t gpunvme | grep -o ^clean; do sleep 0.1; done

    umount /srv/striped
    fsck.gpunvme {second} >&2
    mount -t gpunvme 'LABEL={label}' /srv/striped
    umount /srv/striped
    mount -t gpunvme {meta} /srv/striped
    umount /srv/striped
    systemctl start srv-striped.mount
    mount -o remount,ro /srv/striped
    touch /srv/striped/refused || echo refused
    mount -o remount,rw /srv/striped

    gpunvme label renamed /srv/striped
    udevadm settle
    ls /dev/disk/by-label
    gpunvme info {ssd} | grep mounted_on | xargs
    systemctl start writer
    for name in striped single ssd; do cp /data/noise /srv/$name/closed; done
    mounts
"""


def dedent(text):
    return "".join(f"{line.strip()}\n" for line in text.strip().splitlines())


@pytest.fixture
def data(own_mounts, scratch):
    run("mount", "-t", "tmpfs", "none", scratch)
    yield scratch
    run("umount", "--lazy", scratch)


@pytest.fixture
def loops(data):
    with contextlib.ExitStack() as stack:
        devices = {}
        for name in ("first", "second", "meta", "single"):
            run("truncate", "-s", "32M", data / name)
            devices[name] = run("losetup", "--find", "--show", data / name).stdout.strip()
            stack.callback(run, "losetup", "--detach", devices[name])
        yield devices


@pytest.mark.timeout(300)
def test_volumes_are_found_mounted_and_scrubbed_and_a_shutdown_keeps_their_files(data, loops):
    def uuid_of(device):
        return json.loads(run(BUILD / "bin/gpunvme", "info", "--json", device).stdout)[0]["uuid"]

    mkfs = BUILD / "bin/mkfs.gpunvme"
    run(mkfs, "-L", LABEL, "--meta", loops["meta"], loops["first"], loops["second"])
    run(mkfs, loops["single"])
    ssd, absent = (Ssd(data, address, size=32 * MIB) for address in (SSD, ABSENT))
    run(mkfs, ssd.image)
    run(mkfs, absent.image)
    Machine(data / "machine")
    (data / "noise").write_bytes(noise := os.urandom(3 * MIB))
    words = loops | {"uuid": uuid_of(loops["single"]), "label": LABEL, "ssd": SSD}
    files = {f"etc/systemd/{name}": text for name, text in UNITS.items()}
    for name, text in (files | {"etc/fstab": FSTAB, "script": SCRIPT}).items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_text(dedent(text.format(**words)))
    shutil.copy(BUILD / "tests/install/udev.tar", data)
    shutil.copy(BUILD / "tests/ssd/mount.gpunvme", data)

    env = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
    env["GPUNVME_BUILD"] = os.path.relpath(BUILD, ROOT)
    boot = run(
        ROOT / "tests/install/boot", data, *loops.values(), env=env, timeout=200, check=False
    )
    logs = run("journalctl", "-D", data / "journal", "-ocat", check=False).stdout
    logs += run("tail", "-n20", data / "trace", check=False).stdout
    assert boot.returncode == 0, boot.stderr + logs
    lines = (data / "out").read_text().splitlines()
    assert len(lines) == 8, logs
    mounted, listed, *rest = lines
    assert mounted == " ".join(f"/srv/{x} fuseblk.gpunvme" for x in ("single", "ssd", "striped"))
    striped = {"fstype": "gpunvme", "label": LABEL, "uuid": uuid_of(loops["first"])}
    single = {"fstype": "gpunvme", "label": None, "uuid": words["uuid"]}
    assert sorted(json.loads(listed)["blockdevices"], key=single.__eq__) == [striped] * 3 + [single]
    assert rest == ["active", "clean", "refused", "renamed", "mounted_on /srv/ssd", mounted]
    assert (ssd.enables, ssd.shutdowns, absent.enables) == (1, 1, 0)

    kept = {
        (loops["meta"], loops["first"], loops["second"]): ["closed", "open"],
        (loops["single"],): ["closed"],
        (ssd.image,): ["closed"],
    }
    for number, (devices, names) in enumerate(kept.items()):
        with Volume(data / f"after{number}", devices=list(devices)) as volume:
            volume.check()
            volume.mount("ro")
            assert all((volume / name).read_bytes() == noise for name in names)
            volume.unmount()
