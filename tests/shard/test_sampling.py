from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from shardline_protos import inference_pb2 as api
from tests.rig.checkpoints import VOCABULARY
from tests.rig.local import LocalEngine
from tests.rig.oracle import random_prompt, reference_logits

PROMPT = random_prompt(30)


@pytest.fixture(scope="module")
def engine(llama):
    return LocalEngine(llama)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 12},
        {"temperature": 1.4, "top_p": 0.7},
        {"temperature": 0.9, "min_p": 0.1},
        {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_sampled_tokens_follow_the_distribution_that_transformers_gives(llama, engine, options):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = reference_logits(llama, PROMPT[:3], keep=1)
    for name, value in options.items():
        logits = warpers[name](value)(None, logits)
    draws = 4000
    expected = logits[0].double().softmax(0).numpy() * draws

    base = engine.request(PROMPT[:3], max_tokens=1, **options)
    requests = [replace(base, sampling=api.Sampling()) for _ in range(draws)]
    for seed, request in enumerate(requests):
        request.sampling.CopyFrom(base.sampling)
        request.sampling.seed = seed
    counts = np.bincount([w.token_ids[0] for w in engine.run(requests)], minlength=VOCABULARY)

    assert counts[expected == 0].sum() == 0
    bins = np.where(expected >= 5, np.arange(VOCABULARY), expected.argmax())  # pool the rare ones
    observed, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert scipy.stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_three_ranks_draw_the_tokens_that_one_does(llama, engine):
    """Each request runs alone, so that only those which need all logits gather them."""
    split = LocalEngine(llama, ranks=3)
    for options in [
        {"temperature": 0},
        {"temperature": 1.5},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 1.5, "top_p": 0.5},
        {"temperature": 1.5, "min_p": 0.3},
        {"temperature": 1.5, "repetition_penalty": 2, "logit_bias": {330: 4}},
    ]:
        one, three = (e.generate(PROMPT, seed=1, max_tokens=24, **options) for e in (engine, split))
        assert one.token_ids == three.token_ids, options


def test_each_position_draws_fresh_noise(engine):
    whole = engine.generate(PROMPT, temperature=100, seed=3, max_tokens=1655)
    counts = np.bincount(whole.token_ids, minlength=VOCABULARY)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 2.0},
        {"frequency_penalty": -0.3},
        {"logit_bias": {5: 6.0, 330: 5.5}},
        {"repetition_penalty": 1.2, "presence_penalty": -1.0, "frequency_penalty": 0.5},
    ],
)
def test_penalties_and_bias_follow_their_definitions(llama, engine, options):
    output = list(engine.generate(PROMPT, temperature=0, max_tokens=60, **options).token_ids)
    assert output != list(engine.generate(PROMPT, temperature=0, max_tokens=60).token_ids)
    repetition = transformers.RepetitionPenaltyLogitsProcessor(
        options.get("repetition_penalty", 1.0)
    )
    for n, logits in enumerate(reference_logits(llama, PROMPT + output[:-1], keep=60)):
        logits = repetition(torch.tensor([PROMPT + output[:n]]), logits[None])[0]
        for token_id, count in Counter(output[:n]).items():
            logits[token_id] -= options.get("presence_penalty", 0)
            logits[token_id] -= options.get("frequency_penalty", 0) * count
        for token_id, bias in options.get("logit_bias", {}).items():
            logits[token_id] += bias
        assert output[n] == logits.argmax()


def test_logprobs_are_the_models_own_whatever_the_sampling(llama, engine):
    whole = engine.generate(PROMPT, temperature=3, logit_bias={7: 100}, max_tokens=1, logprobs=0)
    expected = reference_logits(llama, PROMPT, keep=1)[0].log_softmax(0)[7].item()
    assert whole.token_ids == [7]
    assert whole.logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_min_tokens_holds_off_stop_tokens_for_exactly_that_long(engine):
    whole = engine.generate(PROMPT, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=5)
    assert list(whole.token_ids).index(7) == 5
    assert whole.finish_reason == api.FINISH_REASON_STOP


def test_sequences_that_share_biases_or_take_over_their_slots_each_get_their_own(llama):
    engine, dice = LocalEngine(llama, max_num_seqs=3, kv_cache_tokens=96), np.random.default_rng(0)
    biases = [dict(enumerate(dice.uniform(-5, 5, size))) for size in (VOCABULARY, 0, 200, 90, 9)]
    stops = [*range(0, VOCABULARY, 2)]
    options = [
        {"logit_bias": biases[n % 5], "min_tokens": 5 * (n % 3), "stop_token_ids": stops[: n * 20]}
        for n in (0, 0, 0, *range(1, 12))
    ]
    requests = [engine.request(PROMPT, temperature=0, max_tokens=24, **each) for each in options]
    for each, whole in zip(options, engine.run(requests), strict=True):
        output = list(whole.token_ids)
        logits = reference_logits(llama, PROMPT + output[:-1], keep=len(output))
        logits[:, [*each["logit_bias"]]] += torch.tensor([*each["logit_bias"].values()]).float()
        logits[: each["min_tokens"], each["stop_token_ids"]] = -torch.inf
        assert output == logits.argmax(1).tolist()
    assert engine.scheduler.preemptions


def test_allowed_tokens_need_no_masks_and_combine_with_a_bias_and_min_tokens(llama, engine):
    allowed, options = (
        [330, *range(7, 300, 5)],
        {"temperature": 0, "max_tokens": 9, "min_tokens": 6},
    )
    options |= {"logit_bias": {6: 100, 7: 50}, "stop_token_ids": [7]}
    request = engine.request(PROMPT, allowed_token_ids=allowed, **options)
    assert not request.restriction
    whole, free = engine.run([request, engine.request(PROMPT, **options)])
    logits = reference_logits(llama, PROMPT + whole.token_ids[:5], keep=6)[:, allowed]
    logits[:, 1] = -torch.inf
    assert whole.token_ids == [*(allowed[n] for n in logits.argmax(1)), 7]
    assert free.token_ids == [6] * 9


def test_a_mask_binds_its_own_sequence_and_no_other(llama, engine):
    class Chain:
        """Allows only tokens that differ from the last in their remainder by 3, by one."""

        remainder, error = 0, ""

        def mask(self):
            allowed = np.arange(VOCABULARY) % 3 == self.remainder
            return np.packbits(allowed, bitorder="little").tobytes()

        def advance(self, token_id):
            self.remainder = (token_id + 1) % 3

    free = engine.request(PROMPT, temperature=0)
    bound, beside = engine.run([engine.request(PROMPT, Chain(), temperature=0), free])
    assert beside == engine.run([free])[0]
    output = list(bound.token_ids)
    for n, logits in enumerate(reference_logits(llama, PROMPT + output[:-1], keep=16)):
        assert output[n] == 3 * logits[n % 3 :: 3].argmax() + n % 3
