"""torch.distributed.checkpoint on a volume, with real gloo ranks, and kills at every step."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import traceback

import gpunvme
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpunvme.torch.checkpoint import StorageReader, StorageWriter
from samples import assert_same, python
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from volume import BUILD, MIB

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save(state, path, **options):
    dcp.save(state, storage_writer=StorageWriter(path), **options)


def load(state, path, **options):
    dcp.load(state, storage_reader=StorageReader(path), **options)
    return state


def on_ranks(scratch, nranks, work):
    """Runs work(rank) in forked processes, which spares importing PyTorch. Gives their statuses."""

    def main(rank):
        torch.set_num_threads(1)
        try:
            if nranks > 1:
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                dist.init_process_group("gloo", meeting, world_size=nranks, rank=rank)
            work(rank)
            if nranks > 1:
                dist.barrier()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)

    meeting = f"file://{scratch}/meeting-{os.urandom(4).hex()}"
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=[rank]) for rank in range(nranks)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(30)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def odd_state(seed):
    torch.manual_seed(seed)
    flat, tied = torch.randn(50), torch.randn(4, 5)
    return {
        "large": torch.randn(300, 301),
        "channels-last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "column": torch.randn(9, 9)[:, 3],
        "conjugate": torch.randn(3, dtype=torch.complex128).conj(),
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
        "mask": torch.randn(11) > 0,
        "parameter": torch.nn.Parameter(torch.randn(3).bfloat16()),
        "scalar": torch.tensor(seed),
        "empty": torch.zeros(0, 3),
        **{"flat": flat, "view": flat[10:20], "embed": tied, "head": tied},
    }


@pytest.mark.parametrize(
    "writer, reader",
    [
        (StorageWriter, StorageReader),
        (StorageWriter, dcp.FileSystemReader),
        (dcp.FileSystemWriter, StorageReader),
    ],
)
def test_pytorchs_own_storage_and_ours_read_each_others_checkpoints(folder, writer, reader):
    path = folder / "new/step-1"
    dcp.save({"model": odd_state(1), "loop": {"step": 7, "é": None}}, storage_writer=writer(path))
    state = {"model": odd_state(2), "loop": {"step": 0, "é": 1}}
    dcp.load(state, storage_reader=reader(path))
    assert_same(state["model"], odd_state(1))
    assert state["loop"] == {"step": 7, "é": None}


def test_pytorchs_converter_takes_it_and_a_load_converts_and_reports(scratch, closing_stats):
    weights, seen = torch.randn(MIB), []
    writer = StorageWriter("unused", progress=lambda *counts: seen.append(counts))
    dcp.save({"w": weights}, storage_writer=writer, checkpoint_id=scratch / "c")
    dcp_to_torch_save(scratch / "c", scratch / "c.pt")
    assert_same(torch.load(scratch / "c.pt"), {"w": weights})
    state = {"w": torch.zeros(MIB, dtype=torch.bfloat16)}
    reader = StorageReader(scratch / "c", progress=lambda *counts: seen.append(counts))
    dcp.load(state, storage_reader=reader)
    assert_same(state, {"w": weights.bfloat16()})
    assert seen == [(0, 4 * MIB), (4 * MIB, 4 * MIB)] * 2
    assert closing_stats[-1]["bytes_in_place"] + closing_stats[-1]["bytes_staged"] == 4 * MIB


def test_importing_the_package_imports_no_framework():
    assert python("import gpunvme, sys; print({'torch', 'numpy'} & set(sys.modules))") == "set()\n"


def test_any_sharding_loads_as_any_other(volume, scratch):
    torch.manual_seed(0)
    whole, placements = torch.randn(5, 37, 1100), [Shard(0), Shard(1), Shard(2), Replicate()]
    pairs = {f"{a}-{b}": (a, b) for a, b in itertools.product(placements, repeat=2)}

    def spread(tensor, nranks, which):
        mesh = init_device_mesh("cpu", (nranks,))
        return {
            name: distribute_tensor(tensor.clone(), mesh, [pair[which]], src_data_rank=None)
            for name, pair in pairs.items()
        }

    def reload(rank):
        got, want = load(spread(whole * 0, 3, 1), volume / "c"), spread(whole, 3, 1)
        assert all(torch.equal(got[name].to_local(), want[name].to_local()) for name in pairs)

    assert on_ranks(scratch, 2, lambda rank: save(spread(whole, 2, 0), volume / "c")) == [0, 0]
    assert on_ranks(scratch, 3, reload) == [0, 0, 0]
    state = load({name: torch.zeros_like(whole) for name in pairs}, volume / "c")
    assert_same(state, dict.fromkeys(pairs, whole))


class Training:
    def __init__(self, seed, nranks=1):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(33, 301), torch.nn.Tanh(), torch.nn.Linear(301, 1)
        self.model, self.step = torch.nn.Sequential(*layers), 0
        if nranks > 1:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (nranks,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (seed + 1))

    def train(self):
        """Every rank has the same batch, so their count does not change the gradients."""
        batch = torch.randn(16, 33, generator=torch.Generator().manual_seed(self.step))
        loss = (self.model(batch) - batch[:, :1].sin()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state):
        self.step, dicts = state["step"], (state["model"], state["optimizer"])
        set_state_dict(
            self.model, self.optimizer, model_state_dict=dicts[0], optim_state_dict=dicts[1]
        )


def test_two_ranks_killed_during_a_save_resume_on_one_with_the_same_loss(make_volume, scratch):
    volume = make_volume().format().mount("commit=3600")
    Training(0)  # an optimizer's first use imports much, which the ranks then inherit

    def die(done_bytes, total_bytes):
        if done_bytes:
            os.kill(os.getpid(), signal.SIGKILL)

    def train(rank):
        run = Training(0, 2)
        for _ in range(3):
            run.train()
        writer, group = StorageWriter(volume / "c"), dist.new_group(backend="gloo")
        saving = dcp.async_save({"run": run}, storage_writer=writer, process_group=group)
        losses = [run.train() for _ in range(3)]
        saving.result()
        torch.save(losses, scratch / f"losses-{rank}")
        writer = StorageWriter(volume / "c", progress=die if rank else None)
        dcp.save({"run": run}, storage_writer=writer)

    assert on_ranks(scratch, 2, train) == [1, -signal.SIGKILL]
    assert len(os.listdir(volume / "c")) > 3, "the second save had begun"
    volume.kill()
    volume.mount()

    def resume(rank):
        run = load({"run": Training(1)}, volume / "c")["run"]
        assert run.step == 3
        assert [run.train() for _ in range(3)] == torch.load(scratch / "losses-0")
        save({"run": run}, volume / "c")

    assert on_ranks(scratch, 1, resume) == [0]
    assert len(os.listdir(volume / "c")) == 2


@pytest.mark.parametrize("victim", ["process", "daemon"])
def test_a_kill_at_any_step_of_a_save_leaves_the_old_or_the_new(make_volume, scratch, victim):
    volume = make_volume().format().mount("commit=3600")
    path, outcomes = volume / "c", []

    def state(value):
        return {"a": torch.full((30_000,), value), "b": torch.full((3,), value), "step": value}

    def save_until(step):
        def counted(call):
            def count_and_call(*args, **options):
                if next(calls) == step:
                    if victim == "daemon":
                        os.kill(volume.pid, signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **options)

            return count_and_call

        calls = itertools.count()
        for owner, name in ((gpunvme.File, "_write_all"), (gpunvme.File, "fsync")):
            setattr(owner, name, counted(getattr(owner, name)))
        os.fsync, os.replace, os.unlink = map(counted, (os.fsync, os.replace, os.unlink))
        save(state(2), path)

    for step in itertools.count():
        save(state(1), path)
        assert len(os.listdir(path)) == 2
        [status] = on_ranks(scratch, 1, lambda rank, step=step: save_until(step))
        assert status in (0, -signal.SIGKILL)
        if victim == "daemon":
            volume.kill()
            volume.mount("commit=3600")
        got = load(state(0), path)
        outcomes.append(got.pop("step"))
        assert all((tensor == outcomes[-1]).all() for tensor in got.values())
        if status == 0:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(1) > 5 and outcomes.count(2) > 1


def test_a_save_that_fills_the_volume_keeps_the_old_and_frees_its_space(make_volume):
    path = make_volume().format(size="32M").mount() / "c"
    save({"w": torch.ones(MIB)}, path)
    with pytest.raises(dcp.CheckpointException, match="Errno 28"):
        save({"w": torch.zeros(10 * MIB)}, path)
    assert load({"w": torch.zeros(MIB)}, path)["w"].all()
    save({"w": torch.zeros(2 * MIB)}, path)


def test_of_two_saves_at_once_one_wins_whole_and_the_other_says_so(scratch):
    class Overtaken(StorageWriter):
        def finish(self, metadata, results):
            save({"w": torch.full((9,), 2)}, scratch)
            super().finish(metadata, results)

    (scratch / "notes.txt").touch()
    (scratch / ".gpunvme-0123456789abcdef.tmp").touch()  # a save_safetensors() is under way
    with pytest.raises(dcp.CheckpointException, match="another save"):
        dcp.save({"w": torch.full((9,), 1)}, storage_writer=Overtaken(scratch))
    assert load({"w": torch.full((9,), 0)}, scratch)["w"].tolist() == [2] * 9
    assert len(os.listdir(scratch)) == 4


def test_ranks_that_load_as_a_save_ends_never_get_a_mixture(scratch):
    """The new metadata is in place, and the old files have not yet been deleted."""
    for name, value in ("c", 1), ("new", 2):
        save({"w": torch.full((9,), value)}, scratch / name)

    class Straddling(StorageReader):
        def read_metadata(self):
            metadata = super().read_metadata()
            dist.barrier()
            if dist.get_rank() == 0:
                return metadata
            shutil.copytree(scratch / "new", scratch / "c", dirs_exist_ok=True)
            return super().read_metadata()

    def work(rank):
        with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
            dcp.load({"w": torch.full((9,), 0)}, storage_reader=Straddling(scratch / "c"))

    assert on_ranks(scratch, 2, work) == [0, 0]


def test_another_process_can_do_the_saving(volume, scratch, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "lib"))

    def work(rank):
        writer, kind = StorageWriter(volume / "c"), AsyncCheckpointerType.PROCESS
        for value in 1, 2:
            state = {"w": torch.full((30_000,), value), f"own-{rank}": torch.ones(3, 2).T * value}
            saving = dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind)
            state["w"].zero_()
            saving.result()
        for saver in multiprocessing.active_children():
            saver.kill()

    assert on_ranks(scratch, 2, work) == [0, 0]
    want = {"w": torch.full((30_000,), 2)} | {f"own-{i}": torch.full((2, 3), 2.0) for i in (0, 1)}
    assert_same(load({name: tensor * 0 for name, tensor in want.items()}, volume / "c"), want)
    assert len(os.listdir(volume / "c")) == 3


def test_a_planner_that_caches_its_plan_never_overwrites_a_file(scratch, monkeypatch):
    for cache in (name for name in vars(dcp.SavePlanner) if name.startswith("_cached")):
        monkeypatch.setattr(dcp.SavePlanner, cache, {})
    planner, writer = dcp.DefaultSavePlanner(enable_plan_caching=True), StorageWriter(scratch)
    names = set()
    for value in range(3):
        dcp.save({"w": torch.full((9,), value)}, storage_writer=writer, planner=planner)
        assert load({"w": torch.full((9,), -1)}, scratch)["w"].tolist() == [value] * 9
        names |= set(scratch.glob("*.distcp"))
    assert len(names) == 3


def test_what_cannot_be_done_right_is_refused_with_its_cause(scratch):
    save({"embed": torch.ones(9), "head": torch.zeros(9)}, scratch)
    with pytest.raises(dcp.CheckpointException, match="tied in memory, but differ"):
        load(dict.fromkeys(["embed", "head"], torch.zeros(9)), scratch)
    with pytest.raises(ValueError, match="use_collectives=False"):
        save({"w": torch.ones(1)}, scratch, use_collectives=False)
    os.truncate(next(scratch.glob("*.distcp")), 2000)
    with pytest.raises(dcp.CheckpointException, match="distcp: the file is cut off"):
        load({"head": torch.zeros(9)}, scratch)
