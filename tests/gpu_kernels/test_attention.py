from dataclasses import replace

import pytest
import torch

from shardline_kernels import gpu, reference
from shardline_kernels.gpu import tiles
from tests.gpu_kernels.operands import (
    assert_close,
    assert_matches,
    batch_of,
    blank,
    exact,
    fenced,
    full,
    moved,
    on_a_gpu,
    random,
    realistic,
    vast,
)

pytestmark = pytest.mark.triton


class Layer:
    """One layer, beside its float64 reference. Pages are shuffled, and unwritten slots hold NaN."""

    def __init__(self, heads, kv_heads, head_size, contexts, dtype, device, room=48, rotary=True):
        self.dtype, self.device, self.scale = dtype, device, head_size**-0.5
        self.widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
        pages_each = (max(contexts) + room) // 16 + 1
        self.table = torch.randperm(len(contexts) * pages_each).int().view(len(contexts), -1)
        angles = 6 * torch.rand(16 * pages_each, head_size // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1) if rotary else None

        shape = self.table.numel(), 16, kv_heads, head_size
        self.oracle = reference.by_token(reference.new_cache(*shape).to(dtype).fill_(torch.nan))
        for pages, context in zip(self.table, contexts, strict=True):
            past = torch.arange(context)
            cached = random(2, context, kv_heads, head_size, dtype=dtype)
            self.oracle[:, pages[past // 16], past % 16] = cached
        self.cache = gpu.new_cache(*shape).to(device, dtype)
        self.slots().copy_(self.oracle)

    def slots(self):
        """The cache with its dimensions in the oracle's order."""
        return reference.by_token(self.cache)

    def oracle_cache(self):
        return self.oracle.permute(1, 3, 0, 2, 4)

    def check_write(self, step):
        batch, oracle_at = (batch_of(step, self.table, device) for device in (self.device, "cpu"))
        qkv = fenced(random(len(batch.rows), sum(self.widths), dtype=self.dtype), self.device)
        q, k, v = exact(qkv).split(self.widths, dim=1)
        reference.rotate_and_cache(q, k, v, self.rope, oracle_at, self.oracle_cache())
        views = qkv.split(self.widths, dim=1)
        gpu.rotate_and_cache(*views, moved(self.rope, self.device), batch, self.cache)

        assert_close(views[0], q)
        assert (~qkv._base.isnan()).sum() == qkv.numel()
        assert torch.equal(self.slots().isnan().cpu(), self.oracle.isnan())
        assert_close(self.slots().nan_to_num(), exact(self.oracle.nan_to_num()))

    def check_attention(self, step, spread=1, padded=(0, 0), **options):
        """Returns the most splits that each kind of tile took."""
        batch = batch_of(step, self.table, self.device, *padded)
        q = fenced(spread * random(len(batch.rows), self.widths[0], dtype=self.dtype), self.device)
        out, expected = blank(*q.shape, self.dtype, self.device), self.expected(q, step, **options)
        gpu.paged_attention(q, self.cache, batch, self.scale, out, **options)
        assert_matches(
            out, torch.cat([expected, expected.new_zeros(len(q) - len(expected), q.shape[1])])
        )
        return [int(plan.items[:, -1].max()) for plans in batch.plans.values() for plan in plans]

    def expected(self, q, step, **options):
        batch = batch_of(step, self.table, "cpu")
        q, out = exact(q[: len(batch.rows)]), exact(q[: len(batch.rows)])
        reference.paged_attention(q, self.oracle_cache(), batch, self.scale, out, **options)
        return out


def mixed(heads, kv_heads, head_size, dtype, device):
    """Decodes, a first chunk, a later chunk, and a lone token among the prefills, all cached."""
    step = {3: range(1), 1: range(128, 129), 0: range(37), 4: range(125, 144), 2: range(70, 71)}
    contexts = [step[row].stop for row in sorted(step)]
    return Layer(heads, kv_heads, head_size, contexts, dtype, device), step


SHAPES = [
    (6, 2, 20),
    (4, 1, 128),
    (0, 0, 64),
    full(9, 3, 64),
    full(2, 2, 8),
    full(2, 1, 16),
    full(5, 1, 80),
    full(2, 2, 96),
    full(2, 1, 256),
    full(38, 2, 6),
    realistic(32, 8, 128),
    realistic(71, 1, 64),
]


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [*SHAPES, full(20, 10, 256)])
def test_rotated_keys_and_values_land_in_their_slots(heads, kv_heads, head_size, dtype, device):
    layer = Layer(heads, kv_heads, head_size, [0, 31, 14], dtype, device)
    layer.check_write({1: range(31, 32), 2: range(14, 18), 0: range(2)})
    layer.check_write({})


@pytest.mark.parametrize("head_size", [64, 13])
def test_without_a_rope_table_keys_are_cached_as_they_are(head_size, dtype, device):
    layer = Layer(3, 3, head_size, [0, 15], dtype, device, rotary=False)
    layer.check_write({0: range(1), 1: range(15, 18)})
    layer.check_attention({0: range(1), 1: range(15, 18)})


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), SHAPES)
def test_a_mixed_step_matches_the_reference_despite_stale_nan(
    heads, kv_heads, head_size, dtype, device
):
    layer, step = mixed(heads, kv_heads, head_size, dtype, device)
    layer.check_attention(step)
    layer.check_attention({})


@pytest.mark.parametrize(
    ("window", "softcap"),
    [(21, 1.5), full(1, None), full(16, None), full(100, None), full(4096, None), full(None, 30)],
)
def test_windows_and_soft_caps_match_the_reference(window, softcap, dtype, device):
    layer, step = mixed(2, 1, 64, dtype, device)
    layer.check_attention(step, spread=3, window=window, softcap=softcap)


@pytest.mark.full
@pytest.mark.parametrize("head_size", [128, 256])
def test_the_tiles_for_other_chips_match_the_reference(head_size, device, monkeypatch):
    monkeypatch.setattr(tiles, "is_hopper", lambda device: False)
    layer, step = mixed(3, 1, head_size, torch.bfloat16, device)
    layer.check_attention(step)


def test_a_window_may_hide_whole_tiles_from_some_queries(device):
    layer = Layer(1, 1, 16, [140], torch.float16, device)
    layer.check_attention({0: range(140)}, window=3)


def test_pages_behind_the_window_are_never_read(device):
    layer = Layer(2, 1, 16, [100, 100], torch.float16, device)
    layer.slots()[:, layer.table[:, :4].flatten().to(device)] = torch.nan
    layer.check_attention({0: range(99, 100), 1: range(90, 100)}, window=20)


@pytest.mark.parametrize("softcap", [None, 50])
def test_scores_far_apart_do_not_overflow(softcap, device):
    layer, step = mixed(2, 1, 16, torch.float16, device)
    layer.check_attention(step, spread=300, softcap=softcap)


@pytest.mark.parametrize(
    "contexts",
    [
        [1, 63, 64, 65, 300],
        full([4200]),
        full([1] * 32 + [129, 300]),
        realistic([100_000]),
        realistic(list(range(1, 2000, 7))),
    ],
    ids=lambda contexts: f"{len(contexts)} of up to {max(contexts)}",
)
def test_decodes_match_the_reference_however_they_are_split(contexts, device):
    layer = Layer(4, 1, 32, contexts, torch.float16, device)
    layer.check_attention({row: range(n - 1, n) for row, n in enumerate(contexts)}, spread=3)


@pytest.mark.parametrize("lengths", [[32, 32, 2, 64], full([33, 1, 31, 2, 2, 65, 3, 3, 3, 30])])
def test_every_prefill_gets_its_tiles_wherever_it_starts(lengths, device):
    layer = Layer(4, 1, 16, lengths, torch.float16, device)
    layer.check_attention({row: range(length) for row, length in enumerate(lengths)})


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype", "options"),
    [
        (6, 2, 20, torch.float16, {}),
        full(4, 1, 16, torch.bfloat16, {"window": 700, "softcap": 4}),
        full(4, 1, 16, torch.float32, {}),
        full(1, 1, 256, torch.float16, {"window": 650}),
        full(17, 1, 8, torch.float16, {}),
        realistic(32, 8, 128, torch.bfloat16, {}),
    ],
)
def test_chunks_drafts_and_decodes_on_long_prefixes_are_split_and_merged(
    heads, kv_heads, head_size, dtype, options, device, monkeypatch
):
    """The long chunk has two tiles, and crosses into a tile of keys that its start cannot see."""
    monkeypatch.setattr(tiles, "sm_count", lambda device: 16 * kv_heads)
    step = {2: range(12), 0: range(810, 855), 4: range(3, 4), 1: range(700, 707), 3: [449]}
    layer = Layer(heads, kv_heads, head_size, [855, 707, 12, 450, 4], dtype, device)
    assert min(layer.check_attention(step, spread=3, padded=(70, 9), **options)) > 1


@pytest.mark.parametrize("tokens", [1, full(9)])
def test_more_splits_than_the_merge_takes_at_once(tokens, device, monkeypatch):
    monkeypatch.setattr(tiles, "sm_count", lambda device: 40)
    context = 2500 if tokens == 1 else 1500
    layer = Layer(4, 1, 16, [context], torch.float16, device)
    splits = layer.check_attention({0: range(context - tokens, context)}, spread=3)
    assert splits[-1] > (32 if tokens == 1 else 8)


def test_a_split_may_lie_wholly_outside_some_queries_windows(device, monkeypatch):
    monkeypatch.setattr(tiles, "sm_count", lambda device: 16)
    layer = Layer(1, 1, 16, [1100], torch.float16, device)
    assert layer.check_attention({0: range(970, 1100)}, window=400, softcap=4)[-1] >= 4


@pytest.mark.parametrize("order", [(0, 1, 2, 3), full((3, 2, 1, 0)), full((1, 3, 0, 2))])
def test_sequences_of_every_kind_come_in_any_order(order, device):
    chunks = [range(20, 29), range(70, 71), range(30, 38), range(5, 7)]
    layer = Layer(4, 1, 16, [chunk.stop for chunk in chunks], torch.float16, device)
    layer.check_attention({row: chunks[row] for row in order}, padded=(32, 32))


@pytest.mark.parametrize("padded", [(4, 4), (40, 3)], ids=["decode-only", "mixed"])
def test_padding_gets_zeros_even_if_there_is_nothing_else(padded, device):
    layer = Layer(2, 1, 16, [0, 200, 9], torch.float16, device)
    layer.check_attention({1: [199], 2: [8]}, padded=padded)
    layer.check_attention({}, padded=padded)


def test_padding_tokens_may_share_one_slot(device):
    layer, step = Layer(2, 1, 16, [0, 40], torch.float16, device), {1: [39]}
    batch = batch_of(step, layer.table, device, tokens=4, sequences=4)
    q, k, v = random(4, 64, dtype=torch.float16).to(device).split(layer.widths, dim=1)
    out = torch.empty_like(q)
    gpu.rotate_and_cache(q, k, v, layer.rope.to(device), batch, layer.cache)
    gpu.paged_attention(q, layer.cache, batch, layer.scale, out)
    layer.oracle = exact(layer.slots())
    assert_close(out[:1], layer.expected(q, step))


def test_layers_with_different_windows_share_a_batch(device):
    layer, step = Layer(2, 1, 16, [200], torch.float16, device), {0: [199]}
    batch, q = batch_of(step, layer.table, device), random(1, 32, dtype=torch.float16).to(device)
    out = torch.empty_like(q)
    for window in (20, None, 20):
        gpu.paged_attention(q, layer.cache, batch, layer.scale, out, window=window)
        assert_close(out, layer.expected(q, step, window=window))


@pytest.mark.parametrize("rotary", [False, True])
def test_an_fp8_cache_rounds_as_torch_does_and_clamps(rotary, fp8_units, device):
    """Every FP8 number, every tie between two, and the floats on either side of each tie."""
    numbers = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    extremes = torch.tensor([1e-30, 449, 464, 480, 1e4, 1e30, 3e38])
    sizes = torch.cat([numbers, ties, ties * (1 - 2**-23), ties * (1 + 2**-23), extremes])
    k = torch.cat([sizes, -sizes]).view(16, 64).to(device)
    v = k.flip(0)
    v[0, :2] = torch.tensor([torch.inf, torch.nan])
    unturned = torch.tensor([1.0, 0.0], device=device).repeat_interleave(32).repeat(16, 1)
    batch = batch_of({0: range(16)}, torch.zeros(1, 1, dtype=torch.int32), device)
    cache = gpu.new_cache(1, 16, 1, 64, torch.float8_e4m3fn, device)
    gpu.rotate_and_cache(k.clone(), k, v, unturned if rotary else None, batch, cache)
    expected = torch.stack([k, v]).cpu().clamp(-448, 448).to(cache.dtype).float()
    torch.testing.assert_close(cache[0, 0].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("head_size", "dtype"),
    [(20, torch.bfloat16), full(128, torch.float16), full(256, torch.float32)],
)
def test_attention_over_an_fp8_cache_matches_the_reference(head_size, fp8_units, dtype, device):
    layer, step = mixed(2, 1, head_size, dtype, device)
    layer.cache = layer.cache.to(torch.float8_e4m3fn)
    layer.oracle = layer.oracle.to(torch.float8_e4m3fn).to(dtype)
    assert layer.check_attention(step)[0] > 1


def test_a_head_too_large_is_refused_by_name(device):
    with pytest.raises(ValueError, match="the head size is 640; the limit on a GPU is 512"):
        Layer(1, 1, 640, [1], torch.float16, device).check_attention({0: range(1)})


def test_pages_past_the_reach_of_32_bit_offsets_are_written_and_read(device, tmp_path):
    near = Layer(2, 1, 16, [0, 0], torch.float16, device)
    shift = 2**31 // near.cache[0].numel()
    shape = shift + len(near.cache), *near.cache.shape[1:]
    far = vast(shape, torch.float16, device, tmp_path)

    qkv, outs = random(21, 64, dtype=torch.float16), []
    for cache, table in ((near.cache, near.table), (far, near.table + shift)):
        batch = batch_of({0: range(1), 1: range(20)}, table, device)
        q, k, v = qkv.to(device, copy=True).split(near.widths, dim=1)
        outs.append(torch.empty_like(q))
        gpu.rotate_and_cache(q, k, v, near.rope.to(device), batch, cache)
        gpu.paged_attention(q, cache, batch, near.scale, outs[-1])
    assert torch.equal(*outs)
    written = ~near.cache.isnan()
    assert torch.equal(far[shift:][written], near.cache[written])


@on_a_gpu
@pytest.mark.parametrize("window", [None, 700])
def test_long_prefills_of_llamas_shape_match_the_reference(window, device):
    layer = Layer(32, 8, 128, [1024, 530, 3100], torch.bfloat16, device)
    step = {0: range(1023, 1024), 1: range(530), 2: range(3000, 3100)}
    layer.check_attention(step, spread=3, window=window)


DECODE_STEPS = [{0: [8999]}, {1: [5], 0: [1024], 2: [2999]}, {}, {3: [0]}]
MIXED_STEPS = [
    {0: range(8984, 9000)},
    {1: [2000], 2: range(120), 0: [8999], 3: range(50, 55)},
    {},
    {2: range(2900, 3000), 0: range(7000, 7008), 1: range(20)},
]


@on_a_gpu
@pytest.mark.parametrize(
    ("padded", "steps"), [((4, 4), DECODE_STEPS), ((128, 64), MIXED_STEPS)], ids=["decode", "mixed"]
)
def test_a_step_captured_empty_replays_with_any_contents(padded, steps, device):
    layer = Layer(32, 8, 128, [9000, 3000, 3000, 60], torch.bfloat16, device)
    batch = replace(batch_of({}, layer.table, device, *padded), decode_only=steps is DECODE_STEPS)
    q = 3 * random(padded[0], 4096, dtype=torch.bfloat16).to(device)
    out, eager, graph = torch.empty_like(q), torch.empty_like(q), torch.cuda.CUDAGraph()
    gpu.paged_attention(q, layer.cache, replace(batch), layer.scale, out)
    with torch.cuda.graph(graph):
        gpu.paged_attention(q, layer.cache, replace(batch), layer.scale, out)
    for step in steps:
        contents = batch_of(step, layer.table, device, *padded)
        for column in ("positions", "rows", "starts"):
            getattr(batch, column).copy_(getattr(contents, column))
        graph.replay()
        gpu.paged_attention(q, layer.cache, replace(batch), layer.scale, eager)
        expected = layer.expected(q, step)
        assert_close(out[: len(expected)], expected)
        assert torch.equal(out[: len(expected)], eager[: len(expected)])
