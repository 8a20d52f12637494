"""A real model's KV cache, in the store."""

import itertools
import os

import gpunvme
import pytest
import torch
import transformers
from gpunvme.kv import Store
from test_kv import child, flip_on_disk, path_of
from test_pretrained import download
from volume import MIB

PROMPT = (
    "The quick brown fox jumps over the lazy dog, and then it runs into the forest, where it meets "
    "a wise old owl. The owl has lived there for many years, and knows every tree. One day the fox "
    "asks the owl how to find the river, and the owl says"
)
PAGE_TOKENS = 16


class Engine:
    """As small as an engine can be: pages for each layer, whose keys are their prompts' starts."""

    def __init__(self):
        folder = download("openai-community/gpt2")
        self.model = gpunvme.from_pretrained(transformers.AutoModelForCausalLM, folder, "cpu")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
        ends = range(PAGE_TOKENS, self.prompt.shape[1], PAGE_TOKENS)
        self.keys = [str(self.prompt[0, :end].tolist()) for end in ends]

    @torch.no_grad()
    def generate(self, store):
        """Returns the new tokens, and how many of the prompt's were not computed."""
        pools = torch.full((12, 2, len(self.keys), 12, PAGE_TOKENS, 64), torch.nan)
        pages = gpunvme.Pages(*pools.flatten(0, 1))
        buffers = [pages[i] for i in range(len(self.keys))]
        nhits = [*store.get(self.keys, buffers), False].index(False)
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(pools[:, :, :nhits] if nhits else ()):
            cache.update(*(half.transpose(0, 1).flatten(1, 2)[None] for half in pair), layer)
        tokens, new = [], self.prompt[:, nhits * PAGE_TOKENS :]
        for _ in range(8):
            new = self.model(new, cache=cache, logits_to_keep=1).logits.argmax(-1)
            tokens.append(new.item())
        for pair, layer in zip(pools, cache.layers, strict=True):
            for pool, half in zip(pair, (layer.keys, layer.values), strict=True):
                paged = half[0, :, : len(pool) * PAGE_TOKENS].unflatten(1, (-1, PAGE_TOKENS))
                pool.copy_(paged.transpose(0, 1))
        assert all(store.put(self.keys, buffers, replace=False))
        return tokens, nhits * PAGE_TOKENS


@pytest.mark.timeout(600)
def test_a_models_cache_outlasts_kills_and_is_recomputed_after_a_flipped_bit(volume):
    engine, (reader, writer) = Engine(), os.pipe()
    want = engine.model.generate(engine.prompt, max_new_tokens=8, do_sample=False)[0, -8:].tolist()

    def serve():
        torch.set_num_threads(1)  # OpenMP's threads stay in the parent
        store = Store(volume / "kv", "100MB")
        assert engine.generate(store) == (want, 0)
        store.sync()
        os.write(writer, b"!")
        for i in itertools.count():
            store.put([str(i % 9)], [bytes(MIB)])

    with child(serve):
        os.close(writer)
        assert os.read(reader, 1)
    os.close(reader)
    volume.kill()
    volume.mount()
    with Store(volume / "kv", "100MB") as store:
        assert engine.generate(store) == (want, 48)
    flip_on_disk(volume, path_of(volume / "kv", engine.keys[1]))
    with Store(volume / "kv", "100MB") as store:
        assert engine.generate(store) == (want, 16) and store.stats()["damaged"] == 1
        assert engine.generate(store) == (want, 48)
