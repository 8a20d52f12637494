"""gpunvme.torch on the CPU, with the real transformers and torch_geometric."""

import copy
import pickle
from pathlib import Path

import gpunvme
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from gpu.gpucheck.context import SIMULATOR, Context
from gpu.gpucheck.tables import lookups, time_lookups
from gpunvme import from_pretrained
from gpunvme.torch import Embedding
from gpunvme.torch.geometric import FeatureStore
from samples import shards
from torch_geometric.data import EdgeAttr, GraphStore
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, SamplerOutput
from volume import MIB

WANT = torch.arange(3000 * 40, dtype=torch.float32).reshape(3000, 40)
IDS = torch.tensor([[5, 2999, 5], [0, 17, 1500]])


@pytest.fixture
def embedding(scratch):
    return Embedding(shards(scratch, WANT.numpy()), "t.shard_*.weight", cache_bytes=MIB, mode="r+")


def test_it_stands_for_a_frozen_embedding(embedding):
    theirs = torch.nn.Embedding.from_pretrained(WANT)
    for ids in (IDS, IDS.int(), IDS.T, IDS[0, 0], IDS[:0]):
        assert torch.equal(embedding(ids), theirs(ids))
    assert (embedding.num_embeddings, embedding.embedding_dim) == embedding.weight.shape
    assert torch.equal(embedding.weight[7, :5], WANT[7, :5])
    assert not embedding.state_dict() and not list(embedding.parameters())
    assert torch.equal(embedding.bfloat16()(IDS), theirs.bfloat16()(IDS))
    for bad in (-1, 3000):
        with pytest.raises(IndexError, match=f"index {bad}"):
            embedding(torch.tensor([bad]))
    with pytest.raises(TypeError, match="int32 or int64"):
        embedding(IDS.float())
    with pytest.raises(TypeError, match="stays on disk"):
        torch.nn.functional.linear(WANT, embedding.weight)
    for columns in (IDS % 40, None):  # which PyTorch would not apply to each row
        with pytest.raises(TypeError, match="an integer or a slice"):
            embedding.weight[IDS, columns]


def test_a_padding_row_is_read_as_it_is_stored(embedding):
    ours = Embedding(embedding.table, padding_idx=-1)
    theirs = torch.nn.Embedding.from_pretrained(WANT, padding_idx=-1)
    assert ours.padding_idx == theirs.padding_idx and torch.equal(ours(IDS), theirs(IDS))
    assert embedding.padding_idx is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_table_follows_its_model(scratch, dtype):
    want = (WANT / 1000).to(dtype)
    with gpunvme.create_table(scratch / "t.safetensors", want.shape, dtype) as table:
        table[:] = want
        model = torch.nn.Sequential(Embedding(table))
        assert model(IDS).dtype == dtype
        assert torch.equal(model.half()(IDS), want.half()[IDS])


def test_a_graph_with_another_tables_number_is_refused(embedding):
    for arguments in ((-1, 40, torch.float32), (embedding.number, 40, torch.int32)):
        with pytest.raises(RuntimeError, match="trace it again"):
            torch.ops.gpunvme.embedding(IDS, *arguments)


def test_the_layers_after_it_train(embedding):
    model = torch.nn.Sequential(embedding, torch.nn.Linear(40, 1))
    model(IDS).sum().backward()
    assert torch.equal(model[1].weight.grad[0], WANT[IDS].sum((0, 1)))


def test_it_compiles_whole_and_sees_updates(embedding):
    arguments = IDS, embedding.number, 40, torch.float32
    torch.library.opcheck(torch.ops.gpunvme.embedding, arguments)
    compiled = torch.compile(
        lambda ids: embedding(ids % 3000) * 2, backend="aot_eager", fullgraph=True
    )
    assert torch.equal(compiled(IDS + 3000), WANT[IDS] * 2)
    embedding.table[5] = 1
    assert compiled(IDS[:1, :1]).tolist() == [[[2] * 40]]


def test_a_copy_outlives_its_original(embedding):
    copies = [pickle.loads(pickle.dumps(embedding.double())), copy.deepcopy(embedding)]
    embedding.table.close()
    for other in copies:
        assert torch.equal(other(IDS), WANT[IDS].double())


def test_the_gpu_bundles_cases_pass_on_the_cpu(scratch, capsys):
    context = Context(SIMULATOR, "local", scratch, None, 2, 0)
    lookups(context, "cpu")
    time_lookups(context, "cpu")
    assert capsys.readouterr().out.count(" MB/s") == 4


def logits(model, ids):
    with torch.no_grad():
        return model(ids).logits


def test_gpt2_gives_the_same_logits_with_its_position_table_on_a_volume(make_volume):
    volume = make_volume().format(size="1G").mount()
    options = {"cache_dir": volume / "hub", "allow_patterns": ["model.safetensors", "config.json"]}
    name = huggingface_hub.snapshot_download("openai-community/gpt2", **options)
    ids = torch.tensor([[464, 3139, 286, 4881, 318]])
    model = from_pretrained(transformers.AutoModelForCausalLM, name, tables="wpe")
    with model.transformer.wpe.stored.table as table:
        assert (
            table.file.path_name == "proxy" and "transformer.wpe.weight" not in model.state_dict()
        )
        commands, got = table.stats()["commands"], logits(model, ids)
        assert table.stats()["commands"] > commands
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert torch.equal(got, logits(model, ids))
    with pytest.raises(ValueError, match="transformer.wte is tied"):
        from_pretrained(transformers.GPT2LMHeadModel, name, tables="wte")


SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 3, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 1}
TOKENS = torch.arange(2, 26).reshape(2, 12) * 11


def with_ngram_tables(folder, rows_a_head=1000):
    """Two layers have a table each, which is saved in 12 shards over several files."""
    config = transformers.Qwen4ExpTextConfig(
        **SMALL,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hc_lowrank"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts"), 2),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
        num_experts_per_tok=1,
        layer_types=["linear_attention", "indexed_attention", "linear_attention"],
        **dict.fromkeys(("indexer_n_heads", "indexer_kv_heads"), 1),
        indexer_head_dim=16,
        indexer_budget=8,
        indexer_compress_ratio=2,
        ple_layer_ids=[1, 3],
        ple_embed_dim=256,
        heads_per_ngram=2,
        ngram_vocab_size_base=rows_a_head,
        make_ngram_vocab_size_divisible_by=12,
        split_ngram_parts=12,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # some start as zeros, which would hide the tables
        parameter.data.uniform_(-0.2, 0.2)
    model.save_pretrained(folder, max_shard_size=rows_a_head * 500)
    return model.eval()


def with_a_per_layer_table(folder):
    options = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
    config = transformers.Gemma4TextConfig(**SMALL, **options, intermediate_size=32)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make, name, count",
    [
        (with_ngram_tables, "ngram_embedding", 2),
        (with_a_per_layer_table, "embed_tokens_per_layer", 1),
    ],
)
def test_a_random_model_gives_the_same_logits_and_tokens(volume, make, name, count, dtype):
    make(volume.path)
    loader = transformers.AutoModelForCausalLM
    theirs = loader.from_pretrained(volume.path, dtype=dtype)
    options = {"dtype": dtype, "cache_bytes": MIB, "output_loading_info": True}
    ours, report = from_pretrained(loader, volume.path, tables=[name], **options)
    embeddings = [module for module in ours.modules() if isinstance(module, Embedding)]
    assert len(embeddings) == count and not any(report.values())
    assert torch.equal(logits(ours, TOKENS), want := logits(theirs, TOKENS))
    assert torch.equal(*(model.generate(TOKENS, max_new_tokens=3) for model in (ours, theirs)))
    with pytest.raises(TypeError, match="would lack them"):
        ours.save_pretrained(volume.path)
    keys = [key for key in gpunvme.list_safetensors(volume.path) if name in key]
    with gpunvme.open_table(volume.path, keys=keys, mode="r+") as table:
        table[:] = 0
    assert not torch.equal(logits(ours, TOKENS), want)


def test_a_models_own_embedding_class_compiles_and_is_copied(scratch):
    theirs = with_a_per_layer_table(scratch).model.embed_tokens_per_layer
    name = "model.embed_tokens_per_layer"
    model = from_pretrained(
        transformers.Gemma4ForCausalLM, scratch, tables={name: f"{name}.weight"}
    )
    module = pickle.loads(pickle.dumps(model.get_submodule(name)))
    assert torch.equal(
        torch.compile(module, backend="eager", fullgraph=True)(TOKENS), theirs(TOKENS)
    )


@pytest.mark.parametrize(
    "tables, error, words",
    [
        ("nothing", KeyError, r"no 'nothing'; its embeddings are \['model.embed_tokens'"),
        ("mlp", TypeError, "not an nn.Embedding"),
        ({"ngram_embedding": "x"}, ValueError, "names several"),
        (
            {"embed_tokens": "model.layers.0.ple.ple_embedding.ngram_embedding.shard_0.weight"},
            ValueError,
            "in the model",
        ),
    ],
)
def test_a_wrong_table_is_refused(scratch, tables, error, words):
    with_ngram_tables(scratch, 20)
    with pytest.raises(error, match=words):
        from_pretrained(transformers.AutoModelForCausalLM, scratch, tables=tables)


def memory_kib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def growth_mib(work):
    """Of the peak of resident memory, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_kib("VmRSS")
    work()
    return (memory_kib("VmHWM") - before) / 1024


def test_peak_memory_shows_that_the_tables_were_not_loaded(scratch):
    want = logits(with_ngram_tables(scratch, 60_000), TOKENS)  # 117 MiB of tables
    loader = transformers.AutoModelForCausalLM

    def run(model):
        assert torch.equal(logits(model, TOKENS), want)

    assert growth_mib(lambda: run(from_pretrained(loader, scratch, tables="ngram_embedding"))) < 20
    assert growth_mib(lambda: run(loader.from_pretrained(scratch))) > 100


class NextNodes(BaseSampler):
    """PyG's own samplers need its compiled extensions."""

    sample_from_edges = None

    def sample_from_nodes(self, inputs):
        count = len(inputs.node)
        nodes, edges = torch.cat([inputs.node, inputs.node + 1]), torch.arange(count)
        return SamplerOutput(nodes, edges + count, edges, None, metadata=(inputs.input_id, None))


class NoEdges(GraphStore):
    _put_edge_index = _get_edge_index = _remove_edge_index = None

    def get_all_edge_attrs(self):
        return [EdgeAttr(None, "coo")]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_pygs_loader_takes_features_from_tables(scratch, num_workers):
    np.save(scratch / "x.npy", WANT)
    np.save(scratch / "y.npy", np.arange(3000) % 7)
    store = FeatureStore({"x": scratch / "x.npy", "y": gpunvme.open_table(scratch / "y.npy")})
    stores = pickle.loads(pickle.dumps(store)), NoEdges()
    options = {
        "input_nodes": torch.arange(0, 2999, 30),
        "batch_size": 32,
        "num_workers": num_workers,
    }
    batches = list(NodeLoader(stores, NextNodes(), **options))
    assert len(batches) == 4
    for batch in batches:
        assert torch.equal(batch.x, WANT[batch.n_id]) and torch.equal(batch.y, batch.n_id % 7)


def test_a_feature_store_has_pygs_calls(scratch):
    store, table = FeatureStore(), gpunvme.create_table(scratch / "x.npy", (10, 3), "f4")
    with pytest.raises(KeyError, match="create_table"):
        store["paper", "x", None] = torch.ones(10, 3)
    store["paper", "x", None] = table
    store["paper", "x", None] = torch.ones(10, 3)
    assert store.update_tensor(torch.full((2, 3), 5), "paper", "x", torch.tensor([2, 4]))
    assert store["paper", "x"]()[:, 0].tolist() == [1, 1, 5, 1, 5, 1, 1, 1, 1, 1]
    assert store["paper", "x", 2].tolist() == [5] * 3 and len(store["paper", "x", slice(3)]) == 3
    assert store.get_tensor_size("paper", "x") == (10, 3) and not store.get_tensor_size("a", "x")
    assert store.get_tensor_size("paper", "x", torch.tensor([1, 2])) == (2, 3)
    assert [(a.group_name, a.attr_name) for a in store.get_all_tensor_attrs()] == [("paper", "x")]
    del store["paper", "x"]
    assert not store.get_all_tensor_attrs() and np.load(scratch / "x.npy").sum() == 54
