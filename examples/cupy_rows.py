"""cupy_rows.py FILE ROW...: a CuPy kernel reads rows of 256 bytes, and the host prints them."""

import sys

import cupy
import gpunvme

ROW_BYTES = 256
read_rows = cupy.RawKernel(
    r"""
    #include <gpunvme_device.cuh>

    extern "C" __global__ void read_rows(gnv_view view, const long *ids, long count, long row_bytes,
                                         char *rows)
    {
        long i = (long)blockIdx.x * blockDim.x + threadIdx.x;

        if (i < count)
            gnv_read(view, rows + i * row_bytes, row_bytes, ids[i] * row_bytes);
    }
    """,
    "read_rows",
    options=("-std=c++17", f"-I{gpunvme.get_include()}"),
)

if __name__ == "__main__":
    ids = cupy.array([int(word) for word in sys.argv[2:]], cupy.int64)
    rows = cupy.zeros((len(ids), ROW_BYTES), cupy.uint8)
    with gpunvme.open(sys.argv[1]) as file, gpunvme.View(file) as view:
        arguments = view.arg, ids, cupy.int64(len(ids)), cupy.int64(ROW_BYTES), rows
        read_rows(((len(ids) + 127) // 128,), (128,), arguments)
    for row in rows.get():  # leaving the block has waited, and would have raised any error
        print(row.tobytes().hex())
