"""What tests/vm/run makes of a boot that ends early, shown with a stand-in for QEMU."""

import os
import subprocess
from pathlib import Path

import pytest

RUN = Path(__file__).with_name("run")
CASES = ["bind", "doctor", "volume"]
ALL_PASS = "".join(f"echo 'PASS {name} (1 s)'\n" for name in CASES)
BIND_PASSES = "echo 'PASS bind (1 s)'\n"

# Notes the cases that it is asked for, and runs the script for this boot.
QEMU = """#!/bin/sh
ulimit -c 0
cd "$(dirname "$0")"
echo "$*" | grep -o 'CASES=[^ ]*' | cut -d= -f2 >>asked
. "./boot$(wc -l <asked)"
"""


@pytest.fixture
def run(scratch):
    """Takes a script for each boot. Gives the result, and the cases that each boot was given."""
    for folder in "bin", "vm/kernel/root":
        (scratch / folder).mkdir(parents=True)
    qemu = scratch / "bin/qemu-system-x86_64"
    qemu.write_text(QEMU)
    qemu.chmod(0o755)

    def run(*boots):
        for number, script in enumerate(boots, 1):
            qemu.with_name(f"boot{number}").write_text(script)
        env = os.environ | {"PATH": f"{qemu.parent}:{os.environ['PATH']}"}
        result = subprocess.run([RUN, scratch, *CASES], env=env, capture_output=True, text=True)
        return result, qemu.with_name("asked").read_text().split()

    return run


@pytest.mark.parametrize("signal", ["SEGV", "BUS", "ABRT"])
def test_cases_that_a_crash_of_qemu_cut_off_get_a_second_boot(run, signal):
    result, asked = run(f"{BIND_PASSES}kill -{signal} $$", ALL_PASS.removeprefix(BIND_PASSES))
    assert asked == ["bind,doctor,volume", "doctor,volume"]
    assert f"QEMU crashed with SIG{signal}" in result.stdout
    assert result.stdout.endswith("3 passed, 0 failed\n")
    assert result.returncode == 0


def test_a_second_crash_fails_the_run(run):
    result, asked = run(f"{BIND_PASSES}kill -SEGV $$", "kill -SEGV $$", ALL_PASS)
    assert len(asked) == 2
    assert "FAIL doctor (the guest stopped first)" in result.stdout
    assert result.stdout.endswith("1 passed, 2 failed\n")
    assert result.returncode == 1


def test_a_case_that_failed_before_the_crash_stays_failed(run):
    result, asked = run("echo 'FAIL bind (1 s)'; kill -SEGV $$", ALL_PASS.removeprefix(BIND_PASSES))
    assert asked[1] == "doctor,volume"
    assert result.stdout.endswith("2 passed, 1 failed\n")
    assert result.returncode == 1


def test_a_crash_after_the_last_verdict_costs_nothing(run):
    result, asked = run(f"{ALL_PASS}kill -SEGV $$")
    assert len(asked) == 1
    assert result.returncode == 0


@pytest.mark.parametrize("ending", ["exit 0", "exit 124", "exit 1", "kill -KILL $$"])
def test_a_guest_that_stops_otherwise_fails_and_shows_its_console(run, ending):
    result, asked = run(f"{BIND_PASSES}echo 'last words' >&2; {ending}", ALL_PASS)
    assert len(asked) == 1
    assert "ended before doctor did" in result.stdout
    assert "    last words\n" in result.stdout
    assert result.returncode == 1
