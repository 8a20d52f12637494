"""The GPU bundle's cases for CUDA tensors, on the CPU, so that a slip in them is found here."""

import contextlib
import os
import types

import gpunvme
import pytest
import torch
from gpu.gpucheck import caches, models, tensors
from gpu.gpucheck.context import SIMULATOR, Context


@pytest.fixture
def context(scratch, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return Context(SIMULATOR, "local", scratch, None, 2, 0)


@pytest.fixture
def graphs(monkeypatch):
    """Stands in for CUDA's graphs: a replay repeats the additions that were captured."""
    additions, add = [], torch.Tensor.__iadd__

    @contextlib.contextmanager
    def capture(graph):
        additions.clear()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "__iadd__", lambda *args: additions.append(args) or args[0])
            yield

    graph = types.SimpleNamespace(replay=lambda: [add(*args) for args in additions])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)


CASES = [tensors.plain, tensors.expandable, tensors.beside_a_capture]


@pytest.mark.parametrize("case", CASES)
def test_a_case_passes(case, context, graphs):
    case(context, "cpu")


@pytest.mark.parametrize("case", [*CASES, tensors.cupy_arrays])
def test_a_case_notices_a_read_from_the_wrong_place(case, context, graphs, monkeypatch):
    read = gpunvme.File.readinto

    def misread(file, buffer, offset):
        count = read(file, buffer, offset)
        read(file, buffer[-10:-9], 0)
        return count

    monkeypatch.setattr(gpunvme.File, "readinto", misread)
    with pytest.raises(AssertionError):
        case(context, "numpy" if case is tensors.cupy_arrays else "cpu")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("case", [models.strided, models.training_state, models.pretrained])
def test_a_case_passes_and_notices_a_load_from_the_wrong_place(case, context, monkeypatch):
    case(context, "cpu")
    read = gpunvme.File._read_ranges

    def misread(file, ranges):
        return read(file, [(address, nbytes, offset - 4) for address, nbytes, offset in ranges])

    monkeypatch.setattr(gpunvme.File, "_read_ranges", misread)
    with pytest.raises(AssertionError, match="wrong bytes"):
        case(context, "cpu")


def test_the_case_for_the_store_passes_and_notices_a_get_that_reads_nothing(context, monkeypatch):
    caches.store(context, "cpu")
    monkeypatch.setattr(gpunvme.kv.Store, "get", lambda store, keys, _: store.contains(keys))
    with pytest.raises(AssertionError, match="object 0"):
        caches.store(context, "cpu")


def test_the_case_for_cupy_passes_on_numpy(context):
    tensors.cupy_arrays(context, "numpy")


def test_both_loaders_are_timed(context, capsys):
    tensors.time_loading(context, "cpu")
    assert capsys.readouterr().out.count(" MB/s ") == 2
