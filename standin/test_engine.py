"""Start-up, cache sizing, capture and replay, with the scheduler and the runner in this process."""

import pytest
import torch

from shardline_protos import PAGE_TOKENS
from shardline_shard.errors import StartError
from standin.counts import EVERY_OPTION, save_8b_config
from standin.ledger import counting
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.heads import eagle3, with_mtp
from tests.rig.local import LocalEngine
from tests.rig.simulation import Guesser, Trusted

GIB = 1 << 30
SMALL = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return save_8b_config(tmp_path_factory.mktemp("8b"))


def serves_by_replaying(folder, model="", **settings):
    """Chunked prompts beside running streams, with and without options."""
    with counting() as starting:
        engine = LocalEngine(folder, **SMALL | settings)
    costly = EVERY_OPTION | {"grammar": None, "prompt_logprobs": 2}
    requests = [
        engine.request([1] * 5, max_tokens=9, temperature=0, model=model),
        engine.request([2] * 70, max_tokens=4, model=model, **costly),
        engine.request([3] * 33, max_tokens=2),
    ]
    with counting() as serving:
        outputs = engine.run(requests)
    assert [len(output.token_ids) for output in outputs] == [9, 4, 2]
    assert (len(outputs[1].logprobs), len(outputs[1].prompt_logprobs)) == (4, 69)
    assert starting.captures > 0
    assert serving.graphs >= 9
    assert (serving.modules, serving.captures, serving.waits) == (0, 0, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_replays(family, tmp_path):
    serves_by_replaying(FAMILIES[family](tmp_path))


def test_an_adapter_replays(llama, tmp_path):
    serves_by_replaying(llama, model="tuned", lora=[f"tuned={save_adapter(tmp_path, llama)}"])


def test_the_fp8_cache_replays(llama):
    serves_by_replaying(llama, kv_cache_dtype="fp8")


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "qwen3.5", "deepseek"])
def test_drafts_replay(llama, tmp_path, method):
    config, drafter = {"method": method}, Trusted(3, catches_up=method == "draft_model")
    if method == "ngram":
        drafter = Guesser([0] * 99)
    elif method == "draft_model":
        config["model"] = FAMILIES["gpt2"](tmp_path)
    elif method == "eagle3":
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        config["model"] = eagle3(tmp_path, llama, "speculators", **taps)
    else:
        config["method"], llama = "mtp", with_mtp(tmp_path, method)
    engine = LocalEngine(llama, speculative_config=config, **SMALL)
    requests = [
        engine.request([1] * 5, max_tokens=20, temperature=0),
        engine.request([2] * 70, max_tokens=20, **EVERY_OPTION),
    ]
    with counting() as serving:
        outputs = engine.run(requests, [drafter] * 2)
    assert [len(output.token_ids) for output in outputs] == [20, 20]
    assert engine.steps < 20
    assert (serving.modules, serving.captures, serving.waits) == (0, 0, 0)


def test_eager_mode_captures_nothing(llama):
    with counting() as counts:
        output = LocalEngine(llama, **SMALL, enforce_eager=True).generate([1] * 40, max_tokens=3)
    assert len(output.token_ids) == 3
    assert (counts.captures, counts.graphs) == (0, 0)


def test_the_cache_fills_its_share_of_the_gpu_and_the_largest_step_still_fits(llama_8b):
    engine = LocalEngine(llama_8b, device="cuda", load_format="dummy")
    costly = EVERY_OPTION | {"max_tokens": 2, "prompt_logprobs": 1}
    torch.cuda.reset_peak_memory_stats()
    engine.run([engine.request([row] * 32, **costly) for row in range(256)])
    engine.generate([1] * 9000, max_tokens=1)

    token_bytes = 2 * 32 * 8 * 128 * 2  # keys and values, layers, heads, their size, bfloat16
    cache, weights = engine.runner.capacity.pages * PAGE_TOKENS * token_bytes, 2 * 8_030_261_248
    assert 72 * GIB - weights - cache < 6 * GIB
    assert torch.cuda.max_memory_reserved() < 72 * GIB


def test_weights_that_do_not_fit_are_refused_before_they_load(llama_8b):
    with counting() as counts, pytest.raises(StartError, match="for the weights"):
        LocalEngine(llama_8b, device="cuda", load_format="dummy", gpu_memory_utilization=0.1)
    assert counts.launches == 0


def test_a_cache_that_does_not_fit_is_refused(llama):
    with pytest.raises(StartError, match="--kv-cache-tokens"):
        LocalEngine(llama, **SMALL, kv_cache_tokens=2**30)
