"""Each way in which the library writes clears setuid and setgid as write(2) does."""

import os

import pytest
from probes import WRITING, store
from volume import MIB

TEAM = 2000
NO_FSETID = ["setpriv", "--bounding-set=-fsetid", "--inh-caps=-fsetid"]
WRITES = {
    "host": [("write", 0, MIB)],
    "stream": [("stream_write", 0, MIB)],
    "view": [("writable", 0, MIB), ("store", 0, MIB), ("put",)],
}


@pytest.mark.parametrize(
    "wrapper, after",
    [
        ([], [0o6666, 0o2666, 0o6776]),
        (NO_FSETID, [0o666, 0o666, 0o776]),
        ([*NO_FSETID, f"--groups={TEAM}"], [0o2666, 0o2666, 0o776]),
        (["unshare", "--map-root-user"], [0o666, 0o666, 0o776]),
    ],
    ids=["root", "stranger", "member", "container"],
)
def test_a_write_clears_what_the_writer_may_not_keep(
    make_volume, start, needs_root, wrapper, after
):
    path = make_volume().format().mount("allow_other") / "file"
    store(path, MIB)
    os.chown(path, 0, TEAM)
    client = start(path, wrapper=wrapper, **WRITING)
    for name, calls in WRITES.items():
        for before, wanted in zip([0o6666, 0o2666, 0o6776], after, strict=True):
            path.chmod(before)
            assert all(client(*call)[0] in (0, MIB) for call in calls)
            assert path.stat().st_mode & 0o7777 == wanted, f"{name}, from {before:o}"
