"""The drop-in library, as NVIDIA's header describes it and as real clients use it."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from volume import BUILD, MIB, ROOT, run, wait_until

GPUNVME = BUILD / "bin/gpunvme"
LIBRARY = BUILD / "lib/cufile/libcufile.so.0"
API = ROOT / "gpu/cufile/api.h"
INCLUDES = os.environ.get("CUFILE_INCLUDES", "").split()

needs_header = pytest.mark.skipif(not INCLUDES, reason="needs cuda.h and cufile.h; see make setup")


@pytest.fixture(params=["local", "proxy", "relay", "direct"])
def folder(request, monkeypatch, scratch):
    """A folder whose files take each path in turn. The library logs which."""
    monkeypatch.setenv("GPUNVME_CUFILE_LOG", "1")
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")
    if request.param == "local":
        return scratch, "local"
    monkeypatch.setenv("GPUNVME_PATH", request.param)
    make_ssd, make_volume = map(request.getfixturevalue, ["make_ssd", "make_volume"])
    if request.param == "proxy":
        return make_volume().format().mount().path, "proxy"
    return make_volume(devices=[make_ssd().address]).format(size=None).mount().path, request.param


def paths_taken(log):
    return set(re.findall(r"takes the (\w+) path", log))


@needs_header
def test_a_program_built_against_nvidias_header(folder):
    where, path = folder
    result = run(BUILD / "tests/cufile/test_client", env=os.environ | {"TMPDIR": str(where)})
    assert "100%: Checks" in result.stdout and paths_taken(result.stderr) == {path}
    assert "are staged" not in result.stderr and "waits for the stream" not in result.stderr


CLIENTS = [
    *((client, "host") for client in ("cufile_python", "cuda_bindings")),
    *((client, "device") for client in ("cufile_python", "cuda_bindings", "vllm", "kvikio")),
]


@pytest.mark.parametrize("folder", ["local", "proxy"], indirect=True)
@pytest.mark.parametrize("client, memory", CLIENTS)
def test_a_published_client_round_trips_a_file(client, memory, folder, monkeypatch):
    where, path = folder
    monkeypatch.setenv("PYTHONPATH", str(ROOT / ".venv/engines"))
    monkeypatch.setenv("KVIKIO_COMPAT_MODE", "OFF")
    if memory == "device":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "simt"))
    data = random.Random(1).randbytes(3 * MIB + 5)
    (where / "source").write_bytes(data)
    script = Path(__file__).parent / "round_trip.py", client, where / "source", where / "copy"
    result = run(GPUNVME, "run", sys.executable, *script, memory)
    assert (where / "copy").read_bytes() == data and paths_taken(result.stderr) == {path}
    assert result.stderr.count("compatibility mode is off") == ((client, path) == ("vllm", "local"))


@pytest.mark.parametrize("folder", ["local", "proxy"], indirect=True)
def test_700_files_fit_under_the_usual_limit_and_more_are_told_the_fix(folder):
    where, _ = folder
    script = f"""if True:
        import contextlib, ctypes, os, resource
        from cufile.bindings import cuFileHandleRegister, cuFileRead
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        buffer, handles = ctypes.create_string_buffer(4), []
        def register(number):
            fd = os.open(f"{where}/{{number}}", os.O_RDWR | os.O_CREAT)
            os.write(fd, b"%4d" % number)
            handles.append(cuFileHandleRegister(fd))
            return fd
        for fd in [register(number) for number in range(700)]:
            os.close(fd)
        with contextlib.suppress(RuntimeError):
            for number in range(700, 1024):
                os.close(register(number))
        assert 1000 < len(handles) < 1024
        for number, handle in enumerate(handles):
            assert cuFileRead(handle, buffer, 4, 0, 0) == 4 and int(buffer.raw) == number"""
    assert "raise `ulimit -n`" in run(GPUNVME, "run", sys.executable, "-c", script).stderr


def test_the_topology_and_the_bar_come_from_sysfs(scratch, needs_root):
    devices = scratch / "sys/bus/pci/devices"
    devices.mkdir(parents=True)
    for address, kind in {"f0": "0x030200", "f1": "0x010802", "f2": "0x020000"}.items():
        (folder := scratch / f"sys/devices/bridge/0000:{address}:00.0").mkdir(parents=True)
        (folder / "class").write_text(kind + "\n")
        (folder / "numa_node").write_text("1\n")
        (folder / "resource2").write_bytes(bytes(8192))
        (devices / folder.name).symlink_to(f"../../../devices/bridge/{folder.name}")
    script = """if True:
        import ctypes
        library, kib = ctypes.CDLL("libcufile.so.0"), ctypes.c_size_t()
        assert library.cuFileGetBARSizeInKB(0, ctypes.byref(kib)) == 0 and kib.value == 8
        assert library.cuFileGetBARSizeInKB(9, ctypes.byref(kib)) == 5022
        assert library.cuFileExportPCIeTopology(b"/dev/full") == 5030
        assert library.cuFileExportPCIeTopology(b"topology.json") == 0"""
    apart = "unshare", "--mount", "sh", "-c", 'mount --bind sys /sys && exec "$@"', "sh"
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "simt")}
    run(*apart, GPUNVME, "run", sys.executable, "-c", script, cwd=scratch, env=env)
    found = json.loads((scratch / "topology.json").read_text())["devices"]
    assert [(each["kind"], each["numa_node"]) for each in found] == [("gpu", 1), ("nvme", 1)]
    assert found[1]["path"] == "/sys/devices/bridge/" + found[1]["address"]


def test_a_handle_for_each_read_makes_the_queues_once_and_then_lets_go(make_ssd, make_volume):
    ssd = make_ssd()
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    (volume / "file").write_bytes(b"x" * 4096)
    script = f"""if True:
        import ctypes, cufile
        buffer = ctypes.create_string_buffer(4096)
        for _ in range(200):
            with cufile.CuFile({str(volume / "file")!r}) as file:
                assert file.read(buffer, 4096) == 4096
        print(flush=True)
        input()"""
    command = [GPUNVME, "run", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline()
        assert 200 < ssd.client_reads < 210  # new queues are tried with a read
        volume.remount()
        wait_until(lambda: ssd.client_queues == 0, "the queues are gone")
        client.communicate(b"\n")
    assert client.returncode == 0


def test_a_write_that_fills_the_volume_fails_rather_than_comes_up_short(make_volume):
    volume = make_volume().format(size="128M").mount()
    size = 160 * MIB
    script = f"""if True:
        import ctypes, errno, os, struct, cufile
        from ctypes import byref, c_size_t, c_void_p
        library = ctypes.CDLL("libcufile.so.0", use_errno=True)
        library.cuFileWrite.restype = ctypes.c_ssize_t
        source, batch = ctypes.create_string_buffer({size}), c_void_p()
        fd = os.open({str(volume / "file")!r}, os.O_WRONLY | os.O_CREAT)
        handle = cufile.bindings.cuFileHandleRegister(fd)
        assert library.cuFileWrite(handle, source, c_size_t({size}), c_size_t(), c_size_t()) == -1
        assert ctypes.get_errno() == errno.ENOSPC and os.fstat(fd).st_size > 0

        os.ftruncate(fd, 0)
        address = ctypes.addressof(source)
        pieces = struct.pack("PNPN", address, 5, address, {size})
        assert library.cuFileWritev(handle, pieces, c_size_t(2), c_size_t(), 0) == -1
        assert ctypes.get_errno() == errno.ENOSPC

        os.ftruncate(fd, 0)
        entry = struct.pack("iPqqNPiP", 1, address, 0, 0, {size}, handle.value, 1, 7)
        event = ctypes.create_string_buffer(24)
        library.cuFileBatchIOSetUp(byref(batch), 1)
        library.cuFileBatchIOSubmit(batch, 1, entry, 0)
        library.cuFileBatchIOGetStatus(batch, 1, byref(ctypes.c_uint()), event, None)
        assert struct.unpack("Pin", event) == (7, 64, -errno.ENOSPC) and os.fstat(fd).st_size > 0"""
    run(GPUNVME, "run", sys.executable, "-c", script)


def test_the_benchmark_runs(scratch):
    (scratch / "file").write_bytes(bytes(4096))
    said = run(BUILD / "tests/cufile/bench_register", scratch / "file", 10).stdout
    assert len(re.findall(r": [\d.]+ us\n", said)) == 4


def test_it_exports_the_calls_with_no_versions_and_needs_no_cuda():
    exported = re.findall(r" [A-Z] (\S+)", run("nm", "-D", "--defined-only", LIBRARY).stdout)
    declared = re.findall(r", (cuFile\w+),", API.read_text())
    assert sorted(exported) == sorted(declared) and len(exported) == 50
    assert "libcuda" not in run("ldd", LIBRARY).stdout


LAYOUTS = {
    ("dropin_status", "CUfileError_t"): "code:err cuda_result:cu_err",
    ("dropin_descriptor", "CUfileDescr_t"): "type:type fd:handle.fd callbacks:fs_ops",
    ("dropin_event", "CUfileIOEvents_t"): "cookie:cookie state:status result:ret",
    ("dropin_entry", "CUfileIOParams_t"): """mode:mode base:u.batch.devPtr_base
        off:u.batch.file_offset buf_off:u.batch.devPtr_offset n:u.batch.size handle:fh
        direction:opcode cookie:cookie""",
    ("dropin_properties", "CUfileDrvProps_t"): """module_major:nvfs.major_version
        module_minor:nvfs.minor_version poll_kib:nvfs.poll_thresh_size
        max_io_kib:nvfs.max_direct_io_size storage_bits:nvfs.dstatusflags
        control_bits:nvfs.dcontrolflags feature_bits:fflags cache_kib:max_device_cache_size
        cache_buffer_kib:per_buffer_cache_size pinned_kib:max_device_pinned_mem_size
        batch_entries:max_batch_io_size batch_timeout_ms:max_batch_io_timeout_msecs""",
    ("iovec", "CUfileIOVec_t"): "iov_base:base iov_len:len",
    ("dropin_stats_1", "CUfileStatsLevel1_t"): """handles_made:hdl_register_ops
        handles_ended:hdl_deregister_ops buffers_ended:buf_deregister_ops transfers[1]:write_ops
        plain.bytes[1]:write_bytes plain.bytes_per_s[0]:read_bw_bytes_per_sec
        plain.mean_us[0]:read_lat_avg_us plain.calls_per_s[0]:read_ops_per_sec
        plain.total_us[0]:read_lat_sum_us submissions:batch_submit_ops
        completions:batch_complete_ops batches_made:batch_setup_ops cancels:batch_cancel_ops
        entries_started:batch_enqueued_ops entries_ended:batch_processed_ops
        all_submissions:batch_total_submit_ops batch_bytes[0]:batch_read_bytes
        batch_mean_us[0]:batch_submit_lat_avg_us batch_calls_per_s[1]:batch_complete_ops_per_sec
        batch_total_us[1]:batch_completion_lat_sum_us last_batch_bytes[0]:last_batch_read_bytes
        vector_transfers[0]:readv_ops vector.total_us[1]:writev_lat_sum_us""",
    ("dropin_stats_2", "CUfileStatsLevel2_t"): "basic:basic sizes[1]:write_size_kb_hist",
    ("dropin_gpu_stats", "CUfilePerGpuStats_t"): """uuid:uuid reads.bytes:read_bytes
        reads.percent_busy:read_utilization reads.ncalls:n_total_reads
        reads.nby_peer_dma:n_p2p_reads reads.nby_host:n_posix_reads nfailed_reads:n_reads_err
        writes.total_us:write_duration_us writes.nragged:n_unaligned_writes
        nfailed_writes:n_writes_err nregistered:n_mmap_ok nrefused:n_mmap_err
        nderegistered:n_mmap_free""",
    ("dropin_stats_3", "CUfileStatsLevel3_t"): "ngpus:num_gpus gpus:per_gpu_stats",
}


@needs_header
def test_our_declarations_are_nvidias(tmp_path):
    lines = [
        """
        #include <cstddef>
        #include <cufile.h>
        #include <type_traits>
        #include "gpu/cufile/api.h"
        #undef cuFileDriverClose
        template <class T> struct Theirs { using type = T; };
        template <class T> using theirs = typename Theirs<T>::type;
        template <class T> struct Theirs<T *> { using type = theirs<T> *; };
        template <class T> struct Theirs<const T> { using type = const theirs<T>; };
        template <class T> requires std::is_enum_v<T> struct Theirs<T> {
            using type = std::underlying_type_t<T>;
        };
        template <class R, class... A> struct Theirs<R(A...)> {
            using type = theirs<R>(theirs<A>...);
        };
        #define CONSTANT(ours, nvidias, value) static_assert((int)ours == (int)(nvidias));
        #define FUNCTION(result, symbol, parameters) \\
            static_assert(std::is_same_v<theirs<result parameters>, theirs<decltype(symbol)>>);
        """
    ]
    for (ours, theirs), fields in LAYOUTS.items():
        lines.append(f"template <> struct Theirs<{ours}> {{ using type = {theirs}; }};")
        lines.append(f"static_assert(sizeof({ours}) == sizeof({theirs}));")
        for a, b in (pair.split(":") for pair in fields.split()):
            lines.append(f"static_assert(offsetof({ours}, {a}) == offsetof({theirs}, {b}));")
            lines.append(f"static_assert(sizeof({ours}().{a}) == sizeof({theirs}().{b}));")
    lines.append("DROPIN_CONSTANTS(CONSTANT) DROPIN_FUNCTIONS(FUNCTION)")
    header = Path(INCLUDES[1], "cufile.h").read_text()
    calls = set(re.findall(r"^\w+ (cuFile\w+)\(", header, re.MULTILINE))
    assert len(calls) == 49 and all(f" {call}," in API.read_text() for call in calls)
    (tmp_path / "check.cc").write_text("\n".join(lines))
    run("g++", "-std=c++20", "-fsyntax-only", "-I.", *INCLUDES, tmp_path / "check.cc", cwd=ROOT)
