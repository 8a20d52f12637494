"""check.py TIMING EXAMPLES TEST...: the body of `make gpu-check`. Its files go under $TMPDIR.

It runs the timing program alone, and then every example's check and every test at once."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from examples import CHECKS

NO_GPU = 77
TIMING_LIMIT_S, TESTS_LIMIT_S = 150, 210  # with the build, under 8 minutes


def run(command, folder, limit_s):
    """Returns the status and the output. A test's children end with it."""
    env = os.environ | {"TMPDIR": str(folder)}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=limit_s)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + f"stopped after {limit_s} s\n"
    return process.returncode, output


def run_test(program, folder):
    status, output = run([program], folder, TESTS_LIMIT_S)
    assert status == 0, output


def attempt(name, check, programs, top):
    """Returns whether it passed, and a verdict for the caller to print: threads would mix lines."""
    start = time.monotonic()
    try:
        check(programs, Path(tempfile.mkdtemp(dir=top)))
    except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
        return False, f"FAILED {name}: {error}"
    return True, f"passed {name} in {time.monotonic() - start:.0f} s"


def main(timing, examples, *tests):
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as top:
        status, output = run([timing, ".", os.environ.get("MIB") or "512"], top, TIMING_LIMIT_S)
        print(output, end="", flush=True)
        if status == NO_GPU:
            print("gpu-check: skipped: there is no usable GPU")
            return 0
        jobs = [(test.name, run_test, test) for test in tests]
        jobs += [(check.__name__, check, examples) for check in CHECKS]
        passed = status == 0
        with ThreadPoolExecutor(len(jobs)) as pool:
            for finished in as_completed(pool.submit(attempt, *job, top) for job in jobs):
                ok, verdict = finished.result()
                print(verdict, flush=True)
                passed &= ok
    print("gpu-check:", "passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main(*(Path(argument).absolute() for argument in sys.argv[1:])))
