"""numba_rows.py FILE ROW...: a Numba kernel reads rows of 256 bytes, and the host prints them."""

import sys

import gpunvme
import numpy as np
from gpunvme.numba import read
from numba import cuda

ROW_BYTES = 256


def read_rows(view, ids, rows):
    i = cuda.grid(1)
    if i < len(ids):
        read(view, rows[i], ids[i] * ROW_BYTES)


if __name__ == "__main__":
    ids = cuda.to_device(np.array([int(word) for word in sys.argv[2:]], np.int64))
    rows = cuda.to_device(np.zeros((len(ids), ROW_BYTES), np.uint8))
    with gpunvme.open(sys.argv[1]) as file, gpunvme.View(file) as view:
        cuda.jit(read_rows)[(len(ids) + 127) // 128, 128](view.words, ids, rows)
    for row in rows.copy_to_host():  # leaving the block has waited, and would have raised any error
        print(row.tobytes().hex())
