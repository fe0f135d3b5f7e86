"""Each layer gets the cache that it declares."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_kernels import reference
from shardline_protos import PAGE_TOKENS
from shardline_shard import models
from shardline_shard.layers.caches import KeysAndValues, Latent, PagedCache, RecurrentState
from shardline_shard.models.llama import Llama
from shardline_shard.runner.caches import CacheLayout
from shardline_shard.weights.partitions import whole
from tests.rig import oracle
from tests.rig.checkpoints import save_llama
from tests.rig.families import FAMILIES, WINDOW
from tests.rig.local import LocalEngine

RANK = SimpleNamespace(kernels=reference, place=torch.device("cpu"))
SCORED = {"temperature": 0, "logprobs": 2}


def layout_of(windows, longest=1000):
    specs = [PagedCache(KeysAndValues(whole(1), 2), window) for window in windows]
    return CacheLayout(specs, longest, 3, RANK, torch.float32)


@pytest.mark.parametrize(
    ("windows", "tables"),
    [
        ([None] * 32, [0]),
        ([100] * 32, [100]),
        ([1000, None], [0]),
        ([100, None] * 21, [100, 0]),
        (([100] * 5 + [None]) * 8, [100] * 5 + [0]),
    ],
)
def test_layers_that_look_equally_far_back_share_a_page_table(windows, tables):
    assert layout_of(windows).windows == tables


@given(st.lists(st.sampled_from([None, 10, 300]), min_size=1, max_size=70))
def test_every_layer_keeps_its_window_and_no_two_in_a_table_share_memory(windows):
    layout = layout_of(windows)
    tensors = layout.by_layer(layout.allocate(pages=2))
    for window, table in zip(windows, layout.tables, strict=True):
        assert (layout.windows[table] or 1000) >= (window or 1000)
    assert len(set(zip(layout.tables, map(id, tensors), strict=True))) == len(windows)
    assert sum(tensor.nbytes for tensor in set(tensors)) == 2 * layout.page_bytes
    assert layout.page_bytes * len(layout.windows) <= 1.05 * len(windows) * PAGE_TOKENS * 16


@pytest.mark.parametrize(("family", "length"), [("mistral", 900), ("gemma2", 330)])
def test_a_sequence_longer_than_the_cache_fits_because_windows_free_pages(tmp_path, family, length):
    folder, prompt = FAMILIES[family](tmp_path), oracle.random_prompt(length)
    engine = LocalEngine(folder, kv_cache_tokens=256, max_num_batched_tokens=2 * WINDOW)
    first = engine.generate(prompt, max_tokens=40, **SCORED)
    oracle.assert_greedy_matches(folder, prompt, first, tolerance=1e-3)

    before, longer = engine.steps, [*prompt, *first.token_ids]
    oracle.assert_greedy_matches(
        folder, longer, engine.generate(longer, max_tokens=1, **SCORED), 1e-3
    )
    assert engine.steps - before == 1  # The rest was cached.


@dataclass
class RunningMean:
    """A new kind of layer, which keeps either each token's input or just their sum."""

    cache_spec: PagedCache | RecurrentState

    def __call__(self, x, cache):
        data, batch, out = cache.data, cache.batch, torch.empty_like(x)
        for n, (row, position) in enumerate(zip(batch.rows, batch.positions.tolist(), strict=True)):
            if isinstance(self.cache_spec, RecurrentState):
                total = data[row] = x[n] + (data[row] if position else 0)
            else:
                pages = batch.page_table[row, : position // PAGE_TOKENS + 1]
                data[pages[-1], 0, position % PAGE_TOKENS] = x[n]
                total = data[pages, 0].flatten(0, 1)[: position + 1].sum(0)
            out[n] = total / (position + 1)
        return out


@pytest.mark.parametrize("spec", [PagedCache(Latent(72)), RecurrentState((72,))], ids=repr)
def test_a_new_kind_of_layer_needs_only_to_declare_its_cache(tmp_path, monkeypatch, spec):
    class Hybrid(Llama):
        def attention(self, name, index):
            attention = super().attention(name, index)
            return attention if index else RunningMean(spec)

    def running_mean(_, args, kwargs, output):
        x = kwargs["hidden_states"]
        return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None], None

    folder = save_llama(tmp_path)
    monkeypatch.setitem(models.FAMILIES, "llama", ("LlamaForCausalLM", Hybrid))
    first_layer = oracle.reference_model(folder).model.layers[0]
    first_layer.self_attn.register_forward_hook(running_mean, with_kwargs=True)
    engine = LocalEngine(folder, enforce_eager=True, max_num_batched_tokens=20)
    prompts = [oracle.random_prompt(length) for length in (5, 50, 50)]
    wholes = engine.run([engine.request(prompt, **SCORED) for prompt in prompts])
    for prompt, answer in zip(prompts, wholes, strict=True):
        oracle.assert_greedy_matches(folder, prompt, answer, tolerance=1e-3)
