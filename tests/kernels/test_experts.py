import pytest
import torch

from shardline_kernels import Groups, cpu, reference
from tests.kernels.tensors import (
    assert_matches,
    assert_same_bits,
    blank,
    fenced,
    int32,
    random_weights,
)
from tests.rig.matrices import pack

pytestmark = pytest.mark.usefixtures("instruction_set")


def grouped(kernels, choices, count):
    groups = Groups(torch.full_like(choices, -7), int32([-7] * (count + 1)))
    kernels.group(choices, groups)
    return groups


def chosen(kernels, logits, k, normalize):
    choices, topk_weights = int32([[-7] * k]).repeat(len(logits), 1), torch.empty(len(logits), k)
    kernels.topk_softmax(logits, normalize, choices, topk_weights)
    return choices, topk_weights


@pytest.mark.parametrize("normalize", [False, True])
def test_choose_matches_the_reference_even_among_ties_and_nan(normalize):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, -1e30])
    for experts, k in [(8, 2), (128, 8), (19, 19), (1, 1), (5, 0), (0, 0)]:
        logits = 4 * torch.randn(60, experts)
        logits[:20] = logits[:20].round()
        logits[20:40] = odd[torch.randint(len(odd), (20, experts))]
        logits[40], logits[41] = torch.nan, -torch.inf
        for batch in [fenced(logits), logits[:0]]:
            ours, theirs = (chosen(kernels, batch, k, normalize) for kernels in (cpu, reference))
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-30, equal_nan=True)


def test_group_matches_the_reference():
    for slots, count in [(2, 8), (500, 128), (300, 2), (0, 3), (4, 0)]:
        choices = torch.randint(-1, count, (slots,)).int()
        ours, theirs = (grouped(kernels, choices, count) for kernels in (cpu, reference))
        assert torch.equal(ours.bounds, theirs.bounds)
        assert torch.equal(ours.order[: ours.bounds[-1]], theirs.order[: ours.bounds[-1]])


@pytest.mark.parametrize(
    ("dtype", "block"), [(torch.bfloat16, 0), (torch.float8_e4m3fn, 32)], ids=str
)
def test_grouped_linear_matches_the_reference(dtype, block):
    for count, k, outputs, inputs in [
        (8, 2, 131, 77),
        (40, 8, 50, 33),
        (2, 1, 4, 1100),
        (3, 1, 700, 4),
        (2, 2, 0, 5),
        (2, 2, 5, 0),
        (0, 1, 5, 5),
    ]:
        source = random_weights((count, outputs, inputs), dtype, block)
        ours, theirs = pack(cpu, *source), pack(reference, *source)
        for tokens, accumulate in [(0, False), (1, False), (3, True), (170, False), (170, True)]:
            groups = grouped(reference, torch.randint(-1, count, (tokens * k,)).int(), count)
            x, out = fenced(torch.randn(tokens, inputs)), fenced(torch.randn(tokens * k, outputs))
            expected = out.double()
            reference.grouped_linear(x.double(), theirs, groups, expected, accumulate)
            cpu.grouped_linear(x, ours, groups, out, accumulate)
            assert_matches(out, expected)


def test_combine_matches_the_reference():
    for tokens, k, width in [(1, 2, 64), (40, 8, 301), (0, 2, 5), (3, 0, 5), (3, 2, 0)]:
        x, topk_weights = fenced(torch.randn(tokens * k, width)), torch.rand(tokens, k)
        out, expected = blank(tokens, width), torch.empty(tokens, width, dtype=torch.float64)
        reference.combine(x.double(), topk_weights.double(), expected)
        cpu.combine(x, topk_weights, out)
        assert_matches(out, expected)


class Experts:
    """A router and 11 experts, over buffers that stay put."""

    def __init__(self, weights, tokens):
        self.weights, self.x = weights, torch.zeros(tokens, weights.inputs)
        self.choices, self.topk_weights = torch.zeros(tokens, 3).int(), torch.zeros(tokens, 3)
        self.groups = grouped(cpu, self.choices.flatten(), 11)
        self.slots, self.out = blank(3 * tokens, weights.outputs), blank(tokens, weights.outputs)

    def step(self):
        cpu.topk_softmax(self.x[:, :11], False, self.choices, self.topk_weights)
        cpu.group(self.choices.flatten(), self.groups)
        cpu.grouped_linear(self.x, self.weights, self.groups, self.slots)
        cpu.combine(self.slots, self.topk_weights, self.out)


@pytest.mark.parametrize(
    ("dtype", "block"), [(torch.float16, 0), (torch.float8_e4m3fn, 128)], ids=str
)
def test_a_token_has_the_same_bits_in_any_replayed_batch_on_any_threads(dtype, block):
    whole = Experts(pack(cpu, *random_weights((11, 67, 300), dtype, block)), 200)
    whole.x.normal_()
    whole.step()
    for threads, tokens in [(1, 1), (2, 1), (3, 5), (2, 37)]:
        cpu.set_threads(threads)
        part = Experts(whole.weights, tokens)
        replay = cpu.Recording(part.step)
        for first in [0, 41, 163]:
            part.x.copy_(whole.x[first : first + tokens])
            replay()
            assert_same_bits(part.out, whole.out[first : first + tokens])


@pytest.mark.parametrize(
    ("tensor", "index", "value", "message"),
    [
        ("choices", 0, 2, "choice 2"),
        ("choices", 2, -2, "choice -2"),
        ("order", 1, 3, "slot 3"),
        ("order", 0, -1, "slot -1"),
        ("bounds", 0, -1, "bound -1"),
        ("bounds", 2, 0, "bound 0"),
        ("bounds", 2, 4, "bound 4"),
    ],
)
def test_a_replay_refuses_an_index_out_of_range(tensor, index, value, message):
    choices, weights = int32([1, -1, 0]), pack(cpu, torch.zeros(2, 4, 4))
    groups, (x, out) = grouped(cpu, choices, 2), torch.zeros(2, 3, 4)
    if tensor == "choices":
        replay = cpu.Recording(lambda: cpu.group(choices, groups))
    else:
        replay = cpu.Recording(lambda: cpu.grouped_linear(x, weights, groups, out))
    getattr(groups, tensor, choices)[index] = value
    with pytest.raises(IndexError, match=message):
        replay()
