"""What a case is given, and how it reports.

All that a case reports goes to its output, so that what it has said survives a hang or a crash."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

BUNDLE = Path(__file__).resolve().parents[2]
SIMULATOR = "SIMT simulator"
SKIPPED = 77


@dataclass
class Context:
    gpu: str  # the card's name, or SIMULATOR
    path: str  # `local`, or `proxy` when the case is on a volume of its own
    folder: Path  # empty, and reached by that path
    file: Path | None  # for the main job; None to generate one
    mib: int  # how much a timing moves
    test_limit_s: float  # for each test of a Check program

    @property
    def simulated(self) -> bool:
        return self.gpu == SIMULATOR

    @property
    def programs(self) -> Path:
        return BUNDLE / ("simt" if self.simulated else "gpu")


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(SKIPPED)


def figure(name: str, mb_per_s: float, baseline_mb_per_s: float | None = None) -> None:
    """In the form that timing.cu uses."""
    ratio = f" {mb_per_s / baseline_mb_per_s:6.2f}" if baseline_mb_per_s else ""
    print(f"{name:36} {mb_per_s:8.0f} MB/s{ratio}")


def call(*command: object) -> None:
    status = subprocess.call([str(word) for word in command])
    if status:
        sys.exit(f"{Path(str(command[0])).name} ended with status {status}")
