"""The direct and relay paths on emulated SSDs that are limited, or that misbehave."""

import errno
import subprocess
from pathlib import Path

import pytest
import volume as programs  # make_ssd swaps its MOUNT
from probes import (
    BLOCK,
    GPUNVME,
    REQUIRE_DIRECT,
    WRITING,
    crc32c,
    find_block,
    held,
    holds_nothing,
    run_as_nobody,
    store,
)
from ssd.ssd import ALWAYS, CLIENTS
from volume import run, wait_until

SIZE = 40 * BLOCK + 17
DELETE_SQ = 0


@pytest.fixture
def rig(make_ssd, make_volume, monkeypatch):
    """Makes (ssd, the path of a file on it, the file's CRC). Faults hit clients' queues only."""
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")

    def make(*options, **fields):
        ssd = make_ssd(faulty_queues=CLIENTS, **fields)
        make.volume = make_volume(devices=[ssd.address]).format(size=None).mount(*options)
        make.data = store(make.volume / "file", SIZE)
        return ssd, make.volume / "file", crc32c(make.data)

    return make


def reads_right(client, crc):
    return all(client("read", 0, SIZE, kind) == [SIZE, crc] for kind in ("", "shared", "device"))


def test_the_daemon_serves_none_of_a_direct_read(rig, start):
    ssd, file, crc = rig()
    client = start(file, **REQUIRE_DIRECT)
    assert client("view")[:2] == [0, "direct"] and reads_right(client, crc)
    own_reads = ssd.reads - ssd.client_reads
    assert client("kernel", 0, SIZE) == [0, crc] and reads_right(client, crc)
    assert ssd.reads - ssd.client_reads == own_reads
    assert held(file)["proxy_blocks"] == 0


@pytest.mark.parametrize("granted", [1, 2, 8])
def test_later_clients_get_proxy_when_the_queues_run_out(granted, rig, start):
    _, file, crc = rig(nqueues=granted)
    clients = [start(file) for _ in range(granted)]
    assert [client.path for client in clients] == ["direct"] * (granted - 1) + ["proxy"]
    assert "no queue free" in clients[-1].reason
    for client in (clients[0], clients[-1]):
        assert reads_right(client, crc)
        assert client("view")[:2] == [0, "proxy"] and "queue" in client.line
        assert client("kernel", 0, SIZE) == [0, crc]
    if granted > 1:
        clients[0].exit()
        wait_until(lambda: start(file).path == "direct", "the queue is free again")


def test_unmappable_doorbells_mean_relay(rig, start):
    _, file, crc = rig(doorbells_mappable=0)
    client = start(file)
    assert client.path == "relay" and "doorbells" in client.reason
    assert client("view")[:2] == [0, "relay"]
    assert client("kernel", 0, SIZE) == [0, crc] and reads_right(client, crc)
    assert start(file, **REQUIRE_DIRECT).process.wait() == 1


def test_a_gpu_that_may_not_ring_gets_relay_or_a_refusal(rig, start):
    _, file, _ = rig()
    client = start(file, GNV_SIMT_REFUSE_IOMEMORY=1)
    assert client("view")[:2] == [0, "relay"] and "PeerMappingOverride" in client.line
    strict = start(file, GNV_SIMT_REFUSE_IOMEMORY=1, **REQUIRE_DIRECT)
    assert strict.path == "direct"
    assert strict("view")[0] == -errno.ENOTSUP and "PeerMappingOverride" in strict.line


def test_without_dma_buf_a_view_stages_in_host_memory(rig, start, monkeypatch):
    _, file, crc = rig()
    monkeypatch.delenv("GNV_SIMT_BAR")
    client = start(file)
    assert client("view")[:2] == [0, "direct"] and "staged in host memory" in client.line
    assert client("kernel", 0, SIZE) == [0, crc]


def test_a_low_locked_memory_limit_means_proxy(rig, start):
    _, file, crc = rig(pin_limit_bytes=12 << 20)
    client = start(file)
    assert client.path == "proxy" and "limit" in client.reason
    assert reads_right(client, crc)


def test_only_the_trusted_drive_the_ssd(rig, start, scratch, needs_root):
    _, file, crc = rig("allow_other", "direct_group=4242")
    rig.volume.path.chmod(0o755)
    file.chmod(0o644)

    def stat(*groups):
        result = run_as_nobody(scratch, GPUNVME, "stat", file, group=65534, extra_groups=groups)
        return result.stdout.split()

    assert "proxy" in stat() and "direct_group=GID," in stat()
    assert "direct" in stat(7, 4242)


@pytest.mark.parametrize("fault", ["misdirect_dma", "drop_doorbells", "drop_completions"])
def test_the_probe_refuses_a_route_that_does_not_deliver(fault, rig, start):
    ssd, file, crc = rig()
    setattr(ssd, fault, ALWAYS)
    client = start(file, GPUNVME_TIMEOUT_MS=1000)
    assert client.path == "proxy" and "a test read" in client.reason
    assert reads_right(client, crc)


def test_a_kernels_route_is_probed_too(rig, start):
    ssd, file, crc = rig()
    client = start(file)
    assert reads_right(client, crc)
    ssd.misdirect_dma = 1
    assert client("view")[:2] == [0, "proxy"] and "by a kernel gave the wrong bytes" in client.line
    assert client("kernel", 0, SIZE) == [0, crc]


def test_the_checksum_catches_dma_that_goes_astray_later(rig, start):
    ssd, file, _ = rig()
    client = start(file)
    assert client("view")[:2] == [0, "direct"]
    ssd.misdirect_dma = 1
    for kind in ("", "shared", "device"):
        assert client("read", 0, SIZE, kind)[0] == -errno.EIO
    assert client("kernel", 0, SIZE)[0] == -errno.EIO


def test_a_media_error_fails_one_range_of_eight(rig, start):
    ssd, file, _ = rig()
    ssd.bad_lba, ssd.bad_nlbas = find_block(ssd.image, rig.data[3 * BLOCK :]) // 512, 1
    expected = [BLOCK] * 3 + [-errno.EIO] + [BLOCK] * 4
    assert start(file)("ranges", 8, BLOCK) == [-errno.EIO, *expected]


@pytest.mark.parametrize("path", ["direct", "relay"])
@pytest.mark.parametrize("fault", ["drop_doorbells", "drop_completions"])
def test_silence_is_a_timeout_that_frees_nothing(fault, path, rig, start):
    ssd, file, crc = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=1500, GPUNVME_PATH=path)
    assert client("view")[:2] == [0, path]
    before = (ssd.mappings, ssd.client_queues)
    setattr(ssd, fault, ALWAYS)
    assert client("read", 0, SIZE)[0] == -errno.ETIMEDOUT
    assert client("kernel", 0, SIZE)[0] == -errno.ETIMEDOUT
    assert (ssd.mappings, ssd.client_queues) == before
    setattr(ssd, fault, 0)
    assert client("put")[0] == -errno.ETIMEDOUT
    assert reads_right(client, crc)
    assert client("view")[:2] == [0, path] and client("kernel", 0, SIZE) == [0, crc]


def test_a_stream_call_works_after_one_that_timed_out(rig, start):
    ssd, file, crc = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=1000)
    assert client("stream", 0, SIZE) == [SIZE, crc]
    ssd.drop_completions = ALWAYS
    assert client("stream", 0, SIZE)[0] == -errno.ETIMEDOUT
    ssd.drop_completions = 0
    assert client("stream", 0, SIZE) == [SIZE, crc]


def test_a_host_call_never_returns_with_dma_to_its_buffer_outstanding(rig, start):
    ssd, file, crc = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=1500)
    ssd.stall = 1
    client.send("read", 0, SIZE, "shared")
    wait_until(lambda: ssd.commands_held, "the SSD holds the read")
    assert client.receive()[0] == -errno.ETIMEDOUT
    assert ssd.commands_held == 0 and ssd.client_queues == 0
    ssd.stall = 0
    assert reads_right(client, crc)


def reset(ssd, file):
    """The daemon finds the fatal status when it next needs the SSD."""
    enables = ssd.enables
    ssd.fatal = 1
    store(file.with_name("other"), BLOCK)
    assert ssd.enables > enables


def test_a_host_call_rides_out_a_reset(rig, start):
    ssd, file, crc = rig(timeout_ms=2000)
    client = start(file)
    ssd.stall = 1
    client.send("read", 0, SIZE, "shared")
    wait_until(lambda: ssd.commands_held, "the SSD holds the read")
    reset(ssd, file)
    ssd.stall = 0
    assert client.receive() == [SIZE, crc]


def test_after_a_reset_an_old_tail_runs_no_command(rig, start):
    ssd, file, crc = rig(nqueues=4, timeout_ms=2000)
    old = start(file, GPUNVME_TIMEOUT_MS=1500)
    assert old("view")[:2] == [0, "direct"] and old("kernel", 0, SIZE) == [0, crc]
    reset(ssd, file)

    new = start(file)
    assert new.path == "direct" and reads_right(new, crc)
    assert start(file).path == "proxy", "the old client's two IDs must not be given out"
    reads = ssd.client_reads
    assert old("kernel", 0, SIZE)[0] == -errno.ETIMEDOUT
    assert ssd.client_reads == reads
    assert old("put")[0] == -errno.ETIMEDOUT and "reset" in old.line
    assert old("view")[:2] == [0, "direct"] and old("kernel", 0, SIZE) == [0, crc]


def test_a_pulled_ssd_gives_errors(make_ssd, make_volume, start):
    ssd = make_ssd(timeout_ms=1000)
    volume = make_volume(devices=[ssd.address], fsck=False).format(size=None).mount()
    store(volume / "file", SIZE)
    volume.remount("ro")
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=1500)
    assert client("view")[:2] == [0, "direct"] and client("read", 0, SIZE)[0] == SIZE
    ssd.pulled = 1
    assert client("read", 0, SIZE, "shared")[0] in (-errno.ETIMEDOUT, -errno.ENODEV)
    assert client("read", 0, SIZE)[0] in (-errno.EIO, -errno.ENODEV)
    assert client("kernel", 0, SIZE)[0] == -errno.ETIMEDOUT
    assert client("put")[0] == -errno.ETIMEDOUT
    client.exit()
    wait_until(lambda: holds_nothing(volume / "file"), "the daemon holds nothing")
    volume.kill()


def test_a_client_with_the_doorbells_keeps_the_next_daemon_away(rig, start):
    ssd, file, crc = rig()
    client = start(file)
    assert client.path == "direct"
    rig.volume.kill()
    refusal = run(programs.MOUNT, ssd.address, rig.volume.path, check=False)
    assert refusal.returncode != 0 and "doorbells" in refusal.stderr
    client.exit()
    rig.volume.mount()
    assert reads_right(start(file), crc)


def test_a_daemon_that_ends_keeps_the_bar_on_while_a_client_has_the_doorbells(rig, start):
    ssd, file, crc = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=1000)
    assert client("view")[:2] == [0, "direct"]
    rig.volume.daemon.terminate()
    wait_until(lambda: "stays open until" in rig.volume.log, "the daemon waits for the client")
    assert client("kernel", 0, SIZE)[0] == -errno.ETIMEDOUT
    assert (ssd.decoding, ssd.bus_master, ssd.shutdowns) == (1, 0, ssd.enables)
    client.exit()
    rig.volume.wait()
    assert ssd.decoding == 0
    rig.volume.mount()
    assert reads_right(start(file), crc)


@pytest.mark.parametrize("umount", [["umount", "-i"], [GPUNVME, "umount"]], ids=["bare", "helper"])
def test_umount_does_not_wait_for_a_program_that_only_keeps_a_buffer(
    umount, own_mounts, make_ssd, make_volume, start
):
    ssds = [make_ssd(), make_ssd()]
    volume = make_volume(devices=[ssd.address for ssd in ssds]).format(size=None).mount()
    data = store(volume / "file", SIZE)
    client = start(volume / "file", **REQUIRE_DIRECT)
    assert client("read", 0, SIZE, "shared") == [SIZE, crc32c(data)] and client("close") == [0]
    with subprocess.Popen([*umount, volume.path]) as unmounting:
        try:
            assert unmounting.wait(30) == 0
            for ssd in ssds:
                assert (ssd.decoding, ssd.bus_master, ssd.shutdowns) == (1, 0, ssd.enables)
        finally:
            client.exit()  # no signal ends a umount that waits for the daemon
    volume.wait()
    assert [ssd.decoding for ssd in ssds] == [0, 0]


def test_a_client_can_let_go_of_a_detached_mount_whose_daemon_waits_for_it(rig, start):
    _, file, _ = rig()
    client = start(file, **REQUIRE_DIRECT)
    run("fusermount3", "-u", "-z", rig.volume.path)
    rig.volume.daemon.terminate()
    wait_until(lambda: "stays open until" in rig.volume.log, "the daemon waits for the client")
    client.send("read", 0, SIZE)
    if not client.answers_within(30):
        rig.volume.daemon.kill()
        pytest.fail("the client and the daemon wait for each other")
    assert client.receive()[0] == -errno.ENOTCONN
    assert client("close") == [0]
    rig.volume.wait()


def test_an_ssd_that_cannot_be_stopped_under_a_client_touches_nothing_afterwards(
    make_ssd, make_volume, start
):
    ssd = make_ssd(faulty_queues=CLIENTS)
    volume = make_volume(devices=[ssd.address], fsck=False).format(size=None).mount()
    data = store(volume / "file", SIZE)
    client = start(volume / "file", GPUNVME_TIMEOUT_MS=1000, **REQUIRE_DIRECT, **WRITING)
    ssd.stall, ssd.ignore_disable, ssd.refused_admin_opcode = 1, 1, DELETE_SQ
    assert client("write", 0, 32 * BLOCK, "shared")[0] < 0
    assert ssd.commands_held and (ssd.bus_master, ssd.function_resets) == (0, 0)
    ssd.stall = 0
    with pytest.raises(OSError, match="Input/output|Read-only|No such device"):
        store(volume / "other", SIZE)
    client.exit()
    run("fusermount3", "-u", volume.path)
    volume.wait(status=32)
    assert (ssd.client_writes, ssd.dma_faults) == (0, 0)
    ssd.refused_admin_opcode = 0x100
    assert (volume.mount() / "file").read_bytes() == data


def test_a_media_error_fails_one_entry_of_a_batch(rig, start):
    ssd, file, _ = rig()
    ssd.bad_lba, ssd.bad_nlbas = find_block(ssd.image, rig.data[3 * BLOCK :]) // 512, 1
    client = start(file)
    assert client("batch", 8, BLOCK)[:9] == [-errno.EIO] + [BLOCK] * 3 + [-errno.EIO] + [BLOCK] * 4
    assert f"bytes at {3 * BLOCK} failed" in client.line


def test_a_batch_of_small_reads_fills_the_queue(rig, start):
    ssd, file, _ = rig()
    store(file, 1024 * BLOCK)
    client = start(file)
    ssd.stall = 1
    client.send("batch", 1024, BLOCK)
    wait_until(lambda: ssd.commands_held >= 250, "the SSD holds a queue's worth of reads")
    ssd.stall = 0
    assert client.receive() == [0] + [BLOCK] * 1024


@pytest.mark.parametrize("ending", ["answer", "reset", "timeout"])
def test_threads_that_sleep_for_slots_and_commands_all_learn_the_outcome(ending, rig, start):
    """Three slots for 40 threads, and no queue to spare."""
    ssd, file, _ = rig(depth_limit=4, nqueues=2, timeout_ms=2000)
    client = start(file, GPUNVME_TIMEOUT_MS=400 if ending == "timeout" else 30000)
    ssd.stall = 1
    client.send("crowd", 40, BLOCK)
    if ending == "timeout":
        results = set(client.receive())
        assert -errno.ETIMEDOUT in results and results <= {-errno.ETIMEDOUT, -errno.EIO}
    else:
        wait_until(lambda: ssd.commands_held == 3, "the SSD holds a queue's worth of reads")
    if ending == "reset":
        reset(ssd, file)
    ssd.stall = 0
    assert (client("crowd", 40, BLOCK) if ending == "timeout" else client.receive()) == [BLOCK] * 40


def test_a_batch_rides_out_a_reset(rig, start):
    ssd, file, _ = rig(timeout_ms=2000)
    client = start(file)
    ssd.stall = 1
    client.send("batch", 1024, 100)
    wait_until(lambda: ssd.commands_held, "the SSD holds the reads")
    reset(ssd, file)
    ssd.stall = 0
    assert client.receive() == [0] + [100] * 1024


def test_a_silent_ssd_costs_a_batch_one_timeout(rig, start):
    ssd, file, _ = rig()
    client = start(file, GPUNVME_TIMEOUT_MS=500)
    reads, ssd.drop_completions = ssd.client_reads, ALWAYS
    assert client("batch", 5000, 10)[:5001] == [-errno.ETIMEDOUT] * 5001
    assert ssd.client_reads - reads < 256


def test_queues_are_on_the_numa_node_of_their_ssd_or_gpu(rig, start, scratch):
    def policies(pid, name):
        lines = Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
        return sorted(line.split()[1] for line in lines if name in line)

    _, file, crc = rig()
    client = start(file)
    assert client("read", 0, SIZE, "shared") == [SIZE, crc]
    assert policies(client.process.pid, "gpunvme-dma") == ["prefer:0"] * 2
    assert "prefer:0" in policies(rig.volume.pid, "anon=")

    store(scratch / "plain", BLOCK)
    local = start(scratch / "plain", GNV_SIMT_ATTRIBUTE_134=0)
    assert local("read", 0, BLOCK)[0] == BLOCK and local("view")[0] == 0
    assert set(policies(local.process.pid, "gpunvme-dma")) == {"default", "prefer:0"}
