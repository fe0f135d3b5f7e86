from itertools import pairwise

import pytest
import torch

from shardline_kernels import cpu, reference
from tests.kernels.tensors import assert_matches, assert_same_bits, batch_of, blank, fenced

pytestmark = pytest.mark.usefixtures("instruction_set")
SEQUENCES, PAGES_EACH = 4, 40


class Layer:
    """Attention over a cache of shuffled pages whose unwritten slots hold `stale`."""

    def __init__(
        self,
        kernels,
        heads,
        kv_heads,
        head_size,
        rope,
        stale=torch.nan,
        dtype=torch.float32,
        **options,
    ):
        self.kernels, self.rope, self.scale = kernels, rope, head_size**-0.5
        self.options = options
        self.widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
        self.table = torch.randperm(SEQUENCES * PAGES_EACH).int().view(SEQUENCES, -1)
        self.cache = kernels.new_cache(self.table.numel(), 16, kv_heads, head_size, dtype).fill_(
            stale
        )

    def step(self, qkv, rows, positions):
        batch = batch_of(positions, rows, self.table)
        qkv, out = fenced(qkv), blank(len(qkv), self.widths[0])
        if self.kernels is reference:
            qkv, out = qkv.double(), out.double()
        q, k, v = qkv.split(self.widths, dim=1)
        self.kernels.rotate_and_cache(q, k, v, self.rope, batch, self.cache)
        self.kernels.paged_attention(q, self.cache, batch, self.scale, out, **self.options)
        return out


def rope_table(head_size):
    angles = 6 * torch.rand(16 * PAGES_EACH, head_size // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary"),
    [
        (9, 3, 64, True),
        (2, 2, 64, False),
        (4, 2, 4, True),
        (7, 1, 22, True),
        (5, 1, 80, True),
        (2, 1, 256, True),
        (101, 1, 6, True),
        (3, 3, 13, False),
        (1, 1, 1, False),
        (0, 0, 64, True),
    ],
)
def test_attention_matches_the_reference_despite_stale_nan(heads, kv_heads, head_size, rotary):
    rope = rope_table(head_size) if rotary else None
    layer, oracle = (Layer(k, heads, kv_heads, head_size, rope) for k in (cpu, reference))
    steps = [
        {0: range(1), 2: range(270), 3: range(15)},
        {2: range(270, 271)},
        {3: range(15, 18), 0: range(1, 2), 1: range(33), 2: range(271, 272)},
        {},
    ]
    for step in steps:
        rows = [row for row, positions in step.items() for _ in positions]
        positions = [position for positions in step.values() for position in positions]
        qkv = torch.randn(len(rows), sum(layer.widths))
        assert_matches(layer.step(qkv, rows, positions), oracle.step(qkv, rows, positions))


@pytest.mark.parametrize(
    ("shape", "window", "softcap"),
    [
        ((2, 2, 22), 1, None),
        ((1, 1, 64), 3, 0.7),
        ((6, 2, 80), 37, None),
        ((2, 1, 16), 256, 50),
        ((2, 1, 16), 300, None),
        ((7, 1, 16), None, 2),
    ],
    ids=str,
)
def test_windows_and_caps_match_the_reference_and_keep_their_bits(shape, window, softcap):
    def layer(kernels):
        return Layer(kernels, *shape, None, window=window, softcap=softcap)

    qkv = torch.randn(600, sum(layer(cpu).widths))
    whole = layer(cpu).step(qkv, [0] * 600, range(600))
    assert_matches(whole, layer(reference).step(qkv, [0] * 600, range(600)))
    for threads, cuts in [
        (1, [0, 1, 17, 255, 258, 259, 290, 292, 293, 511, 512, 555, 556, 557]),
        (3, [0, 250, *range(251, 260), 560, 599, 600]),
    ]:
        cpu.set_threads(threads)
        chunked = layer(cpu)
        for first, last in pairwise(cuts):
            out = chunked.step(qkv[first:last], [1] * (last - first), range(first, last))
            assert_same_bits(out, whole[first:last])


@pytest.mark.parametrize("softcap", [None, 5])
def test_a_token_that_overflows_is_forgotten_once_it_leaves_the_window(softcap):
    def results():
        return Layer(cpu, 1, 1, 16, None, window=9, softcap=softcap).step(qkv, [0] * 40, range(40))

    qkv = torch.randn(40, 48)
    clean = results()
    qkv[:12] = torch.inf
    assert_same_bits(results()[20:], clean[20:])


def test_scores_far_apart_do_not_overflow():
    layer, oracle = (Layer(k, 2, 1, 16, None) for k in (cpu, reference))
    step = 8 * torch.randn(600, 64), [0] * 600, range(600)
    assert_matches(layer.step(*step), oracle.step(*step), tolerance=1e-3)


@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 22), (7, 1, 80)], ids=str)
def test_bits_do_not_depend_on_chunks_pages_threads_or_stale_slots(shape):
    rope = rope_table(shape[2])
    layer = Layer(cpu, *shape, rope, stale=0)
    qkv = torch.randn(600, sum(layer.widths))
    whole = layer.step(qkv, [0] * 600, range(600))
    for threads, stale, cuts in [
        (1, torch.nan, [0, 1, 17, 255, 258, 511, 512, 513, 600]),
        (2, torch.inf, [*range(40), *range(250, 260), *range(590, 601)]),
        (7, -torch.inf, range(0, 601, 75)),
    ]:
        cpu.set_threads(threads)
        layer = Layer(cpu, *shape, rope, stale)
        for first, last in pairwise(cuts):
            with_stranger = torch.cat([torch.randn(1, qkv.shape[1]), qkv[first:last]])
            out = layer.step(with_stranger, [3] + [1] * (last - first), [0, *range(first, last)])
            assert_same_bits(out[1:], whole[first:last])


@pytest.mark.parametrize("window", [None, 560])
@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_that_share_pages_get_the_bits_that_they_get_alone(threads, window):
    cpu.set_threads(threads)
    layer = Layer(cpu, 6, 2, 22, None, window=window)
    shared_pages, lengths = [32, 32, 32, 20], [515, 570, 530, 600]
    qkv = torch.randn(SEQUENCES, 603, sum(layer.widths))
    for row, (pages, length) in enumerate(zip(shared_pages, lengths, strict=True)):
        layer.table[row, :pages] = layer.table[0, :pages]
        first = 16 * pages if row else 0
        layer.step(qkv[row, first:length], [row] * (length - first), range(first, length))
    for count in (1, 3):
        places = [(row, lengths[row] + n) for row in (1, 0, 2, 3) for n in range(count)]
        rows, positions = map(list, zip(*places, strict=True))
        together = layer.step(qkv[rows, positions], rows, positions)
        alone = [layer.step(qkv[row, batch : batch + 1], [row], [batch]) for row, batch in places]
        assert_same_bits(together, torch.cat(alone))


def test_a_later_token_that_overflows_does_not_touch_earlier_ones():
    qkv = torch.randn(20, 48)
    clean = Layer(cpu, 1, 1, 16, None).step(qkv, [0] * 20, range(20))
    qkv[-1] = torch.inf
    assert_same_bits(Layer(cpu, 1, 1, 16, None).step(qkv, [0] * 20, range(20))[:-1], clean[:-1])


@pytest.mark.parametrize("shape", [(9, 3, 64), (7, 1, 22), (1, 1, 1)])
def test_a_float16_cache_gives_the_bits_of_a_float32_one_of_rounded_values(shape):
    narrow, wide = (Layer(cpu, *shape, None, dtype=each) for each in (torch.float16, torch.float32))
    for positions in range(270), [270]:
        qkv = torch.randn(len(positions), sum(wide.widths))
        keys_and_values = qkv[:, wide.widths[0] :]
        keys_and_values *= 10.0 ** torch.randint(-8, 1, keys_and_values.shape)
        qkv[-1, -1] = 1e6
        out = narrow.step(qkv, [1] * len(positions), positions)
        keys_and_values.copy_(keys_and_values.clamp(max=65504).half())
        assert_same_bits(out, wide.step(qkv, [1] * len(positions), positions))
