"""Each layer gets the cache that it declares."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_kernels import reference
from shardline_protos import PAGE_TOKENS
from shardline_shard.layers.caches import KeysAndValues, PagedCache
from shardline_shard.runner.caches import CacheLayout, Counts
from shardline_shard.weights.partitions import whole
from tests.rig import oracle
from tests.rig.families import FAMILIES, WINDOW
from tests.rig.local import LocalEngine

RANK = SimpleNamespace(kernels=reference, place=torch.device("cpu"))
SCORED = {"temperature": 0, "logprobs": 2}


def layout_of(windows, longest=1000):
    specs = [PagedCache(KeysAndValues(whole(1), 2), window) for window in windows]
    return CacheLayout(specs, longest, RANK, torch.float32)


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
    tensors = [tensor for tensor, _ in layout.by_layer(layout.allocate(Counts(2)))]
    for window, table in zip(windows, layout.tables, strict=True):
        assert (layout.windows[table] or 1000) >= (window or 1000)
    assert len(set(zip(layout.tables, map(id, tensors), strict=True))) == len(windows)
    assert sum(tensor.nbytes for tensor in set(tensors)) == 2 * layout.page_bytes
    assert layout.page_bytes * len(layout.windows) <= 1.2 * len(windows) * PAGE_TOKENS * 16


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


@pytest.mark.parametrize(
    "family", ["qwen3.5", "deepseek", "gemma4, shared kv", "llama4", "gpt-oss"]
)
def test_a_hit_on_any_kind_of_cache_gives_the_bits_of_a_cold_run(tmp_path, family):
    folder, prompt = FAMILIES[family](tmp_path), oracle.random_prompt(100)
    engine, cold = (LocalEngine(folder, max_num_batched_tokens=n) for n in (20, 256))
    longer = [*prompt, *engine.generate(prompt, max_tokens=30, **SCORED).token_ids, 5, 6]
    before, answer = engine.steps, engine.generate(longer, max_tokens=1, **SCORED)
    assert engine.steps - before == 1
    assert answer == cold.generate(longer, max_tokens=1, **SCORED)
    oracle.assert_greedy_matches(folder, longer, answer, tolerance=1e-3)


def test_long_rope_changes_every_angle_once_a_sequence_outgrows_the_original_context(tmp_path):
    folder, prompt = FAMILIES["phi3"](tmp_path), oracle.random_prompt(60)
    answer = LocalEngine(folder).generate(prompt, max_tokens=10, **SCORED)
    for n, token_id in enumerate(answer.token_ids):
        context = prompt + answer.token_ids[:n]
        expected = oracle.reference_logits(folder, context, keep=1).log_softmax(-1)
        oracle.assert_scores_match(answer.logprobs[n : n + 1], [token_id], expected, 1e-3)
