"""Long workloads, for `make test-soak`. The file's name keeps them out of `make test`."""

import multiprocessing
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import now_and_after_remount, run_model
from volume import ROOT, run

STRESSORS = """
    access aio aiol chdir chmod chown copy-file dentry dir dirdeep dirmany dnotify fallocate fcntl
    filename flock fpunch fsize hdd inotify iomix lease link locka lockf lockofd mknod
    msync open readahead rename seek symlink sync-file touch utime xattr
""".split()


def require(program):
    if not shutil.which(program):
        pytest.fail(f"{program} is missing; run: make setup test-soak")


@pytest.fixture
def volume(make_volume):
    return make_volume().format(size="8G").mount("cache=64M", "commit=1")


def test_a_million_operations_agree_with_a_model(volume):
    run_model(volume, int(os.environ.get("SEED", 1)), count=1_000_000, remount_every=10_000)


@pytest.mark.parametrize("stressor", STRESSORS)
def test_a_stressor_of_stress_ng_verifies(volume, stressor):
    require("stress-ng")
    command = ["stress-ng", f"--{stressor}", 2, "--verify", "--timeout", 3, "--metrics-brief"]
    result = run(*command, "--temp-path", volume.path, cwd=volume.path, timeout=300)
    output = result.stdout + result.stderr
    assert " successful run completed" in output
    assert "fail:" not in output and "skipp" not in output, output
    assert volume.log == ""


def test_dbench_meets_no_error(volume):
    require("dbench")
    output = run("dbench", "--directory", volume.path, "--timelimit", 30, 8).stdout
    # dbench says this whenever its semaphore happens to get the id 0.
    output = output.replace("failed to create barrier semaphore", "")
    assert "ERROR" not in output and "failed" not in output
    assert output.splitlines()[-1].startswith("Throughput")


def insert_rows(path, writer, count):
    with closing(sqlite3.connect(path, timeout=600)) as database:
        for i in range(count):
            with database:
                database.execute("insert into t values (?, ?, randomblob(?))", (writer, i, i * 40))
                database.execute("update total set n = n + 1")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_loses_no_row_of_concurrent_writers(volume, journal):
    path, writers, count = volume / "test.db", 4, 500
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            pragma journal_mode = {journal};
            create table t (writer, i, data, primary key (writer, i));
            create table total as select 0 as n;
        """)
    with multiprocessing.Pool(writers) as pool:
        pool.starmap(insert_rows, [(path, writer, count) for writer in range(writers)])
    for _ in now_and_after_remount(volume):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
            totals = database.execute("select count(*), (select n from total) from t").fetchone()
            assert totals == (writers * count, writers * count)


def test_this_project_builds_on_a_mount(volume):
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    tree = volume / "gpunvme"
    shutil.copytree(ROOT, tree, symlinks=True, ignore=shutil.ignore_patterns("build", ".*"))
    run("make", "-C", tree, "B=build", env=environment, timeout=1800)
    volume.remount()
    run("make", "-C", tree, "B=build", "--question", "build/bin/mkfs.gpunvme", env=environment)
    assert "uuid" in run(tree / "build/bin/mkfs.gpunvme", "--size=16M", volume / "inner.img").stdout
