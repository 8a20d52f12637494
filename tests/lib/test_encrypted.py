"""Where an encrypted volume's keys and plaintext go, as a client reads and writes it."""

import json

import ciphertext
import pytest
from key_hunt import assert_protected, places_of
from probes import BLOCK, GPUNVME, WRITING, crc32c, run_checks, store
from volume import CHEAP, KEY, run

SIZE = 24 * BLOCK + 5


@pytest.fixture(params=["aes-256-xts"])
def locked(request, needs_root, scratch, make_ssd, make_volume):
    """An encrypted volume on an SSD, with a file that the client opens and one that it does not."""
    key, ssd = scratch / "key", make_ssd()
    key.write_bytes(KEY)
    volume = make_volume(devices=[ssd.address], fsck=False)
    volume.format("--key-file", key, "--cipher", request.param, *CHEAP, size=None)
    volume.mount(f"key_file={key}")
    volume.data = store(volume / "file", SIZE)
    store(volume / "other", 1)
    volume.file_key, other, meta = (
        ciphertext.derived_key(ssd.image, KEY, ino)
        for ino in ((volume / "file").stat().st_ino, (volume / "other").stat().st_ino, 0)
    )
    with open(ssd.image, "rb") as image:
        volume.other_keys = [other, meta, ciphertext.volume_key(image.read(BLOCK), KEY)[0]]
    assert json.loads(run(GPUNVME, "stat", "--json", volume.path).stdout)["cipher"] == request.param
    return volume


def test_a_client_on_proxy_gets_no_key(locked, start):
    client = start(locked / "file", GPUNVME_PATH="proxy")
    assert client("read", 0, SIZE, "device") == [SIZE, crc32c(locked.data)]
    assert client("view")[:2] == [0, "proxy"]
    assert client("kernel", 0, SIZE) == [0, crc32c(locked.data)]
    assert not places_of(client.process.pid, locked.file_key, *locked.other_keys)


@pytest.mark.parametrize("locked", ["aes-256-xts", "aes-128-xts"], indirect=True)
def test_a_gpu_has_its_files_key_only_while_it_needs_it(locked, start):
    client = start(locked / "file", GNV_SIMT_BAR="memfd", **WRITING)
    pid, key, crc = client.process.pid, locked.file_key, crc32c(locked.data)
    assert client("view")[:2] == [0, "direct"]
    assert client("kernel", 0, SIZE) == [0, crc]
    # The simulator's device memory is ordinary memory.
    assert sorted(protected for protected, _ in places_of(pid, key)) == [False, True]
    assert client("put") == [0]
    assert not places_of(pid, key)
    assert client("stream", 0, SIZE) == [SIZE, crc]
    assert_protected(pid, key)  # in the lease that it shares with host calls, and not on the GPU
    for memory in ("", "shared", "device"):
        assert client("write", SIZE, 80000, memory) == [80000]
        assert client("read", 0, SIZE, memory) == [SIZE, crc]
    assert_protected(pid, key)  # host calls keep their lease
    assert not places_of(pid, *locked.other_keys)
    assert not places_of(locked.pid, key)
    assert (locked / "file").read_bytes() == locked.data + b"W" * 80000


def test_device_memorys_plaintext_never_passes_through_staging(locked, start):
    def is_staged(plaintext):
        return any("gpunvme-dma" in where for _, where in places_of(client.process.pid, plaintext))

    client = start(locked / "file", **WRITING)  # with no peer DMA
    assert client("read", 7, SIZE, "device") == [SIZE - 7, crc32c(locked.data[7:])]
    assert client("write", 32 * BLOCK, 32 * BLOCK, "device") == [32 * BLOCK]
    assert not is_staged(locked.data[BLOCK : BLOCK + 16] + b"W" * 16)
    assert client("read", 0, SIZE) == [SIZE, crc32c(locked.data)]
    assert is_staged(locked.data[BLOCK : BLOCK + 16])


def test_a_gpu_is_set_up_before_a_read_takes_the_only_slot(scratch, make_ssd, make_volume):
    key = scratch / "key"
    key.write_bytes(KEY)
    volume = make_volume(devices=[make_ssd(depth_limit=2).address], fsck=False)
    volume.format("--key-file", key, *CHEAP, size=None).mount(f"key_file={key}")
    run_checks("batch", volume.path, "direct", shrink=256, GNV_SIMT_BAR="memfd")
