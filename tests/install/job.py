"""job.py FOLDER [numpy]: uses an installed package, and prints where its library is."""

import os
import sys
from pathlib import Path

import gpunvme

folder, data = Path(sys.argv[1]), os.urandom(1_000_000)
with gpunvme.open(folder / "rows", "w+") as file:
    assert file.path_name == "proxy", file.path_reason
    file.write(data)
    assert file.gather([2000, 1], 400, bytearray(800)) == data[800_000:800_400] + data[400:800]
if "numpy" in sys.argv:
    import numpy as np

    gpunvme.save_safetensors({"w": np.frombuffer(data, "f4")}, folder / "model.safetensors")
    assert gpunvme.load_safetensors(folder)["w"].tobytes() == data
assert Path(gpunvme.__file__).with_name("py.typed").exists()
for name in ("gpunvme_device.cuh", "gpunvme/libc.h", "../torch/geometric.py", "../kv/vllm.py"):
    assert Path(gpunvme.get_include(), name).exists(), name
maps = Path("/proc/self/maps").read_text().splitlines()
print(*{line.split(maxsplit=5)[5] for line in maps if "libgpunvme" in line})
