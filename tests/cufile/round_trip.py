"""round_trip.py SOURCE COPY host|device: copies a file with cufile-python, as it is published."""

import ctypes
import os
import sys

from cufile import CuFile
from cufile.bindings import CUfileError, cuFileBufDeregister, cuFileBufRegister, libcufile


def device_memory(size):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, address = ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    return address


def read_on_stream(file, buffer, size, offset, buffer_offset):
    """As LMCache does. This process has no kernels for the simulator, so the call waits."""
    words = [ctypes.c_int64(value) for value in (size, offset, buffer_offset, 0)]
    libcufile.cuFileReadAsync.restype = CUfileError
    status = libcufile.cuFileReadAsync(
        file._cu_file_handle, buffer, *map(ctypes.byref, words), None
    )
    assert status.err == 0
    return words[3].value


source, copy, memory = sys.argv[1:]
size = os.path.getsize(source)
on_host = ctypes.create_string_buffer(size + 100)
buffer = device_memory(size + 100) if memory == "device" else ctypes.cast(on_host, ctypes.c_void_p)

cuFileBufRegister(buffer, size + 100, 0)
with CuFile(source, "r", use_direct_io=True) as file:
    assert file.read(buffer, size, file_offset=50, dev_offset=53) == size - 50
    assert read_on_stream(file, buffer, 50, 0, 3) == 50
with CuFile(copy, "w") as file:
    half = size // 2
    assert file.write(buffer, size - half, file_offset=half, dev_offset=3 + half) == size - half
    assert file.write(buffer, half, dev_offset=3) == half
cuFileBufDeregister(buffer)
