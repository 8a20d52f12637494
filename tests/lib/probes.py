"""Data and questions that the library's tests share."""

import collections
import json
import os
import random
import shutil

from volume import BUILD, ENCRYPTED, as_stored, run

GPUNVME = BUILD / "bin/gpunvme"
NVCC = os.environ.get("NVCC", shutil.which("nvcc"))
BLOCK = 4096
STORED = collections.deque(maxlen=8)  # the last files that store() wrote

# Settings for tests/lib/client.
WRITING = {"GNV_TEST_OFLAGS": os.O_RDWR}
REQUIRE_DIRECT = {"GNV_TEST_FLAGS": 1}
NO_VERIFY = {"GNV_TEST_FLAGS": 2}

CRC_TABLE = list(range(256))
for _ in range(8):
    CRC_TABLE = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in CRC_TABLE]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


def store(path, size, seed=0):
    """Writes and syncs a file of seeded noise, and returns the noise."""
    data = random.Random(seed).randbytes(size)
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        STORED.appendleft((os.fstat(file.fileno()).st_ino, data))
    return data


def find_block(image, data):
    """Where the block that starts with `data` is in an image. store() must have written it."""
    if ENCRYPTED:
        ino, whole = next(file for file in STORED if data[:BLOCK] in file[1])
        data = as_stored(image, ino, whole, whole.index(data[:BLOCK]))
    with open(image, "rb") as file:
        start = 0
        while chunk := file.read(16 << 20):
            if (at := chunk.find(data[:BLOCK])) >= 0:
                return start + at
            start += len(chunk)
    raise AssertionError("the block is not in the image")


def flip_bit(image, offset):
    with open(image, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)
        os.fsync(file.fileno())


def run_checks(program, folder, path, shrink=16, wrapper=(), **env):
    """Runs a Check program in a folder whose files it must reach by `path`."""
    env |= {"TMPDIR": folder, "GNV_TEST_PATH": path, "GNV_TEST_SHRINK": shrink}
    env = os.environ | {name: str(value) for name, value in env.items()}
    result = run(*wrapper, BUILD / f"tests/lib/test_{program}", env=env, timeout=550)
    assert "100%: Checks" in result.stdout


def run_as_nobody(folder, program, *args, env=None, **kwargs):
    """Runs a copy in `folder`, since another user may not be able to reach the build."""
    for file in (program, BUILD / "lib/libgpunvme.so.0", *BUILD.glob("simt/lib*.so*")):
        shutil.copy(file, folder)
    env = {name: str(value) for name, value in (env or {}).items()}
    env = os.environ | env | {"LD_LIBRARY_PATH": str(folder)}
    return run(folder / program.name, *args, user=65534, env=env, **kwargs)


def held(path):
    """The daemon's counts. Asking takes no queue from the SSDs."""
    result = run(GPUNVME, "stat", "--json", path, env=os.environ | {"GPUNVME_PATH": "proxy"})
    return json.loads(result.stdout)


def holds_nothing(path):
    counts = held(path)
    return not any(counts[name] for name in ("connections", "leases", "queues", "mappings"))
