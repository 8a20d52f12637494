"""pack.py BUNDLE LIMIT_MIB PLACE=FILE...: makes the folder that `make gpu-bundle` names.

Each file goes to its place in the bundle, with the libraries that it needs. It finds them by
DT_RPATH, which LD_LIBRARY_PATH cannot override. Only programs in simt/ are led to the test double.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The C and C++ runtimes must be the machine's own, which its driver and PyTorch were built for.
NOT_CARRIED = re.compile(r"(ld-|lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cuda|cufile|gpunvme)\.so)")
PACKAGES = ["gpu/python/gpunvme", "tests/gpu/gpucheck"]


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def libraries_of(files: list[str]) -> dict[str, str]:
    found = re.findall(r"^\t(\S+) => (.*?)(?: \(0x\w+\))?$", output_of("ldd", *files), re.M)
    return {f"lib/{name}": file for name, file in found if not NOT_CARRIED.match(name)}


def add_binary(bundle: Path, place: Path, file: str) -> None:
    folders = ["lib"]
    if place.parts[0] == "simt":
        folders.append("simt/driver")
    if "libcufile.so.0" in output_of("patchelf", "--print-needed", file).split():
        folders.append("lib/cufile")
    rpath = ":".join(f"$ORIGIN/{os.path.relpath(folder, place.parent)}" for folder in folders)
    (bundle / place).parent.mkdir(parents=True, exist_ok=True)
    output_of("strip", "--strip-debug", "-o", bundle / place, file)
    output_of("patchelf", "--force-rpath", "--set-rpath", rpath, bundle / place)


def fill(bundle: Path, files: dict[str, str]) -> None:
    for package in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__", "*.so*")
        shutil.copytree(ROOT / package, bundle / "python" / Path(package).name, ignore=ignore)
    shutil.copytree(ROOT / "include", bundle / "python/gpunvme/include")
    shutil.copytree(
        ROOT / "examples",
        bundle / "examples",
        ignore=lambda _, names: [name for name in names if not name.endswith(".py")],
    )
    shutil.copy(ROOT / "tests/gpu/run", bundle)
    describe = "git describe --always --dirty 2>/dev/null || echo unknown"
    (bundle / "VERSION").write_bytes(subprocess.check_output(describe, shell=True, cwd=ROOT))
    for place, file in (files | libraries_of(list(files.values()))).items():
        add_binary(bundle, Path(place), file)


def main(folder: str, limit_mib: str, *entries: str) -> str | None:
    bundle = Path(folder)
    if not shutil.which("patchelf"):
        return "gpu-bundle: patchelf is missing; run `make setup gpu-bundle`"
    if any(bundle.glob("*")) and not (bundle / "python/gpucheck").is_dir():
        return f"gpu-bundle: {bundle} holds something else than a bundle; name a new folder"
    shutil.rmtree(bundle, ignore_errors=True)
    fill(bundle, dict(entry.split("=", 1) for entry in entries))
    sizes = sorted((file.stat().st_size, file) for file in bundle.rglob("*") if file.is_file())
    mib = sum(size for size, _ in sizes) / (1 << 20)
    if mib > float(limit_mib):
        shutil.rmtree(bundle)
        largest = ", ".join(str(file.relative_to(bundle)) for _, file in sizes[:-4:-1])
        return (
            f"gpu-bundle: {mib:.1f} MiB is over the limit of {limit_mib}; shrink {largest}, "
            "or raise BUNDLE_MIB"
        )
    print(f"gpu-bundle: {bundle} holds {mib:.1f} MiB; copy it to the machine, and start its `run`")
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
