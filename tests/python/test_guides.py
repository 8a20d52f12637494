"""The manual's Python samples, on the CPU. Each page gets the names that it leaves undefined."""

import gpunvme
import manual
import numpy as np
import pytest
import torch
import transformers
from samples import assert_same

SAMPLES = manual.samples("python")


def save_model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained("mnt/model")
    return model


def readme(run):
    want = save_model().state_dict()
    assert_same(run()["weights"], want)


def load_a_model(run):
    module = save_model()
    left = run(torch=torch, module=module, rank=1, nranks=2)
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(left["weights"][name], module.state_dict()[name][:, 16:])
    for path in ("mnt/step-100.safetensors", "mnt/big.safetensors.index.json"):
        assert_same(gpunvme.load_safetensors(path, "cpu"), left["model"].state_dict())


def serve_a_table(run):
    save_model()
    chunks, gradients = [(5, np.ones((2, 128)))], np.full((2, 128), 5)
    left = run(chunks=chunks, ids=torch.tensor([5, 9]), gradients=gradients)
    assert left["rows"][:, 0].tolist() == [0.5, -0.5]


def offload_a_kv_cache(run):
    layers = [torch.rand(4, 1024), torch.rand(4, 1024)]
    left = run(layers=layers, model_name="m", prefix_hashes="ab", block_tables=[[0, 2], [3]])
    assert left["hits"] == [False, False] and left["store"].contains(left["keys"]) == [True, True]


def checkpoint(run):
    model = torch.nn.Linear(4, 4)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        left = run(torch=torch, model=model, optimizer=torch.optim.Adam(model.parameters()), step=7)
    finally:
        torch.distributed.destroy_process_group()
    assert left["step"] == 7


def python(run):
    with gpunvme.open("mnt/a", "w+") as file, gpunvme.open("mnt/b", "w+") as other:
        file.write(bytes(8192))
        other.write(bytes(8192))
        left = run(file=file, other=other, keys=np.ones(8), values=np.ones(8))
    assert left["counts"] == {"a.bin": 64}


PAGES = {
    "README.md": readme,
    "docs/guides/load-a-model.md": load_a_model,
    "docs/guides/serve-a-table.md": serve_a_table,
    "docs/guides/offload-a-kv-cache.md": offload_a_kv_cache,
    "docs/guides/checkpoint.md": checkpoint,
    "docs/reference/python.md": python,
}


@pytest.mark.parametrize("page", SAMPLES)
def test_the_python_of(page, volume, monkeypatch):
    names = {}

    def run(**givens):
        for code in SAMPLES[page]:
            names.update(givens)
            exec(compile(code.replace('"cuda"', '"cpu"'), page, "exec"), names)
        return names

    with monkeypatch.context() as patch:
        patch.chdir(volume.folder)
        PAGES[page](run)
    names.clear()  # what the samples left open would keep the mount busy
