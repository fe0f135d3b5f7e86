import pytest
import torch

from shardline_kernels import Groups, gpu, reference
from tests.gpu_kernels.operands import (
    assert_close,
    assert_matches,
    blank,
    exact,
    fenced,
    random,
    realistic,
)

pytestmark = pytest.mark.triton


def chosen(kernels, logits, k, normalize):
    choices = logits.new_full((len(logits), k), -1, dtype=torch.int32)
    topk_weights = torch.full_like(choices, torch.nan, dtype=torch.float32)
    kernels.topk_softmax(logits, normalize, choices, topk_weights)
    return choices.cpu(), topk_weights.cpu()


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "k"),
    [(70, 8, 2), (5, 128, 8), (3, 5, 5), (2, 1, 1), (0, 8, 2), realistic(8192, 128, 8)],
)
def test_choices_and_their_ties_match_the_reference(tokens, experts, k, normalize, dtype, device):
    logits = (3 * random(tokens, experts, dtype=dtype)).round()
    choices, topk_weights = chosen(gpu, fenced(logits, device), k, normalize)
    expected_choices, expected_shares = chosen(reference, logits, k, normalize)
    assert torch.equal(choices, expected_choices)
    assert_close(topk_weights, exact(expected_shares))


def test_choices_are_distinct_and_in_range_whatever_the_logits(device):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])[torch.randint(4, (40, 5))]
    logits[0], logits[1] = torch.nan, -torch.inf
    for choices in chosen(gpu, logits.to(device), 4, True)[0].tolist():
        assert len(set(choices) & set(range(5))) == 4


@pytest.mark.parametrize(
    ("slots", "count"), [(1, 1), (9, 12), (4100, 3), (0, 3), (4, 0), realistic(65536, 128)]
)
def test_slots_are_grouped_stably(slots, count, device):
    choices = torch.randint(-1, count, (slots,), dtype=torch.int32)
    order, bounds = (choices.new_full((n,), -7, device=device) for n in (slots, count + 1))
    gpu.group(choices.to(device), Groups(order, bounds))
    assert bounds[0] == 0
    for index in range(count):
        members = (choices == index).nonzero().flatten()
        assert order[bounds[index] : bounds[index + 1]].tolist() == members.tolist()


@pytest.mark.parametrize(
    ("tokens", "k", "width"), [(3, 2, 77), (2, 8, 1040), (0, 2, 8), (2, 2, 0), (2, 0, 8)]
)
def test_combine_matches_the_reference(tokens, k, width, dtype, device):
    x, topk_weights = fenced(random(tokens * k, width, dtype=dtype), device), torch.rand(tokens, k)
    out = blank(tokens, width, dtype, device)
    expected = exact(out)
    reference.combine(exact(x), exact(topk_weights), expected)
    gpu.combine(x, topk_weights.to(device), out)
    assert_matches(out, expected)
