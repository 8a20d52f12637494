"""What tests/vm/run makes of a boot that ends early, shown with a stand-in for QEMU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

RUN = Path(__file__).with_name("run")
CASES = ["bind", "doctor", "volume"]
CRASH = "kill -SEGV $$"
IOMMU_FAULT = "echo 'DMAR: [DMA Write NO_PASID] Request device [00:04.0] fault addr 0x1000' >&2\n"

# Notes its arguments, and runs the script for this boot. What it writes to stderr is the console.
QEMU = """#!/bin/sh
ulimit -c 0
cd "$(dirname "$0")"
echo "$*" >>arguments
. "./boot$(wc -l <arguments)"
"""


def passes(*names):
    return "".join(f"echo 'PASS {name} (1 s)'\n" for name in names)


def cases_of(boots):
    return [re.search(r"CASES=(\S*)", arguments)[1] for arguments in boots]


@pytest.fixture
def run(scratch):
    """Takes a script for each boot. Gives the result, and the arguments of each boot."""
    for folder in "bin", "vm/kernel/root":
        (scratch / folder).mkdir(parents=True)
    qemu = scratch / "bin/qemu-system-x86_64"
    qemu.write_text(QEMU)
    qemu.chmod(0o755)

    def run(*boots, cases=CASES):
        for number, script in enumerate(boots, 1):
            qemu.with_name(f"boot{number}").write_text(script)
        env = os.environ | {"PATH": f"{qemu.parent}:{os.environ['PATH']}", "VM_ACCEL": ""}
        result = subprocess.run([RUN, scratch, *cases], env=env, capture_output=True, text=True)
        return result, qemu.with_name("arguments").read_text().splitlines()

    return run


@pytest.mark.parametrize("signal", ["SEGV", "BUS"])
def test_cases_that_a_crash_of_qemu_cut_off_get_a_second_boot(run, signal):
    result, boots = run(passes("bind") + f"kill -{signal} $$", passes("doctor", "volume"))
    assert cases_of(boots) == ["bind,doctor,volume", "doctor,volume"]
    assert all("iommu=pt" in boot and "-accel tcg,thread=single" in boot for boot in boots)
    assert f"QEMU crashed with SIG{signal}" in result.stdout
    assert result.stdout.endswith("3 passed, 0 failed\n")
    assert result.returncode == 0


@pytest.mark.parametrize(("ending", "crashes"), [(CRASH, 2), ("exit 0", 1)])
def test_there_is_no_third_boot(run, ending, crashes):
    result, boots = run(passes("bind") + CRASH, ending, passes(*CASES))
    assert len(boots) == 2
    assert result.stdout.count("QEMU crashed") == crashes
    assert "FAIL doctor (the guest stopped first)" in result.stdout
    assert result.stdout.endswith("1 passed, 2 failed\n")
    assert result.returncode == 1


@pytest.mark.parametrize("trouble", [IOMMU_FAULT, "echo 'case bind failed' >&2\n"])
def test_a_crash_does_not_hide_trouble_that_came_before_it(run, trouble):
    result, boots = run(trouble + CRASH, passes(*CASES))
    assert len(boots) == 1
    assert result.returncode == 1


def test_a_case_that_failed_before_the_crash_stays_failed(run):
    result, boots = run(f"echo 'FAIL bind (1 s)'; {CRASH}", passes("doctor", "volume"))
    assert cases_of(boots)[1] == "doctor,volume"
    assert result.stdout.endswith("2 passed, 1 failed\n")
    assert result.returncode == 1


def test_a_repeated_case_must_pass_every_time(run):
    result, _ = run(passes("bind") + "echo 'FAIL bind (1 s)'", cases=["bind", "bind"])
    assert result.returncode == 1


def test_a_crash_after_the_last_verdict_costs_nothing(run):
    result, boots = run(passes(*CASES) + CRASH)
    assert len(boots) == 1
    assert result.returncode == 0


def test_a_boot_is_judged_by_its_own_verdicts_and_console(run):
    strict = IOMMU_FAULT + passes("driver-strict")
    either = f'case "$*" in *CASES=driver-strict*) {strict} ;; *) {CRASH} ;; esac'
    result, boots = run(either, either, either, cases=["driver", "driver-strict"])
    assert sorted(cases_of(boots)) == ["driver", "driver", "driver-strict"]
    assert "DMAR" not in result.stdout
    assert result.stdout.endswith("1 passed, 1 failed\n")


@pytest.mark.parametrize("ending", ["exit 0", "exit 124", "kill -ABRT $$", "kill -KILL $$"])
def test_a_guest_that_stops_otherwise_fails_and_shows_its_console(run, ending):
    result, boots = run(passes("bind") + f"echo 'last words' >&2; {ending}", passes(*CASES))
    assert len(boots) == 1
    assert "ended before doctor did" in result.stdout
    assert "    last words\n" in result.stdout
    assert result.returncode == 1
