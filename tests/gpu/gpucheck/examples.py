"""A check of each example, for the simulator and for a GPU. They need only the standard library.

Each takes the folder of the programs, and an empty one for its files."""

import random
import struct
import subprocess
import time
from array import array


def run(*command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=100)
    assert result.returncode == status, f"{result.args}:\n{result.stdout}{result.stderr}"
    return result


def read_rows(programs, folder):
    (folder / "rows").write_bytes(random.Random(1).randbytes(100001))
    assert "251 rows of 400 bytes match" in run(programs / "read_rows", folder / "rows", 400).stdout


def stream_sum(programs, folder):
    """Each of the tiles is used twice, and the last is ragged. The sums are exact."""
    draw = random.Random(2)
    period = array("f", (draw.randrange(-1000, 5000) for _ in range(10007)))
    for values, total in [(period * 700, sum(period) * 700), (array("f"), 0)]:
        (folder / "floats").write_bytes(values.tobytes())
        assert float(run(programs / "stream_sum", folder / "floats").stdout) == total


def write_npy(path, version, shape, values):
    text = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode() + b"\n"
    length = struct.pack("<H" if version == 1 else "<I", len(text))
    path.write_bytes(b"\x93NUMPY" + bytes([version, 0]) + length + text + values.tobytes())


def npy_gather(programs, folder):
    program, table, width = programs / "npy_gather", folder / "table.npy", 96
    values = array("f", range(3000 * width))
    ids = [0, 2999, *random.Random(3).choices(range(3000), k=300)]
    for version in (1, 3):
        write_npy(table, version, (3000, width), values)
        rows = [line.split() for line in run(program, table, *ids).stdout.splitlines()]
        assert rows == [[str(i * width + j) for j in range(width)] for i in ids]
    assert "outside" in run(program, table, 3000, status=1).stderr
    write_npy(table, 1, (3000, 2, 48), values)
    assert "two dimensions" in run(program, table, 0, status=1).stderr


def saved_step(path):
    step, *weights = array("I", path.read_bytes())
    assert weights == [i * step for i in range(1 << 19)], f"step {step} is mixed with another"
    return step


def checkpoint(programs, folder):
    program, path = programs / "checkpoint", folder / "state"
    assert run(program, path, 2).stdout == "saved step 1\nsaved step 2\n"
    step = saved_step(path)
    for fraction in (0.3, 0.6, 0.9):
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        with subprocess.Popen([program, path, "1000"], **pipes) as victim:
            try:
                assert victim.stdout.readline() == f"saved step {step + 1}\n"
                start = time.monotonic()
                victim.stdout.readline()
                time.sleep((time.monotonic() - start) * fraction)
            finally:
                victim.kill()
        step, before = saved_step(path), step
        assert step >= before + 2


CHECKS = [read_rows, stream_sum, npy_gather, checkpoint]
