"""The KV store on a volume, beside LMCache's adapters and a pool of threads on ext4.

LMCache's own `bench l2` runs in its default shape, one task of 32 objects of 256 KiB at a time,
into an empty folder and then cold. One row's peers are those of bare_adapters.py. The last row gets
every object once, in a random order and 64 to a call, into pages of 64 KiB that are chosen at
random. Loaded bytes are checked.
"""

import json
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import TORCH_ENV, TORCH_PYTHON, Bench, Rates, Row, drop_from_cache, fastest
from mounts import Gpunvme
from volume import MIB, run

STORE = "`lmcache bench l2`: store"
SYNCED = "`lmcache bench l2`: store, and then sync"
LOAD = "`lmcache bench l2`: load, cold"
BESIDE_BARE = "`lmcache bench l2`: the same, beside one checked read with no files"
GET = "get 2 MiB objects into 32 pages each, cold"
ADAPTERS = {
    "fs": {"type": "fs"},
    "fs_native": {"type": "fs_native"},
    "fs_native, 16 workers": {"type": "fs_native", "num_workers": 16},
    "fs_native, O_DIRECT": {"type": "fs_native", "use_odirect": True},
    "fs_native, O_DIRECT, 16 workers": {
        "type": "fs_native",
        "use_odirect": True,
        "num_workers": 16,
    },
}
BARE = {"in place": ("bare_adapters", "InPlace"), "staged": ("bare_adapters", "Staged")}
PLUGINS = {"ours": ("gpunvme.kv.lmcache", "Adapter"), **BARE}

Ask = Callable[..., float]


def cool(folder: Path) -> None:
    for file in folder.iterdir():
        drop_from_cache(file)


def spec_of(name: str, folder: Path, max_bytes: int) -> dict[str, object]:
    if name in ADAPTERS:
        return {**ADAPTERS[name], "base_path": str(folder)}
    module, kind = PLUGINS[name]
    params = {"folder": str(folder), "max_bytes": max_bytes}
    return {"type": "plugin", "module_path": module, "class_name": kind, "adapter_params": params}


def measure_lmcache(bench: Bench, mount: Gpunvme, ask: Ask) -> None:
    """A store that does not use O_DIRECT ends in the page cache, so one row waits for the disk."""
    nbytes = max(bench.size_bytes // 4, 16 * MIB)
    synced, loads = ({name: Rates(name) for name in [*PLUGINS, *ADAPTERS]} for _ in range(2))

    def store_then_load(name: str, seed: int) -> float:
        folder = (mount.path if name == "ours" else bench.folder) / "l2"
        spec = spec_of(name, folder, 2 * nbytes)
        rate = ask("lmcache", "store", spec, nbytes)
        start = time.perf_counter()
        run("sync", *([] if name == "ours" else ["--file-system"]), folder)
        synced[name].values.append(nbytes / (nbytes / rate + time.perf_counter() - start))
        mount.remount() if name == "ours" else cool(folder)
        loads[name].values.append(ask("lmcache", "load", spec, nbytes))
        shutil.rmtree(folder)
        run("sync", "--file-system", mount.path, bench.folder)
        return rate

    stores = bench.take_turns({name: partial(store_then_load, name) for name in loads})
    for work, rates in ((STORE, stores), (SYNCED, synced), (LOAD, loads)):
        bench.add(Row(work, "MB/s", 1.2, rates["ours"], fastest(*(rates[n] for n in ADAPTERS))))
    bench.add(Row(BESIDE_BARE, "MB/s", None, loads["ours"], fastest(*(loads[n] for n in BARE))))


def measure_gets(bench: Bench, mount: Gpunvme, ask: Ask) -> None:
    ours, theirs, peer = mount.path / "kv", bench.folder / "kv", "`os.preadv`, 16 threads"
    theirs.mkdir()
    ask("make_objects", str(ours), str(theirs), bench.size_bytes)
    cool(theirs)

    def get(folder: Path, seed: int) -> float:
        mount.remount()
        return ask("get_objects", folder == ours, str(folder), bench.size_bytes, seed)

    rates = bench.take_turns({"ours": partial(get, ours), peer: partial(get, theirs)})
    bench.add(Row(GET, "MB/s", 1.0, rates["ours"], rates[peer]))


def measure(bench: Bench) -> None:
    if not bench.wants(STORE, SYNCED, LOAD, BESIDE_BARE, GET):
        return
    command = [TORCH_PYTHON, Path(__file__).with_name("kv_worker.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = TORCH_ENV | {"LMCACHE_LOG_LEVEL": "ERROR"}
    with (
        Gpunvme(bench.folder, bench.size_bytes + 512 * MIB) as mount,
        subprocess.Popen(command, env=env, text=True, **pipes) as worker,
    ):

        def ask(*words: object) -> float:
            print(json.dumps(words), file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        if bench.wants(STORE, SYNCED, LOAD, BESIDE_BARE):
            measure_lmcache(bench, mount, ask)
        if bench.wants(GET):
            measure_gets(bench, mount, ask)
