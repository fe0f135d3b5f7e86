from itertools import product

import pytest
import torch
from scipy.stats import chisquare
from transformers.generation import logits_process

from shardline_kernels import Draws, cpu, reference
from tests.kernels.tensors import assert_same_bits, fenced, int32

pytestmark = pytest.mark.usefixtures("instruction_set")


def draws_of(settings):
    """One row for each (temperature, top_k, top_p, min_p)."""
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64).T.contiguous()
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    positions = torch.randint(2**20, (len(settings),), dtype=torch.int32)
    return Draws(temperature.float(), top_k.int(), top_p.float(), min_p.float(), seeds, positions)


def sample(kernels, logits, draws, first_id=0):
    scores, ids = torch.empty(len(logits)), int32([-2] * len(logits))
    kernels.sample(fenced(logits), first_id, draws, scores, ids)
    return scores, ids


def assert_same_winners(logits, draws, first_id=0):
    actual, expected = (sample(kernels, logits, draws, first_id) for kernels in (cpu, reference))
    assert actual[1].tolist() == expected[1].tolist()
    torch.testing.assert_close(actual[0], expected[0], rtol=2e-7, atol=0)


@pytest.mark.parametrize("width", [0, 1, 7, 1001])
@pytest.mark.parametrize("tied", [False, True])
def test_sample_picks_the_reference_token(width, tied):
    settings = list(product([0, 0.3, 1, 5], [0, 1, 5, 300, 5000], [1, 0.93, 0.11], [0, 0.05, 1]))
    logits = 2 * torch.randn(len(settings), width)
    assert_same_winners(logits.round() if tied else logits, draws_of(settings), first_id=77)


def test_sample_picks_the_reference_token_from_a_real_vocabulary():
    settings = list(product([0.7, 1.5], [0, 50, 20000], [1, 0.9, 0.3], [0]))
    assert_same_winners(3 * torch.randn(len(settings), 50257), draws_of(settings))


@pytest.mark.parametrize("special", [torch.nan, -torch.inf, torch.inf, 3e38, -3e38])
@pytest.mark.parametrize("share", [0.1, 0.95, 1])
def test_extreme_logits_and_temperatures_pick_the_reference_token(special, share):
    settings = list(product([0, 1e-44, 1e-9, 1, 1e20], [0, 9, 2**31 - 1], [1, 0.77], [0, 0.1]))
    logits = torch.randn(len(settings), 67)
    logits[torch.rand(logits.shape) < share] = special
    assert_same_winners(logits, draws_of(settings))


def test_senseless_settings_still_pick_a_token():
    odd = [torch.nan, torch.inf, -1, 0, 2, 3e38]
    settings = list(product(odd, [-5, 0, 3], odd, odd))
    _, ids = sample(cpu, torch.randn(len(settings), 35), draws_of(settings))
    assert ((ids >= 0) & (ids < 35)).all()


def test_the_best_of_the_slices_is_the_winner_of_the_whole():
    draws = draws_of([(temperature, 0, 1, 0) for temperature in [0, 0.5, 1, 2] * 16])
    logits = torch.randn(64, 3001).round()
    cuts = [(0, 1000), (1000, 1000), (1000, 1003), (1003, 3001)]
    parts = [sample(cpu, logits[:, first:last], draws, first) for first, last in cuts]
    scores, ids = (torch.stack(column) for column in zip(*parts, strict=True))
    best, part = scores.max(0)
    whole_scores, whole_ids = sample(cpu, logits, draws)
    assert_same_bits(best, whole_scores)
    assert torch.equal(ids[part, torch.arange(64)], whole_ids)


@pytest.mark.parametrize(
    "setting", [(1.0, 0, 1, 0), (0.7, 12, 1, 0), (1.3, 0, 0.8, 0), (1.5, 25, 0.9, 0.15)], ids=str
)
def test_frequencies_follow_the_warpers_of_transformers(setting):
    temperature, top_k, top_p, min_p = setting
    logits = warped = torch.randn(1, 40)
    for warper in [
        logits_process.TemperatureLogitsWarper(temperature),
        logits_process.TopKLogitsWarper(top_k or 40),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    ]:
        warped = warper(None, warped)
    expected = 20000 * warped[0].double().softmax(0)
    _, ids = sample(cpu, logits.expand(20000, -1), draws_of([setting] * 20000))
    counts, kept = ids.bincount(minlength=40), expected > 0
    assert counts[~kept].sum() == 0
    assert chisquare(counts[kept].numpy(), expected[kept].numpy()).pvalue > 1e-3
