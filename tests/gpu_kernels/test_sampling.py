from itertools import product

import pytest
import torch
import triton
import triton.language as tl

from shardline_kernels import Draws, gpu, reference
from shardline_kernels.gpu.filters import find_floors
from shardline_kernels.gpu.noise import gumbel_of_bits
from tests.gpu_kernels.operands import fenced, full, realistic

pytestmark = pytest.mark.triton


def draws_of(settings):
    """One row for each (temperature, top_k, top_p, min_p)."""
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64).T.contiguous()
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    positions = torch.randint(2**20, (len(settings),), dtype=torch.int32)
    return Draws(temperature.float(), top_k.int(), top_p.float(), min_p.float(), seeds, positions)


def sample(kernels, logits, draws, device, first_id=0):
    scores = torch.empty(len(logits), device=device)
    ids = torch.full((len(logits),), -2, dtype=torch.int32, device=device)
    draws = Draws(*(column.to(device) for column in vars(draws).values()))
    kernels.sample(fenced(logits, device), first_id, draws, scores, ids)
    return scores.cpu(), ids.cpu()


def assert_same_winners(logits, draws, device, first_id=0):
    scores, ids = sample(gpu, logits, draws, device, first_id)
    expected_scores, expected_ids = sample(reference, logits, draws, "cpu", first_id)
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(scores, expected_scores, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("width", [1100, full(0), full(1), full(7)])
@pytest.mark.parametrize("tied", [False, full(True)])
def test_sample_picks_the_reference_token(width, tied, device):
    settings = [(0, 0, 1, 0), (0, 5, 0.5, 0.1)]
    settings += product([0.6, 5], [0, 1, 30, 5000], [1, 0.53], [0, 0.4])
    logits = 2 * torch.randn(len(settings), width)
    assert_same_winners(logits.round() if tied else logits, draws_of(settings), device, first_id=77)


@pytest.mark.parametrize(("width", "repeats"), [full(33001, 1), realistic(128256, 16)])
def test_sample_picks_the_reference_token_from_a_large_vocabulary(width, repeats, device):
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (1.5, 50, 1, 0), (1.5, 0, 0.3, 0), (2, 20000, 0.9, 0)]
    logits = 3 * torch.randn(len(settings) * repeats, width)
    assert_same_winners(logits, draws_of(settings * repeats), device)


@pytest.mark.parametrize("tied", [False, True])
def test_filters_keep_exactly_the_tokens_that_the_reference_keeps(tied, device):
    settings = [(1, 1, 1, 0), (1, 40, 1, 0), (0.7, 0, 0.9, 0), (2, 99, 0.6, 0), (1, 0, 0.99, 0.02)]
    settings += [(3, top_k, 0.5, 0) for top_k in (10, 20, 30, 50)]
    draws, logits = draws_of(settings), 2 * torch.randn(len(settings), 500)
    logits = logits.round() if tied else logits
    on_device = Draws(*(column.to(device) for column in vars(draws).values()))
    floors = find_floors(logits.to(device), on_device).cpu()
    for row, values in enumerate(logits.double()):
        expected = reference._lowest_kept(values, draws, row)
        assert torch.equal(values >= floors[row], values >= expected)


@pytest.mark.parametrize("special", [torch.nan, full(-torch.inf), full(torch.inf), full(-3e38)])
@pytest.mark.parametrize("share", [full(0.1), 0.9, 1])
def test_extreme_logits_and_temperatures_pick_the_reference_token(special, share, device):
    settings = list(product([0, 1e-44, 1, 1e20], [0, 9], [1, 0.77], [0.1]))
    logits = torch.randn(len(settings), 67)
    logits[torch.rand(logits.shape) < share] = special
    assert_same_winners(logits, draws_of(settings), device)


@pytest.mark.full
def test_senseless_settings_still_pick_a_token(device):
    odd = [torch.nan, torch.inf, -1, 0.5]
    settings = list(product(odd, [-5, 3], odd, odd))
    _, ids = sample(gpu, torch.randn(len(settings), 35), draws_of(settings), device)
    assert ((ids >= 0) & (ids < 35)).all()


def test_the_best_of_the_slices_is_the_winner_of_the_whole(device):
    draws = draws_of([(temperature, 0, 1, 0) for temperature in [0, 0, 0.5, 1, 2]])
    logits = torch.randn(5, 3001).round()
    cuts = [(0, 1000), (1000, 1000), (1000, 1003), (1003, 3001)]
    parts = [sample(gpu, logits[:, first:last], draws, device, first) for first, last in cuts]
    scores, ids = (torch.stack(column) for column in zip(*parts, strict=True))
    best, part = scores.max(0)
    whole_scores, whole_ids = sample(gpu, logits, draws, device)
    assert torch.equal(best, whole_scores)
    assert torch.equal(ids[part, torch.arange(5)], whole_ids)


@triton.jit
def _noise_of(bits, out, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(out + index, gumbel_of_bits(tl.load(bits + index)))


def test_noise_is_accurate_to_the_end_of_both_tails(device):
    small = torch.logspace(0, 51, 512, base=2, dtype=torch.float64).long() - 1
    bits, noise = torch.cat([small, 2**52 - 1 - small]), torch.empty(1024, device=device)
    _noise_of[(1,)](bits.to(device), noise, 1024)
    expected = -(-(-(bits.double() + 0.5) / 2**52).log1p()).log()
    torch.testing.assert_close(noise.cpu().double(), expected, rtol=3e-7, atol=2e-6)
