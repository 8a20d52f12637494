"""Checks and times gpunvme on this machine's GPU, or else under the simulator."""

import argparse
import fnmatch
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import weights
from .cases import CASES, PROBE, Case
from .context import BUNDLE, SIMULATOR, SKIPPED
from .report import Report, Result, describe_machine

PATHS = ("local", "proxy")
GRACE_S = 10  # for a keeper to clear its case away
INTERRUPTED, OUT_OF_TIME = "the run was interrupted", "its share of the time budget ran out"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", help=f"for kernels to read; by default a cached {weights.MODEL}")
    add("--json", type=Path, default="gpu-check.json", help="the results (%(default)s)")
    add("--only", action="append", metavar="PATTERN", help="such as 'local/*' or '*/test_host'")
    add("--mib", type=int, help="what each timing moves (512, or 4 under the simulator)")
    add("--budget", type=float, default=540, metavar="SECONDS", help="for the run (%(default)s)")
    add("--limit", type=float, default=150, metavar="SECONDS", help="of silence (%(default)s)")
    options = parser.parse_args()
    if options.file and not (os.path.isfile(options.file) and os.access(options.file, os.R_OK)):
        parser.error(f"{options.file!r}: not a file that can be read")
    if options.mib is not None and not 1 <= options.mib <= 2000:
        parser.error("--mib must be 1 to 2000")
    if not (options.budget > 0 and options.limit > 0):
        parser.error("--budget and --limit must be more than 0")
    if options.json.exists() and not options.json.is_file():
        parser.error(f"{options.json}: --json must name a regular file")
    names = [f"{path}/{case.name}" for path in PATHS for case in CASES]
    for pattern in options.only or []:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no case matches {pattern!r}; there are: {' '.join(names)}")
    options.file = Path(options.file).absolute() if options.file else weights.find_cached()
    return options


class Job:
    """A running case. Its output goes to a file: a stuck process would hold a pipe open."""

    def __init__(self, result: Result, context: dict[str, object], top: Path, deadline: float):
        self.result, self.deadline, self.start = result, deadline, time.monotonic()
        self.stopped_at: float | None = None
        self.heard_at, self.heard_bytes = self.start, 0
        folder = top / f"{result.path}-{result.case}"
        self.log = top / f"{folder.name}.log"
        python = [sys.executable, "-B", "-u", "-m"]
        worker = [*python, "gpucheck.worker", result.case, json.dumps(context)]
        search = os.pathsep.join(filter(None, [str(BUNDLE / "python"), os.getenv("PYTHONPATH")]))
        with self.log.open("ab") as log:
            self.keeper = subprocess.Popen(
                [*python, "gpucheck.keeper", folder, *worker],
                cwd=top,
                env=os.environ | {"PYTHONPATH": search, "PYTHONOPTIMIZE": ""},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        result.status = "running"

    def stop(self, status: str, reason: str) -> None:
        self.result.status, self.result.reason = status, reason
        self.stopped_at = time.monotonic()
        self.keeper.terminate()

    def has_ended(self, limit_s: float) -> bool:
        now = time.monotonic()
        if self.keeper.poll() is not None:
            return True
        if self.stopped_at:
            return now > self.stopped_at + GRACE_S
        # On a GPU each test makes a context, so a sound program of many tests may take minutes.
        if (said_bytes := self.log.stat().st_size) > self.heard_bytes:
            self.heard_at, self.heard_bytes = now, said_bytes
        if now > self.heard_at + limit_s:
            self.stop("hung", f"killed after {limit_s:g} s of silence")
        elif now > self.deadline:
            self.stop("stopped", OUT_OF_TIME)
        return False

    def finish(self) -> None:
        result = self.result
        result.seconds = round(time.monotonic() - self.start, 2)
        result.read_output(self.log.read_text(errors="backslashreplace"))
        if not self.stopped_at:
            result.status = {0: "passed", SKIPPED: "skipped"}.get(self.keeper.returncode, "failed")
            result.explain()
        elif result.tests:
            result.reason += f", in the test after {result.tests[-1]['name']}"


class Runner:
    def __init__(self, options: argparse.Namespace, top: Path):
        self.options, self.top, self.start = options, top, time.monotonic()
        self.interrupted = False
        file = str(options.file or f"generated, as none was named and no {weights.MODEL} is cached")
        self.report = Report(options.json.absolute(), {"file": file} | describe_machine(top))
        self.probe = Result(PROBE.name, "local", ours=True)
        self.plan: list[tuple[Case, Result]] = []
        for stage in sorted({case.stage for case in CASES}):
            for path in PATHS:
                for case in CASES:
                    result = Result(case.name, path, case.ours)
                    if case.stage == stage and self.is_chosen(result.name):
                        self.plan.append((case, result))
        self.report.results = [self.probe, *(result for _, result in self.plan)]

    def is_chosen(self, name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in self.options.only or "*")

    def launch(self, result: Result, deadline: float) -> Job:
        options, gpu = self.options, self.report.gpu
        context = {
            "gpu": gpu,
            "path": result.path,
            "file": options.file and str(options.file),
            "mib": options.mib or (4 if gpu == SIMULATOR else 512),
            "test_limit_s": options.limit / 3,
        }
        return Job(result, context, self.top, deadline)

    def run_stage(self, waiting: list[Result], end: float, width: int) -> None:
        """A case that runs alone leaves half of the stage's time to those that wait."""
        jobs: list[Job] = []
        deadline = self.start + end * self.options.budget
        while waiting or jobs:
            for job in jobs:
                if self.interrupted and not job.stopped_at:
                    job.stop("stopped", INTERRUPTED)
            for job in [job for job in jobs if job.has_ended(self.options.limit)]:
                jobs.remove(job)
                job.finish()
                self.report.announce(job.result)
            left_s = deadline - time.monotonic()
            while waiting and (left_s < 0 or self.interrupted):
                waiting.pop().reason = INTERRUPTED if self.interrupted else OUT_OF_TIME
            while waiting and len(jobs) < width:
                spared_s = left_s / 2 if width == 1 and len(waiting) > 1 else 0
                jobs.append(self.launch(waiting.pop(0), deadline - spared_s))
                self.report.save()
            time.sleep(0.02)

    def run(self) -> None:
        self.run_stage([self.probe], PROBE.stage.end, 1)
        if self.probe.status == "passed":
            self.report.gpu = re.findall("^GPU: (.*)", self.probe.output, re.M)[0]
        print(f"kernels run on {self.report.gpu}")
        # Each case keeps a software controller's thread busy, besides its own.
        width = min(8, max(2, len(os.sched_getaffinity(0)) // 2))
        for stage in sorted({case.stage for case, _ in self.plan}):
            results = [result for case, result in self.plan if case.stage == stage]
            self.run_stage(results, stage.end, width if stage.parallel else 1)
        self.report.save()
        self.report.print_summary()


def main() -> int:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore
    top = None
    try:
        top = tempfile.mkdtemp(prefix="gpunvme-check.", dir=os.getenv("TMPDIR") or "/var/tmp")
        runner = Runner(options, Path(top).resolve())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(runner, "interrupted", True))
        runner.report.save()
        runner.run()
    except OSError as error:
        sys.exit(f"gpu-check: {error}; it writes under $TMPDIR or /var/tmp, and to --json")
    finally:
        if top:
            shutil.rmtree(top, ignore_errors=True)
    return runner.report.verdict != "passed"
