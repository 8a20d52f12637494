"""A library write that is to be synchronous is kept, with no gnv_fsync()."""

import os

import pytest
from probes import store
from volume import MIB, MOUNT, run

OFFSET, LENGTH = 100, 300_000


def write_by_view(client):
    assert client("writable", OFFSET, LENGTH)[0] == 0
    assert client("store", OFFSET, LENGTH) == [LENGTH]
    return [LENGTH] if client("put") == [0] else None


WRITES = {
    "host": lambda client: client("write", OFFSET, LENGTH, "shared"),
    "stream": lambda client: client("stream_write", OFFSET, LENGTH),
    "view": write_by_view,
}
CASES = [
    *((path, "O_DSYNC") for path in ("local", "proxy", "direct")),
    *((path, how) for path in ("local", "proxy") for how in ("mount", "remount")),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("route, how", CASES)
def test_a_synchronous_write_is_kept(make_ssd, make_volume, start, request, route, how, write):
    devices = [make_ssd(size=32 * MIB).address] if route == "direct" else None
    volume = make_volume(devices=devices).format(size=None if devices else "32M")
    volume.mount("commit=3600", "sync" if how == "mount" else "async")
    old = store(volume / "file", MIB)
    oflags = os.O_RDWR | getattr(os, how, 0)
    client = start(
        volume / "file", GNV_TEST_OFLAGS=oflags, GPUNVME_PATH=route, GNV_SIMT_BAR="memfd"
    )
    assert client.path == route
    if how == "remount":
        request.getfixturevalue("needs_root")
        run(MOUNT, volume.source, volume.path, "-o", "remount,sync")
    assert WRITES[write](client) == [LENGTH]
    volume.kill()
    client.kill()
    expected = old[:OFFSET] + b"W" * LENGTH + old[OFFSET + LENGTH :]
    assert (volume.mount() / "file").read_bytes() == expected
