"""The queues that views get by default, and the sectors that their commands name."""

import errno

import pytest
from probes import BLOCK, NO_VERIFY, crc32c, find_block, store
from ssd.ssd import CLIENTS


@pytest.mark.parametrize(
    "nssds, fields, nqueues",
    [(1, {}, 4), (3, {}, 2), (3, {"depth_limit": 256}, 4), (1, {"depth_limit": 16}, 8)],
)
def test_default_queues_follow_the_ssds(nssds, fields, nqueues, make_ssd, make_volume, start):
    ssds = [make_ssd(nqueues=32, **fields) for _ in range(nssds)]
    volume = make_volume(devices=[ssd.address for ssd in ssds]).format(size=None).mount()
    data = store(volume / "file", 300 * BLOCK)
    client = start(volume / "file", GPUNVME_PATH="direct", GNV_SIMT_BAR="memfd")
    before = [ssd.client_queues for ssd in ssds]
    assert client("stream", 0, len(data)) == [len(data), crc32c(data)]
    assert [ssd.client_queues for ssd in ssds] == [count + nqueues for count in before]


@pytest.mark.parametrize("call", ["kernel", "tickets"])
def test_an_unverified_read_fetches_only_its_sectors(call, make_ssd, make_volume, start):
    """Sector 3 of the file cannot be read, so a command that names it fails."""
    ssd = make_ssd(faulty_queues=CLIENTS)
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    data = store(volume / "file", 2 * BLOCK)
    ssd.bad_lba, ssd.bad_nlbas = find_block(ssd.image, data) // 512 + 3, 1
    unverified = start(volume / "file", GPUNVME_PATH="direct", **NO_VERIFY)
    verified = start(volume / "file", GPUNVME_PATH="direct")
    assert unverified("view")[0] == verified("view")[0] == 0
    for off, n in [(0, 1536), (1535, 1), (2048, 1), (2050, BLOCK)]:
        assert unverified(call, off, n) == [0, crc32c(data[off : off + n])]
        assert verified(call, off, n)[0] == -errno.EIO
    for off, n in [(0, 1537), (2047, 1)]:
        assert unverified(call, off, n)[0] == -errno.EIO
