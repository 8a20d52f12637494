"""gpunvme.from_pretrained() against transformers' own, on real models."""

import gpunvme
import huggingface_hub
import pytest
import torch
import transformers
from samples import assert_same
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

pytestmark = pytest.mark.timeout(600)
FILES = ["model.safetensors", "*config.json", "tokenizer.json"]


def download(name):
    return huggingface_hub.snapshot_download(name, allow_patterns=FILES, ignore_patterns="onnx/*")


def assert_equal_models(ours, theirs):
    assert type(ours) is type(theirs) and ours.name_or_path == theirs.name_or_path
    assert ours.generation_config == theirs.generation_config
    got, want = dict(ours.named_parameters()), dict(theirs.named_parameters())
    assert got.keys() == want.keys(), "other weights are tied"
    assert all(got[n].dtype == want[n].dtype and torch.equal(got[n], want[n]) for n in want)


@pytest.mark.parametrize(
    "name, kind, prompt",
    [
        ("openai-community/gpt2", AutoModelForCausalLM, "The capital of France is"),
        ("google/flan-t5-small", AutoModelForSeq2SeqLM, "Translate to German: How old are you?"),
    ],
)
def test_a_model_with_prefixed_or_tied_weights_generates_the_same_text(name, kind, prompt):
    folder = download(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours, theirs = gpunvme.from_pretrained(kind, folder), kind.from_pretrained(folder)
    assert_equal_models(ours, theirs)
    inputs = tokenizer(prompt, return_tensors="pt")
    got, want = (
        tokenizer.decode(m.generate(**inputs, max_new_tokens=6)[0]) for m in (ours, theirs)
    )
    assert got == want and len(set(want.split())) > 3


def test_flan_t5_made_from_its_config_is_not_filled_with_the_wrong_head():
    folder = download("google/flan-t5-small")
    model = AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    with pytest.raises(ValueError, match="lm_head.weight.* are tied in memory, but differ"):
        gpunvme.load_safetensors(folder, out=model.state_dict())


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=500, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def test_a_sharded_model_on_a_volume_generates_the_same_text(make_volume):
    volume, source = make_volume().format(size="512M").mount(), download("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    model.generation_config.update(max_new_tokens=5, repetition_penalty=2.0)
    model.save_pretrained(volume / "m", max_shard_size="100MB")
    assert len(list((volume / "m").glob("*.safetensors"))) == 3
    ours = gpunvme.from_pretrained(AutoModelForCausalLM, volume / "m", dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(volume / "m", dtype="float32")
    assert_equal_models(ours, theirs)
    ids = torch.tensor([[464, 3139, 286, 4881, 318]])
    assert ours.generate(ids).tolist() == theirs.generate(ids).tolist()


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"subfolder": "part"}])
def test_shards_and_options_mean_what_they_do_to_transformers(scratch, options):
    folder, kind = scratch / options.get("subfolder", ""), transformers.LlamaForCausalLM
    small_llama().half().save_pretrained(
        folder, max_shard_size="60KB", variant=options.get("variant")
    )
    (folder / "generation_config.json").unlink()
    config = (folder / "config.json").read_text().replace('"dtype": "float16"', '"num_beams": 3')
    (folder / "config.json").write_text(config)
    ours, report = gpunvme.from_pretrained(kind, scratch, output_loading_info=True, **options)
    assert_equal_models(ours, kind.from_pretrained(scratch, **options))
    assert ours.dtype == torch.float16 and not any(report.values())


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_options_may_set_the_fields_of_the_configuration(scratch, kind):
    small_llama().save_pretrained(scratch)
    options = {"use_cache": False, "eos_token_id": 7, "num_labels": 3, "dtype": "float16"}
    options |= {"attn_implementation": "eager", "local_files_only": True}
    ours = gpunvme.from_pretrained(kind, scratch, **options)
    theirs = kind.from_pretrained(scratch, **options)
    assert_equal_models(ours, theirs)
    assert ours.config == theirs.config and ours.config._attn_implementation == "eager"
    assert (ours.config.eos_token_id, ours.config.num_labels) == (7, 3)


def test_experts_that_transformers_stacks_as_it_loads_are_the_same(scratch):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8}
    config = transformers.MixtralConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(scratch)
    ours = gpunvme.from_pretrained(AutoModelForCausalLM, scratch)
    assert len(gpunvme.list_safetensors(scratch)) > len(ours.state_dict())
    assert_equal_models(ours, AutoModelForCausalLM.from_pretrained(scratch))


def test_the_language_model_of_a_multimodal_checkpoint_is_the_same(scratch):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    text = {"vocab_size": 99, "num_hidden_layers": 1, "num_key_value_heads": 4, "pad_token_id": 0}
    vision = {"num_hidden_layers": 1, "num_global_layers": 1, "vision_output_dim": 64}
    config = transformers.MllamaConfig(
        text_config=sizes | text | {"cross_attention_layers": []},
        vision_config=sizes | vision | {"image_size": 28, "intermediate_layers_indices": [0]},
    )
    transformers.MllamaForConditionalGeneration(config).save_pretrained(scratch)
    ours = gpunvme.from_pretrained(AutoModelForCausalLM, scratch)
    assert_equal_models(ours, AutoModelForCausalLM.from_pretrained(scratch))


def test_an_index_that_disagrees_with_its_shards_loads_as_in_transformers(scratch):
    small_llama().save_pretrained(scratch, max_shard_size="150KB")
    first, *_, last = sorted(scratch.glob("*.safetensors"))
    twice = {name: array + 1 for name, array in gpunvme.load_safetensors(first).items()}
    gpunvme.save_safetensors(gpunvme.load_safetensors(last) | twice, last, {"format": "pt"})
    index = scratch / "model.safetensors.index.json"
    lines = index.read_text().splitlines()
    index.write_text("\n".join(line for line in lines if "layers.1.mlp.up_proj" not in line))
    want = AutoModelForCausalLM.from_pretrained(scratch).state_dict()
    del want["lm_head.weight"]
    assert_same(gpunvme.load_safetensors(scratch, "cpu"), want)


def test_a_name_on_the_hub_is_refused_with_the_fix():
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        gpunvme.from_pretrained(AutoModelForCausalLM, "openai-community/gpt2")
