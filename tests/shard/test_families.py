"""Every family against transformers, with prompts that are longer than its window."""

import functools

import pytest
import torch

from shardline.outputs import join
from shardline_shard.models.interface import Model
from tests.rig import oracle
from tests.rig.checkpoints import save_llama
from tests.rig.families import (
    FAMILIES,
    RECENT,
    WINDOW,
    compressed_config,
    fp8_config,
    save_fp8,
    save_opt,
)
from tests.rig.faults import FaultyServer
from tests.rig.local import LocalEngine
from tests.rig.tiny import save_tiny

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: FAMILIES[family](tmp_path_factory.mktemp("a family")))


def matrix(is_sampled):
    return pytest.mark.parametrize(
        ("family", "ranks"),
        [
            pytest.param(family, ranks, marks=() if is_sampled(family, ranks) else pytest.mark.full)
            for family in FAMILIES
            for ranks in (1, 2, 3)
        ],
    )


@matrix(lambda family, ranks: ranks == 2)
def test_replays_agree_with_transformers_and_have_the_bits_of_eager_steps(
    saved, family, ranks, monkeypatch
):
    prompts = [oracle.random_prompt(length) for length in (1, WINDOW, 200)]
    eager, replaying = (
        LocalEngine(saved(family), ranks=ranks, max_num_batched_tokens=77, enforce_eager=eager)
        for eager in (True, False)
    )
    requests = [eager.request(prompt, **SCORED) for prompt in prompts]
    wholes = eager.run(requests)
    monkeypatch.delattr(Model, "__call__")  # so that no step can run from Python
    assert replaying.run(requests) == wholes
    for prompt, whole in zip(prompts, wholes, strict=True):
        oracle.assert_agrees(saved(family), prompt, whole)


@pytest.mark.triton
@matrix(lambda family, ranks: (family, ranks) in [("gemma2", 1), ("mixtral fp8, static", 1)])
def test_the_triton_kernels_agree_with_transformers(saved, family, ranks):
    engine = LocalEngine(saved(family), ranks=ranks, kernels="triton")
    prompt = oracle.random_prompt(WINDOW + 2)
    oracle.assert_agrees(saved(family), prompt, engine.generate(prompt, max_tokens=2, **SCORED))


@pytest.mark.parametrize(
    "family", ["gemma2", "mixtral", "qwen3 moe fp8, blocks", "qwen3.5", "deepseek", "llama4"]
)
def test_bits_do_not_depend_on_the_batch_or_on_chunks(saved, family):
    prompts = [oracle.random_prompt(length) for length in (3, 40, 300)]
    alone = [LocalEngine(saved(family)).generate(prompt, **SCORED) for prompt in prompts]
    engine = LocalEngine(saved(family), max_num_batched_tokens=7, enforce_eager=True)
    assert engine.run([engine.request(prompt, **SCORED) for prompt in prompts]) == alone


@pytest.mark.parametrize(
    "options",
    [
        {"config": fp8_config(), "tile": (None, None), "shape": (1,)},
        {"config": compressed_config("tensor"), "tile": (None, None), "shape": (1,)},
        {"config": compressed_config("block", block_structure=[32, 16]), "tile": (32, 16)},
    ],
)
def test_other_forms_of_fp8_agree_with_their_dequantized_weights(tmp_path, options):
    folder, prompt = save_fp8(tmp_path, save_llama, **options), oracle.random_prompt(20)
    oracle.assert_agrees(folder, prompt, LocalEngine(folder, ranks=3).generate(prompt, **SCORED))


def test_opt_without_biases_or_a_last_norm_agrees_with_transformers(tmp_path):
    folder = save_opt(tmp_path, enable_bias=False, _remove_final_layer_norm=True, spread=0.1)
    prompt = oracle.random_prompt(20)
    oracle.assert_agrees(folder, prompt, LocalEngine(folder, ranks=2).generate(prompt, **SCORED))


def test_more_ranks_than_heads_and_experts_columns_agree_with_transformers(tmp_path):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 2}
    folder, prompt = FAMILIES["qwen3 moe fp8, blocks"](tmp_path, **shape), oracle.random_prompt(20)
    oracle.assert_agrees(folder, prompt, LocalEngine(folder, ranks=4).generate(prompt, **SCORED))


@pytest.mark.triton
def test_an_fp8_cache_rounds_but_stays_close(tmp_path):
    folder, prompt = save_llama(tmp_path, spread=0.1), oracle.random_prompt(18)
    engine = LocalEngine(folder, kernels="triton", kv_cache_dtype="fp8")
    whole = engine.generate(prompt, max_tokens=2, temperature=0, logprobs=0)
    context = prompt + whole.token_ids[:1]
    expected = oracle.reference_logits(folder, context, keep=2).log_softmax(-1)
    oracle.assert_scores_match(whole.logprobs, list(whole.token_ids), expected, tolerance=0.1)
    assert whole.logprobs[0].logprob != pytest.approx(expected[0].max().item(), abs=1e-5)


@pytest.mark.parametrize(
    "kind", ["qwen3_5", *(pytest.param(k, marks=pytest.mark.full) for k in ("llava", "mistral3"))]
)
def test_a_multimodal_checkpoint_serves_as_its_text_model(tmp_path, kind):
    folder, prompt = save_tiny(tmp_path, kind), oracle.random_prompt(20)
    oracle.assert_agrees(folder, prompt, LocalEngine(folder, ranks=2).generate(prompt, **SCORED))


@pytest.mark.full
@pytest.mark.parametrize("family", RECENT)
def test_a_recent_family_is_quantized_alike_at_any_rank_count(saved, family):
    def scores(**settings):
        engine = LocalEngine(saved(family), activation_dtype="float32", **settings)
        whole = engine.generate(oracle.random_prompt(40), max_tokens=1, prompt_logprobs=0)
        return torch.tensor([entry.logprob for entry in whole.prompt_logprobs])

    one, three = (scores(ranks=ranks, quantization="int8") for ranks in (1, 3))
    assert (one - three).abs().max() < 1e-3 < (one - scores()).abs().median() < 0.1


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("mixtral fp8, static", 4), ("opt, norms after", 2), ("internlm2", 2), ("gemma2", 3)]
    + [(family, 2) for family in RECENT],
)
def test_a_server_agrees_with_transformers_across_a_kill(saved, family, ranks):
    prompt = oracle.random_prompt(40)
    with FaultyServer(saved(family), "--tp", ranks, armed=[(50, 1)]) as server:
        whole = join(server.client.generate(prompt, max_tokens=20, ignore_eos=True, **SCORED))
        server.wait_until_ready(after_epoch=1)
    oracle.assert_agrees(saved(family), prompt, whole)
