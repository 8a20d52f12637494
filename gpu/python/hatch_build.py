"""Builds libgpunvme for the wheel, which then suits every Python 3 on this kind of machine."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SONAME = "libgpunvme.so.0"


class BuildLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        folder = os.environ.get("GPUNVME_BUILD", "build")
        library = root / folder / "python" / SONAME
        if not shutil.which("make"):
            raise SystemExit("gpunvme: building needs make; on Debian, install build-essential")
        if subprocess.run(["make", f"B={folder}", "python-lib"], cwd=root).returncode:
            raise SystemExit("gpunvme: libgpunvme could not be built; the cause is above")
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        if version == "editable":
            link = root / "gpu/python/gpunvme" / SONAME
            link.unlink(missing_ok=True)
            link.symlink_to(library)
        else:
            build_data["force_include"][str(library)] = f"gpunvme/{SONAME}"
            build_data["force_include"][str(root / "include")] = "gpunvme/include"
