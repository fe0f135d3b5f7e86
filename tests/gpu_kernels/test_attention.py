from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from shardline_kernels import Placement, gpu, reference
from shardline_kernels.gpu import tiles
from tests.gpu_kernels.operands import (
    assert_close,
    assert_matches,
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


def placement(step, page_table, device):
    """A step maps each sequence's row to the positions of its new tokens."""
    lengths = [len(positions) for positions in step.values()]
    columns = (
        [position for positions in step.values() for position in positions],
        [row for row, positions in step.items() for _ in positions],
        [0, *accumulate(lengths)],
    )
    positions, rows, starts = (torch.tensor(c, dtype=torch.int32, device=device) for c in columns)
    return Placement(positions, rows, page_table.to(device), starts, set(lengths) == {1})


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
        self.oracle = reference.new_cache(*shape).to(dtype).fill_(torch.nan)
        for pages, context in zip(self.table, contexts, strict=True):
            past = torch.arange(context)
            cached = random(2, context, kv_heads, head_size, dtype=dtype)
            self.oracle[:, pages[past // 16], past % 16] = cached
        self.cache = gpu.new_cache(*shape).to(device, dtype)
        self.slots().copy_(self.oracle)

    def slots(self):
        """The cache in the reference's layout."""
        return self.cache.permute(2, 0, 3, 1, 4)

    def check_write(self, step):
        at, oracle_at = (placement(step, self.table, device) for device in (self.device, "cpu"))
        qkv = fenced(random(len(at.rows), sum(self.widths), dtype=self.dtype), self.device)
        q, k, v = exact(qkv).split(self.widths, dim=1)
        reference.rotate_and_cache(q, k, v, self.rope, oracle_at, self.oracle)
        views = qkv.split(self.widths, dim=1)
        gpu.rotate_and_cache(*views, moved(self.rope, self.device), at, self.cache)

        assert_close(views[0], q)
        assert (~qkv._base.isnan()).sum() == qkv.numel()
        assert torch.equal(self.slots().isnan().cpu(), self.oracle.isnan())
        assert_close(self.slots().nan_to_num(), exact(self.oracle.nan_to_num()))

    def check_attention(self, step, spread=1, **options):
        at, oracle_at = (placement(step, self.table, device) for device in (self.device, "cpu"))
        q = fenced(spread * random(len(at.rows), self.widths[0], dtype=self.dtype), self.device)
        out, expected = blank(*q.shape, self.dtype, self.device), exact(q)
        reference.attend(exact(q), self.oracle, oracle_at, self.scale, expected, **options)
        gpu.attend(q, self.cache, at, self.scale, out, **options)
        assert_matches(out, expected)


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


def test_padding_tokens_may_share_one_slot(device):
    layer = Layer(2, 1, 16, [40, 0], torch.float16, device)
    at = placement({0: range(39, 40), 1: [0, 0, 0]}, layer.table, device)
    at = replace(at, starts=torch.arange(5, dtype=torch.int32, device=device), decodes=4)
    q, k, v = random(4, 64, dtype=torch.float16).to(device).split(layer.widths, dim=1)
    out = torch.empty_like(q)
    gpu.rotate_and_cache(q, k, v, layer.rope.to(device), at, layer.cache)
    gpu.attend(q, layer.cache, at, layer.scale, out)

    expected, alone = exact(q[:1]), placement({0: range(39, 40)}, layer.table, "cpu")
    reference.attend(exact(q[:1]), exact(layer.slots()), alone, layer.scale, expected)
    assert_close(out[:1], expected)
    assert out.isfinite().all()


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
    at = placement({0: range(16)}, torch.zeros(1, 1, dtype=torch.int32), device)
    cache = gpu.new_cache(1, 16, 1, 64, torch.float8_e4m3fn, device)
    gpu.rotate_and_cache(k.clone(), k, v, unturned if rotary else None, at, cache)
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
    layer.check_attention(step)


def test_a_head_too_large_is_refused_by_name(device):
    with pytest.raises(ValueError, match="the head size is 320; the limit on a GPU is 256"):
        Layer(1, 1, 320, [1], torch.float16, device).check_attention({0: range(1)})


def test_pages_past_the_reach_of_32_bit_offsets_are_written_and_read(device, tmp_path):
    near = Layer(2, 1, 16, [0, 0], torch.float16, device)
    shift = 2**31 // near.cache[0].numel()
    shape = shift + len(near.cache), *near.cache.shape[1:]
    far = vast(shape, torch.float16, device, tmp_path)

    qkv, outs = random(21, 64, dtype=torch.float16), []
    for cache, table in ((near.cache, near.table), (far, near.table + shift)):
        at = placement({0: range(1), 1: range(20)}, table, device)
        q, k, v = qkv.to(device, copy=True).split(near.widths, dim=1)
        outs.append(torch.empty_like(q))
        gpu.rotate_and_cache(q, k, v, near.rope.to(device), at, cache)
        gpu.attend(q, cache, at, near.scale, outs[-1])
    assert torch.equal(*outs)
    written = ~near.cache.isnan()
    assert torch.equal(far[shift:][written], near.cache[written])


@on_a_gpu
@pytest.mark.parametrize("window", [None, 700])
def test_long_prefills_of_llamas_shape_match_the_reference(window, device):
    layer = Layer(32, 8, 128, [1024, 530, 3100], torch.bfloat16, device)
    step = {0: range(1023, 1024), 1: range(530), 2: range(3000, 3100)}
    layer.check_attention(step, spread=3, window=window)


@on_a_gpu
def test_a_captured_decode_replays_at_any_context_length(device):
    layer = Layer(32, 8, 128, [9000], torch.bfloat16, device)
    at = placement({0: [0]}, layer.table, device)
    q = 3 * random(1, 4096, dtype=torch.bfloat16).to(device)
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    gpu.attend(q, layer.cache, at, layer.scale, out)
    with torch.cuda.graph(graph):
        gpu.attend(q, layer.cache, at, layer.scale, out)
    for position in (8999, 5, 1024):
        at.positions.fill_(position)
        graph.replay()
        expected, oracle_at = exact(q), placement({0: [position]}, layer.table, "cpu")
        reference.attend(exact(q), layer.oracle, oracle_at, layer.scale, expected)
        assert_close(out, expected)
