"""Checks that hold for any backend: most run an op beside the reference in float64."""

from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate

import torch

from shardline_kernels import Batch, Chunks, DeltaGates, Groups, Inputs, SigmoidRouting, reference

TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-5}
ROWS = 3
# Each step maps a row to the positions of its new tokens.
STEPS = [
    {0: range(1), 2: range(37), 1: range(2)},
    {0: range(1, 2), 1: range(2, 3), 2: range(37, 38)},
    {1: range(3, 21), 2: range(38, 39)},
]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def batch_of(step, **more):
    """Its pages are in descending order."""
    pages = torch.arange(ROWS * 40, dtype=torch.int32).flip(0).view(ROWS, -1)
    positions = int32([position for run in step.values() for position in run])
    rows = int32([row for row, run in step.items() for _ in run])
    starts = int32([0, *accumulate(map(len, step.values()))])
    return Batch(positions, rows, pages, starts, len(rows) == len(step), **more)


def _converted(value, convert):
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(_converted(each, convert) for each in value)
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.init]
        return replace(value, **{name: _converted(getattr(value, name), convert) for name in names})
    return value


@dataclass
class Own:
    """An operand that each side keeps from call to call, in its own layout."""

    ours: torch.Tensor
    exact: torch.Tensor


@dataclass
class Backend:
    kernels: object
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def stale(self, *shape, dtype=None):
        ours = torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)
        return Own(ours, ours.to("cpu", torch.float64))

    def check(self, op, *operands, **options):
        """Every plain tensor among the operands must end up as the reference leaves it."""

        def run(kernels, side, convert):
            def each(x):
                return getattr(x, side) if isinstance(x, Own) else _converted(x, convert)

            given = [*map(each, operands)]
            getattr(kernels, op)(*given, **{name: each(x) for name, x in options.items()})
            return [x for x, y in zip(given, operands, strict=True) if isinstance(y, torch.Tensor)]

        ours = run(self.kernels, "ours", lambda x: x.to(self.device, copy=True))
        exact = run(
            reference, "exact", lambda x: x.double() if x.is_floating_point() else x.clone()
        )
        for actual, expected in zip(ours, exact, strict=True):
            tolerance = TOLERANCES[self.dtype]
            actual = actual.to("cpu", expected.dtype)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        return ours


def rotation(on, interleaved, size):
    batch = batch_of(STEPS[0], rope_offsets=int32([0, 50, 7]))
    x, angles = on.random(len(batch.rows), 3, size), 6 * torch.rand(99, size // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    on.check("rotate", x, table, batch, interleaved, torch.zeros_like(x))


def gates(on, width):
    x, up, out = (4 * on.random(5, width) for _ in range(3))
    on.check("clamped_swiglu", x, up, 1.702, 3.0, out)
    for kind in "sigmoid", "identity":
        on.check("activate", kind, x, up, out)


def sigmoid_routing(on, experts, groups, kept, k):
    rule = SigmoidRouting(0.2 * torch.randn(experts), groups, kept, normalize=True, scale=2.5)
    for each in rule, SigmoidRouting():
        room = torch.zeros(9, k, dtype=torch.int32), torch.zeros(9, k)
        on.check("topk_sigmoid", torch.randn(9, experts), each, *room)


def repeated_choices(on, each):
    choices, ours = int32([2, -1, 0, 2, 1]).to(on.device), int32([0] * (5 * each + 4)).to(on.device)
    groups = Groups(*ours.split([5 * each, 4]))
    on.kernels.group(choices, groups)
    assert groups.bounds.tolist() == [0, each, 2 * each, 4 * each]
    slots = [token * each + n for token in (2, 4, 0, 3) for n in range(each)]
    assert groups.order[: 4 * each].tolist() == slots


def sinks_and_chunks(on, window, chunked, longest):
    shape = ROWS * 40, 16, 2, 16
    ours = on.kernels.new_cache(*shape, on.dtype, torch.device(on.device)).fill_(torch.nan)
    cache = Own(ours, reference.new_cache(*shape, torch.float64).fill_(torch.nan))
    options = {"window": window, "chunked": chunked, "sinks": 2 * torch.randn(6)}
    for step in *STEPS, {0: range(2, longest)}, {0: range(longest, longest + 1)}:
        batch = batch_of(step)
        q, k, v = (on.random(len(batch.rows), heads * 16) for heads in (6, 2, 2))
        on.check("rotate_and_cache", q, k, v, None, batch, cache)
        on.check("paged_attention", q, cache, batch, 0.25, torch.zeros_like(q), **options)


def latents(on, heads, latent, rotated, longest):
    width = latent + rotated
    cache = on.stale(ROWS * 40, 1, 16, width)
    for step in *STEPS, {0: range(2, longest)}, {0: range(longest, longest + 1)}:
        batch = batch_of(step)
        q, out = (on.random(len(batch.rows), heads * size) for size in (width, latent))
        on.check("cache_latents", on.random(len(q), width), batch, cache)
        on.check("latent_attention", q, cache, batch, width**-0.5, out)


def _moving_states():
    """The second step leaves each state where it was, and the others write to a fresh slot."""
    for step, (old, new) in zip(STEPS, [(0, 1), (1, 1), (1, 0)], strict=True):
        slots = (int32([2 * row + side for row in step] + [0]) for side in (old, new))
        yield batch_of(step, states=tuple(slots))


def convolution(on, heads, channels, taps):
    states = on.stale(2 * ROWS, heads, (taps - 1) * channels, dtype=torch.float32)
    weight = torch.randn(taps, heads * channels) / 2
    for batch in _moving_states():
        x = on.random(len(batch.rows), heads * channels)
        on.check("causal_conv", x, weight, states, batch, torch.zeros_like(x))


def delta_rule(on, heads, sharing, key_size, value_size):
    states = on.stale(2 * ROWS, heads, sharing * key_size * value_size, dtype=torch.float32)
    rate, bias = torch.rand(heads * sharing), torch.randn(heads * sharing)
    for batch in _moving_states():
        tokens = len(batch.rows)
        qkv = on.random(tokens, heads * (2 * key_size + sharing * value_size))
        given = DeltaGates(*torch.randn(2, tokens, heads * sharing), rate, bias)
        out = on.random(tokens, heads * sharing * value_size)
        on.check("gated_delta_rule", qkv, given, states, batch, out)


class Recurrence:
    """One of the two recurrent ops, with fixed inputs and ten slots of random states."""

    def __init__(self, on, op, tokens, heads, *sizes):
        self.on, self.op = on, getattr(on.kernels, op)
        if op == "causal_conv":
            channels, taps = sizes
            inputs, outputs, size = channels, channels, (taps - 1) * channels
            weight = torch.randn(taps, heads * channels).to(on.device)
            self.second = lambda rows: weight
        else:
            sharing, key_size, value_size = sizes
            outputs = sharing * value_size
            inputs, size = 2 * key_size + outputs, key_size * outputs
            by_token = torch.randn(2, tokens, heads * sharing).to(on.device)
            by_head = torch.rand(2, heads * sharing).to(on.device)
            self.second = lambda rows: DeltaGates(*by_token[:, rows], *by_head)
        self.x = on.random(tokens, heads * inputs).to(on.device)
        self.out = self.x.new_zeros(tokens, heads * outputs)
        self.before = torch.randn(10, heads, size)
        self.states = self.before.to(on.device, copy=True)

    def issue(self, batch, first=0):
        rows = slice(first, first + len(batch.rows))
        self.op(self.x[rows], self.second(rows), self.states, batch, self.out[rows])

    def run(self, batch, first=0):
        """The bits of the states and outputs, having started afresh."""
        self.states.copy_(self.before)
        self.out.zero_()
        self.issue(_converted(batch, lambda x: x.to(self.on.device)), first)
        return bits(self.states), bits(self.out)


def bits(x):
    return x.to("cpu", torch.float32, copy=True).view(torch.int32)


def draft_states(on, op, length, entries, *sizes):
    """A new sequence, one that stays in its slot, and one of `length` tokens that moves."""
    step, slots = {0: range(2), 1: range(5, 7), 2: range(9, 9 + length)}, [(0, 0), (1, 1), (2, 3)]
    tokens = 4 + length
    recurrence = Recurrence(on, op, tokens, *sizes)
    batch = batch_of(step, states=tuple(map(int32, zip(*slots, (0, 0), strict=True))))
    expected, outputs = recurrence.run(batch)

    drafts = int32([-1] * max(entries, tokens) + [9])
    drafts[[1, tokens - 1, *range(tokens, entries)]] = 9  # last tokens and padding, never read
    for slot, (row, count) in enumerate([(0, 1), (1, 1), (2, 1), (2, 3), (2, length - 1)], 4):
        first, (source, _) = 2 * row, slots[row]
        drafts[first + count - 1] = slot
        if first + count <= entries:
            short = batch_of({row: step[row][:count]}, states=(int32([source, 0]), int32([3, 0])))
            expected[slot] = recurrence.run(short, first)[0][3]

    actual = recurrence.run(replace(batch, draft_states=drafts[:entries]))
    assert torch.equal(actual[0], expected)
    assert torch.equal(actual[1], outputs)


def shifted_tokens(on):
    table = torch.arange(3 * 16, dtype=torch.int32, device=on.device).view(3, 16)
    chunks = Chunks(*int32([[0, 2, 3], [1, 0, 2], [-1, -1, -1]]).to(on.device))
    lengths, out = int32([14, 3, 0]).to(on.device), table.new_zeros(4, 4)
    on.kernels.expand_chunks(chunks, table[:, 1:], lengths, Inputs(*out))
    assert out[:3].tolist() == [[20, 21, 15, 33], [1, 1, 0, 2], [3, 4, 14, 0]]
    assert lengths.tolist() == [15, 5, 0]


def states_copied_in_place(on, layers, heads, width):
    before = torch.randn(layers, 6, heads, width)
    states = before.to(on.device, copy=True)
    for old, new in ([], []), ([4, 2, 0, 5, 5], [1, 2, 3, 5, 5]):
        on.kernels.copy_pages(states, int32(old).to(on.device), states, int32(new).to(on.device))
    assert torch.equal(states.cpu(), before[:, [0, 4, 2, 0, 4, 5]])


# These need no oracle but the backend itself, so the reference has to pass them too.
DRAFTING = [
    (draft_states, "causal_conv", 5, 12, 2, 21, 4),
    (draft_states, "gated_delta_rule", 5, 7, 1, 2, 6, 5),
    (shifted_tokens,),
    (states_copied_in_place, 2, 2, 48),
]
MORE_DRAFTING = [
    (draft_states, "causal_conv", 5, 6, 1, 5, 2),
    (draft_states, "causal_conv", 270, 300, 2, 48, 4),
    (draft_states, "gated_delta_rule", 6, 128, 2, 2, 12, 40),
    (draft_states, "gated_delta_rule", 5, 0, 1, 1, 7, 3),
    (draft_states, "gated_delta_rule", 5, 256, 1, 1, 128, 128),
    (states_copied_in_place, 1, 1, 7),
    (states_copied_in_place, 3, 0, 16),
]
SMALL = [
    (rotation, False, 6),
    (rotation, True, 64),
    (gates, 77),
    (sigmoid_routing, 12, 4, 2, 3),
    (repeated_choices, 3),
    (sinks_and_chunks, 11, True, 20),
    (sinks_and_chunks, None, False, 20),
    (latents, 5, 24, 6, 20),
    (convolution, 2, 21, 4),
    (delta_rule, 2, 2, 12, 20),
]
LARGE = [
    (sigmoid_routing, 256, 8, 4, 8),
    (sigmoid_routing, 384, 1, 1, 8),
    (sinks_and_chunks, 300, True, 620),
    (sinks_and_chunks, 128, False, 620),
    (latents, 16, 512, 64, 300),
    (latents, 1, 16, 2, 600),
    (convolution, 3, 512, 4),
    (convolution, 1, 5, 2),
    (delta_rule, 2, 2, 128, 128),
    (delta_rule, 3, 1, 7, 3),
]


def name_of(case):
    return "-".join(str(getattr(each, "__name__", each)) for each in case)
