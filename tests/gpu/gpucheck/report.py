"""The results: read from each case's output, kept in a JSON file, and printed."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .context import BUNDLE, SIMULATOR

FIGURE = re.compile(r"^(\S.*?) +(\d+) MB/s(?: +([\d.]+))?$", re.M)
AMOUNT = re.compile(r"^(\S.*?) += (-?\d+\.\d\d) (\S.*)$", re.M)  # a figure that is no rate
TAP = re.compile(r"^(ok|not ok) \d+ - [^:]*:[^:]*:(\w+): (.*)$", re.M)
CHECK_TIMEOUT = "Test timeout expired"
KEPT_CHARS, SHOWN_CHARS = 40_000, 1500  # of a case's output


@dataclass
class Result:
    case: str
    path: str
    ours: bool
    status: str = "not run"  # or running, passed, failed, hung, skipped, stopped
    reason: str = ""
    seconds: float = 0
    figures: list[dict[str, Any]] = field(default_factory=list)
    amounts: list[dict[str, Any]] = field(default_factory=list)
    tests: list[dict[str, str]] = field(default_factory=list)
    output: str = ""

    @property
    def name(self) -> str:
        return f"{self.path}/{self.case}"

    def read_output(self, text: str) -> None:
        self.output = text[-KEPT_CHARS:]
        self.figures = [
            {"name": name, "mb_per_s": int(rate), "ratio": float(ratio) if ratio else None}
            for name, rate, ratio in FIGURE.findall(text)
        ]
        self.amounts = [
            {"name": name, "value": float(value), "unit": unit}
            for name, value, unit in AMOUNT.findall(text)
        ]
        for verdict, name, message in TAP.findall(text):
            status = "passed" if verdict == "ok" else "failed"
            status = "hung" if CHECK_TIMEOUT in message else status
            self.tests.append({"name": name, "status": status, "message": message})

    def explain(self) -> None:
        """For a case that ended by itself."""
        bad = [test for test in self.tests if test["status"] != "passed"]
        if bad:
            self.reason = ", ".join(dict.fromkeys(f"{t['name']} {t['status']}" for t in bad))
        elif self.status != "passed":
            self.reason = self.output.strip().rpartition("\n")[2].removeprefix("skipped: ")

    def line(self) -> str:
        tests = f", {len(self.tests)} tests" if self.tests else ""
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.status:8} {self.name} ({self.seconds:.0f} s{tests}){reason}"


def describe_machine(folder: Path) -> dict[str, Any]:
    device = f"{os.major(folder.stat().st_dev)}:{os.minor(folder.stat().st_dev)}"
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    kinds = [line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == device]
    driver = Path("/proc/driver/nvidia/version")
    return {
        "build": (BUNDLE / "VERSION").read_text().strip(),
        "linux": platform.release(),
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "file_system": kinds[0] if kinds else None,
        "driver": driver.read_text().partition("\n")[0] if driver.exists() else None,
        "nvidia_fs": os.path.exists("/proc/driver/nvidia-fs"),
    }


@dataclass
class Report:
    json_path: Path
    about: dict[str, Any]
    gpu: str = SIMULATOR
    results: list[Result] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        statuses = {result.status for result in self.results if result.ours}
        if statuses & {"failed", "hung"}:
            return "FAILED"
        return "passed" if statuses <= {"passed", "skipped"} else "incomplete"

    def save(self) -> None:
        """The file is whole whenever the run ends, even with the machine."""
        top = {"verdict": self.verdict, "gpu": self.gpu, "simulated": self.gpu == SIMULATOR}
        content = top | self.about | {"cases": [asdict(result) for result in self.results]}
        draft = self.json_path.with_name(f".{self.json_path.name}.{os.getpid()}")
        with draft.open("w") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.json_path)

    def announce(self, result: Result) -> None:
        self.save()
        print(result.line())
        if result.status not in ("passed", "skipped", "not run"):
            lines = [line for line in result.output.splitlines() if not line.startswith("ok ")]
            print("\n".join(f"    {line}" for line in lines)[-SHOWN_CHARS:])

    def print_table(self) -> None:
        if self.gpu == SIMULATOR:
            print("\nsimulated: these figures say nothing about a GPU")
        else:
            print(f"\nmeasured on {self.gpu}")
        for result in self.results:
            if result.figures:
                print(f"{result.name:39}{'MB/s':>8} {'ratio':>6}")
            for row in result.figures:
                ratio = "" if row["ratio"] is None else f" {row['ratio']:6.2f}"
                print(f"  {row['name']:37}{row['mb_per_s']:8}{ratio}")
            for row in result.amounts:
                print(f"  {row['name']:37}{row['value']:8g} {row['unit']}")

    def print_summary(self) -> None:
        self.print_table()
        print()
        for result in self.results:
            if result.status not in ("passed", "skipped"):
                print(result.line())
        statuses = [result.status for result in self.results]
        print(*(f"{statuses.count(status)} {status}" for status in sorted(set(statuses))), sep=", ")
        print(f"the main job's file: {self.about['file']}")
        print(f"the results are in {self.json_path}")
        where = f"under the {SIMULATOR}, with no GPU" if self.gpu == SIMULATOR else f"on {self.gpu}"
        print(f"gpu-check: {self.verdict} {where}")
