"""The drop-in library, as NVIDIA's header describes it and as real clients use it."""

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


@pytest.mark.parametrize("folder", ["local", "proxy"], indirect=True)
@pytest.mark.parametrize("memory", ["host", "device"])
def test_cufile_python_round_trips_a_file(memory, folder, monkeypatch):
    where, path = folder
    if memory == "device":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "simt"))
    data = random.Random(1).randbytes(3 * MIB + 5)
    (where / "source").write_bytes(data)
    script = Path(__file__).parent / "round_trip.py"
    result = run(GPUNVME, "run", sys.executable, script, where / "source", where / "copy", memory)
    assert (where / "copy").read_bytes() == data and paths_taken(result.stderr) == {path}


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
    declared = re.findall(r", (cuFile\w+),", (ROOT / "gpu/cufile/api.h").read_text())
    assert sorted(exported) == sorted(declared) and len(exported) == 25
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
        template <class R, class... A> struct Theirs<R(A...)> {
            using type = theirs<R>(theirs<A>...);
        };
        #define CONSTANT(ours, nvidias, value) static_assert((int)ours == (int)nvidias);
        #define FUNCTION(result, symbol, parameters) \\
            static_assert(std::is_same_v<theirs<result parameters>, decltype(symbol)>);
        """
    ]
    for (ours, theirs), fields in LAYOUTS.items():
        lines.append(f"template <> struct Theirs<{ours}> {{ using type = {theirs}; }};")
        lines.append(f"static_assert(sizeof({ours}) == sizeof({theirs}));")
        for a, b in (pair.split(":") for pair in fields.split()):
            lines.append(f"static_assert(offsetof({ours}, {a}) == offsetof({theirs}, {b}));")
            lines.append(f"static_assert(sizeof({ours}().{a}) == sizeof({theirs}().{b}));")
    lines.append("DROPIN_CONSTANTS(CONSTANT) DROPIN_FUNCTIONS(FUNCTION)")
    (tmp_path / "check.cc").write_text("\n".join(lines))
    run("g++", "-std=c++17", "-fsyntax-only", "-I.", *INCLUDES, tmp_path / "check.cc", cwd=ROOT)
