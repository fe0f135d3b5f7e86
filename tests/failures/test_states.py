"""Recurrent states, latents and the transformers back end, across a death and a resize."""

import pytest

from shardline.outputs import join
from tests.rig import oracle
from tests.rig.families import FAMILIES
from tests.rig.faults import VOLATILE, FaultyServer, Unsupervised, outcome
from tests.rig.tiny import save_tiny

PROMPT = oracle.random_prompt(90)
GREEDY = {"temperature": 0, "max_tokens": 35, "ignore_eos": True, "logprobs": 2, "seed": 1}
FULL = pytest.mark.full


@pytest.mark.parametrize("env", [{}, pytest.param(VOLATILE, marks=FULL)], ids=["cpu", "as a gpu"])
def test_a_kill_applies_no_token_twice_and_computes_few_again(tmp_path, env):
    with FaultyServer(FAMILIES["qwen3.5"](tmp_path), "--tp", 2, env=env) as server:
        tripwire = server.arm(117, 1)
        killed = outcome(server.client.generate(PROMPT, **GREEDY))
        assert not tripwire.exists()
        assert server.metrics()["recomputed_tokens_total",] < (48 if env else 16)
        again = join(server.client.generate(PROMPT, **GREEDY))
    assert (again.usage.cached_tokens, outcome([again])) == (80, killed)
    oracle.assert_greedy_matches(tmp_path, PROMPT, killed, 1e-3)


@FULL
@pytest.mark.parametrize("family", ["qwen3 next", "deepseek", "gemma4, shared kv", "olmoe"])
def test_a_stream_goes_on_through_a_shrink_and_the_group_grows_back(tmp_path, family):
    folder = FAMILIES[family](tmp_path) if family in FAMILIES else save_tiny(tmp_path, family)
    with Unsupervised(folder, 3, "--shrink-after", 0.2) as server:
        server.arm(117, 1)
        shrunk = join(server.client.generate(PROMPT, **GREEDY))
        server.wait_for_ranks(0, 2)
        assert server.metrics()["recomputed_tokens_total",] < 16
        server.start(1)
        server.wait_for_ranks(0, 1, 2)
        grown = join(server.client.generate(PROMPT, **GREEDY))
    assert grown.usage.cached_tokens == 80
    for whole in shrunk, grown:
        oracle.assert_greedy_matches(folder, PROMPT, whole, 1e-3)
