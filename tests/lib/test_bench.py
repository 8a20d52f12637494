"""`gpunvme bench`: what it runs and what it leaves, but nothing about speed."""

import json
import os

import pytest
from probes import BLOCK, GPUNVME, store
from volume import MIB, TIB, run

READS = ["bulk-read", "random-64", "random-1", "gather"]


def bench(*words):
    return json.loads(run(GPUNVME, "bench", "--json", *words).stdout)


def test_in_a_folder_it_times_every_work_and_leaves_nothing(path, mounted):
    report = bench("--size", "2M", "--buffer", "--threads=20", mounted.path)
    assert (report["path"], report["size"], report["bytes_compared"]) == (path, 2 * MIB, True)
    assert [row["work"] for row in report["rows"]] == ["bulk-write", *READS]
    for row in report["rows"]:
        assert row["bytes_per_second"] > row["operations_per_second"] > 0
        assert row["latency_p99_ns"] >= row["latency_p50_ns"] > 0 and row["process_cpu_cores"] > 0
    assert os.listdir(mounted.path) == []


@pytest.mark.parametrize("memory, call_bytes", [("4K", BLOCK), ("256K", MIB // 4), ("1T", MIB)])
def test_a_bulk_call_is_as_large_as_the_memory_or_the_file(memory, call_bytes, scratch):
    for row in bench("--size=1M", f"--memory={memory}", scratch)["rows"][:2]:
        assert row["bytes_per_second"] / row["operations_per_second"] == pytest.approx(call_bytes)


def test_more_memory_than_the_machine_can_spare_is_refused(scratch):
    with open(scratch / "huge", "wb") as file:
        file.truncate(8 * TIB)
    refusal = run(GPUNVME, "bench", "--memory=8T", scratch / "huge", check=False)
    assert refusal.returncode == 1 and "half of the RAM" in refusal.stderr


def test_a_users_file_is_only_read(scratch):
    data = store(scratch / "mine", MIB + 5)
    report = bench(scratch / "mine")
    assert [row["work"] for row in report["rows"]] == READS and not report["bytes_compared"]
    refusal = run(GPUNVME, "bench", "--only", "bulk-write", scratch / "mine", check=False)
    assert refusal.returncode == 1 and "only read" in refusal.stderr
    assert (scratch / "mine").read_bytes() == data


def test_a_file_that_it_made_is_kept_and_compared(scratch):
    assert (
        "\ngather " in run(GPUNVME, "bench", "--size=1M", "--only=gather", scratch / "new").stdout
    )
    assert bench(scratch / "new")["bytes_compared"]
    with open(scratch / "new", "r+b") as file:
        os.pwrite(file.fileno(), b"wrong", 9 * BLOCK)
    refusal = run(GPUNVME, "bench", scratch / "new", check=False)
    assert refusal.returncode == 1 and "wrong bytes" in refusal.stderr


@pytest.mark.parametrize(
    "option, status, cause",
    [
        ("--size=900T", 1, "is free"),
        ("--size=100", 2, "the least is 4K"),
        ("--size=big", 2, "--size"),
        ("--memory=0", 2, "--memory: the least is 4K"),
        ("--only=all", 2, "'all' is not"),
        ("--threads=0", 2, "--threads: '0'"),
        ("--seed=", 2, "--seed"),
    ],
)
def test_bad_input_is_refused_with_its_cause(option, status, cause, scratch):
    result = run(GPUNVME, "bench", option, scratch / "new", check=False)
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr
    assert not (scratch / "new").exists()
