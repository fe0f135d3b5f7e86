"""The ops at a step's two ends: expanding its chunks, and adjusting and scoring its logits."""

import pytest
import torch

from shardline_kernels import Biases, Penalties, gpu, reference
from tests.gpu_kernels.operands import assert_matches, exact, fenced, realistic
from tests.rig.chunks import STEPS, check_commit, check_expansion

pytestmark = pytest.mark.triton


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32)


def check(op, logits, device, make_operands):
    expected, actual = exact(logits), fenced(logits, device)
    getattr(reference, op)(expected, *make_operands(lambda x: x))
    getattr(gpu, op)(actual, *make_operands(lambda x: x.to(device)))
    assert not torch.equal(expected, exact(logits))
    assert_matches(actual, expected)


@pytest.mark.parametrize("step", STEPS, ids=str)
def test_chunks_expand_to_their_tokens_and_then_padding(step, device):
    check_expansion(gpu, *step, device=device)


def test_drafts_stand_until_the_first_that_is_not_the_sampled_token(device):
    check_commit(gpu, device)


@pytest.mark.parametrize(("width", "length"), [(300, 1500), realistic(128_256, 40_000)])
def test_penalties_charge_each_token_once_by_its_count(width, length, device):
    tokens, positions = torch.randint(width, (5, length)).int(), int32([length, 9, 40, 1])
    columns = [int32([0, 2, 3]), int32([4, 1, 0]), int32([length // 9, 30, 1])]
    columns += torch.tensor([[1.3, 0.7, 2], [0.5, -1, 1], [0.01, 0.25, 1]])
    check(
        "penalize",
        torch.randn(4, width),
        device,
        lambda put: (Penalties(*map(put, columns)), put(positions), put(tokens)),
    )


@pytest.mark.parametrize("width", [1100, realistic(128_256)])
def test_a_ban_ends_at_its_position_and_leaves_the_bias(width, device):
    table = torch.randn(3, 1, width).repeat(1, 2, 1)
    table[:, 1, ::7] = -torch.inf
    columns = [table, int32([0, 2, 3]), int32([2, 2, 0]), int32([3, 8, 0])]
    check(
        "add_biases",
        torch.randn(4, width),
        device,
        lambda put: (Biases(*map(put, columns)), put(int32([2, 5, 8, 1]))),
    )


@pytest.mark.parametrize("width", [5, 1031, realistic(128_256)])
def test_masks_forbid_the_tokens_of_their_clear_bits(width, device):
    masks = torch.randint(256, (2, -(-width // 8)), dtype=torch.uint8)
    check(
        "apply_masks", torch.randn(3, width), device, lambda put: (put(int32([2, 0])), put(masks))
    )


@pytest.mark.parametrize(
    ("width", "alternatives"), [(7, 7), (50, 0), (9000, 8), realistic(128_256, 20)]
)
def test_scores_are_the_log_softmax_of_a_token_and_of_the_best(width, alternatives, device):
    logits = 4 * torch.randn(3, width)
    logits[0, 3::4096] += 30  # the best are all in one lane
    logits[1] = logits[1].round().clamp(max=3)  # ties
    logits[2, 2:] = -torch.inf
    own = int32([width - 1, 0, 1])
    logprobs = torch.empty(3, 1 + alternatives, device=device)
    ids = torch.empty_like(logprobs, dtype=torch.int32)
    gpu.score(fenced(logits, device), own.to(device), logprobs, ids)
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :alternatives]
    assert torch.equal(ids.cpu(), torch.cat([own[:, None], best.int()], dim=1))
    expected = exact(logits).log_softmax(1).gather(1, ids.cpu().long())
    torch.testing.assert_close(exact(logprobs), expected, rtol=1e-5, atol=1e-5)
