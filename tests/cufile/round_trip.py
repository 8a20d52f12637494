"""round_trip.py CLIENT SOURCE COPY host|device: copies a file with a client, as it is published."""

import ctypes
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

client, source, copy, memory = sys.argv[1:]
size = os.path.getsize(source)
half = size // 2


def device_memory(size):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, address = ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    return address


def cufile_python():
    from cufile import CuFile
    from cufile.bindings import CUfileError, cuFileBufDeregister, cuFileBufRegister, libcufile

    cuFileBufRegister(buffer, size + 100, 0)
    with CuFile(source, "r", use_direct_io=True) as file:
        assert file.read(buffer, size, file_offset=50, dev_offset=53) == size - 50
        # As LMCache does. This process has no kernels for the simulator, so the call waits.
        words = [ctypes.c_int64(value) for value in (50, 0, 3, 0)]
        libcufile.cuFileReadAsync.restype = CUfileError
        arguments = file._cu_file_handle, buffer, *map(ctypes.byref, words), None
        assert libcufile.cuFileReadAsync(*arguments).err == 0 and words[3].value == 50
    with CuFile(copy, "w") as file:
        assert file.write(buffer, size - half, file_offset=half, dev_offset=3 + half) == size - half
        assert file.write(buffer, half, dev_offset=3) == half
    cuFileBufDeregister(buffer)


def vllm():
    """The binding stands alone, so the rest of vLLM and PyTorch need not be imported."""
    package = Path(importlib.util.find_spec("vllm").origin).parent
    gds = SimpleNamespace(**runpy.run_path(package / "v1/kv_offload/fs/gds/cufile_bindings.py"))
    compat = gds.CUfileBoolConfigParameter.CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE
    gds.cuFileSetParameterBool(compat, False)
    gds.cuFileDriverOpen()
    gds.cuFileBufRegister(buffer.value, size)
    for path, flags, call in [
        (source, os.O_RDONLY, gds.cuFileRead),
        (copy, os.O_CREAT | os.O_EXCL | os.O_WRONLY, gds.cuFileWrite),
    ]:
        handle = gds.cuFileHandleRegister(gds.open_for_gds(path, flags))
        assert call(handle, buffer.value, size - half, half, half) == size - half
        assert call(handle, buffer.value, half) == half
        gds.cuFileHandleDeregister(handle)
    gds.cuFileBufDeregister(buffer.value)
    gds.cuFileDriverClose()


def cuda_bindings():
    from cuda.bindings import cufile

    def register(fd):
        descriptor = cufile.Descr()
        descriptor.type, descriptor.handle.fd = cufile.FileHandleType.OPAQUE_FD, fd
        return cufile.handle_register(descriptor.ptr)

    cufile.set_parameter_size_t(cufile.SizeTConfigParameter.PROFILE_STATS, 3)
    cufile.driver_open()
    assert cufile.get_version() == 1200 and cufile.get_stats_level() == 3
    pieces = cufile.IOVec(2)
    pieces.base_, pieces.len = [buffer.value + half, buffer.value], [size - half, half]
    assert cufile.readv(register(os.open(source, os.O_RDONLY)), pieces, 0) == size
    out = register(os.open(copy, os.O_WRONLY | os.O_CREAT))
    assert cufile.write(out, buffer.value, half, size - half, 0) == half
    assert cufile.write(out, buffer.value, size - half, 0, half) == size - half
    stats = cufile.StatsLevel3()
    cufile.get_stats_l3(stats.ptr)
    basic = stats.detailed.basic
    assert (basic.readv_bytes, basic.write_bytes, basic.write_ops.ok) == (size, size, 2)
    cufile.driver_close()


def kvikio():
    """It uses cuFile only for device memory."""
    import kvikio

    interface = {"shape": (size,), "typestr": "|u1", "data": (buffer.value, False), "version": 3}
    array = SimpleNamespace(__cuda_array_interface__=interface)
    kvikio.memory_register(array)
    with kvikio.CuFile(source) as file:
        assert file.read(array) == size
        assert file.raw_read_async(array, 0, half).check_bytes_done() == half
    with kvikio.CuFile(copy, "w") as file:
        assert file.write(array) == size
    kvikio.memory_deregister(array)


on_host = ctypes.create_string_buffer(size + 100)
buffer = device_memory(size + 100) if memory == "device" else ctypes.cast(on_host, ctypes.c_void_p)
globals()[client]()
