"""The real planner, for an H100 and Llama-3.1-8B's heads, at sizes too large to attend to here."""

import heapq
import random
from collections import defaultdict, namedtuple

import pytest
import torch

from shardline_kernels.gpu import tiles
from shardline_kernels.gpu.attention_plans import plan
from tests.gpu_kernels.operands import batch_of, full

pytestmark = pytest.mark.triton
SMS, GROUP, LONGEST = 132, 4, 131_072
Item = namedtuple("Item", "token count row query start end split splits")


@pytest.fixture(autouse=True)
def _an_h100(monkeypatch):
    monkeypatch.setattr(tiles, "sm_count", lambda device: SMS)
    monkeypatch.setattr(tiles, "is_hopper", lambda device: True)


def decodes(contexts):
    return [range(context - 1, context) for context in contexts]


def chunk(tokens, prefix):
    return [range(prefix, prefix + tokens)]


def uneven(count):
    rng = random.Random(0)
    return decodes(min(int(rng.lognormvariate(7.5, 1.6)) + 1, LONGEST) for _ in range(count))


def planned(chunks, device, kv_heads=8, window=None, **padding):
    """Each plan that has work, with its items in the order in which they start."""
    table = torch.empty(1, LONGEST // 16, dtype=torch.int32)
    batch = batch_of(dict(enumerate(chunks)), table, device, **padding)
    q = torch.empty(1, kv_heads * GROUP * 128, dtype=torch.bfloat16, device=device)
    cache = q.new_empty(0, kv_heads, 2, 16, 128)
    plans = plan(q.expand(len(batch.rows), -1), cache, batch, window)
    lists = [[item for item in map(Item._make, p.items.tolist()) if item.count] for p in plans]
    return [(p, items) for p, items in zip(plans, lists, strict=True) if items]


def finish(lengths):
    """When the last program ends, if each goes to the SM that has had the least to do."""
    ends = [0] * SMS
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


def case(name, chunks, kv_heads=8, sampled=False):
    return pytest.param(chunks, kv_heads, id=name, marks=() if sampled else pytest.mark.full)


@pytest.mark.parametrize(
    ("chunks", "kv_heads"),
    [
        case("one stream at 128k", decodes([128_000]), sampled=True),
        case("one stream at 128k on one of 8 ranks", decodes([128_000]), kv_heads=1),
        case("3 streams at 32k", decodes([32_000] * 3)),
        case("64 streams at 1k", decodes([1024] * 64)),
        case("64 streams at 32k", decodes([32_000] * 64), sampled=True),
        case("256 streams at 8k", decodes([8000] * 256)),
        case("64 uneven streams", uneven(64), sampled=True),
        case("256 uneven streams", uneven(256)),
        case("256 uneven streams on one of 8 ranks", uneven(256), kv_heads=1),
        case("one long stream among 255 short", decodes([200] * 255 + [128_000])),
        case("a draft on 128k", chunk(4, 128_000)),
        case("64 drafts on 8k", chunk(8, 8000) * 64),
        case("16 tokens on 32k", chunk(16, 32_000), sampled=True),
        case("16 tokens on 128k", chunk(16, 128_000)),
        case("200 tokens on 32k", chunk(200, 32_000), sampled=True),
        case("200 tokens on 32k on one of 8 ranks", chunk(200, 32_000), kv_heads=1),
        case("500 tokens on 128k", chunk(500, 128_000)),
        case("540 tokens on 64k", chunk(540, 64_000)),
        case("a chunk on 128k beside a prompt", chunk(30, 128_000) + chunk(2000, 0)),
        case("a prompt of 8k", chunk(8192, 0), sampled=True),
    ],
)
def test_the_work_is_spread_evenly_over_an_h100(chunks, kv_heads, device):
    [(_, items)] = planned(chunks, device, kv_heads)
    lengths = [item.end - item.start for item in items for _ in range(kv_heads)]
    share = sum(lengths) / SMS
    assert max(lengths) <= 1.15 * share
    assert finish(lengths) <= 1.25 * share


@pytest.mark.parametrize(
    "chunks",
    [chunk(2048, 0), full(chunk(8192, 0)), chunk(2048, 6144), full(decodes([1000] * 256))],
    ids=["2k", "8k", "the last 2k of 8k", "256 streams"],
)
def test_a_step_that_fills_the_card_as_it_is_has_no_splits(chunks, device):
    [(_, items)] = planned(chunks, device)
    assert {item.splits for item in items} == {1}


def test_a_prompts_longest_tiles_start_first(device):
    [(_, items)] = planned(chunk(1024, 0), device)
    assert [item.end for item in items] == list(range(1024, 0, -32))


def test_decodes_get_the_same_items_in_a_padded_mixed_step_as_alone(device):
    def ranges(items):
        return [(item.row, item.start, item.end) for item in items]

    [(alone, expected)] = planned(uneven(64), device)
    (mixed, items), _ = planned(uneven(64) + chunk(300, 0), device, tokens=512, sequences=256)
    assert mixed.tile == alone.tile
    assert ranges(items) == ranges(expected)


def test_padding_gets_no_work(device):
    assert planned([], device, tokens=64, sequences=64) == []


@pytest.mark.parametrize("seed", [1, *map(full, range(2, 12))])
def test_items_cover_what_each_query_sees_once_and_fit_their_memory(seed, device):
    rng = random.Random(seed)
    window = [None, rng.choice([1, 100, 4096, 30_000])][seed % 2]
    chunks = []
    for _ in range(rng.choice([3, 70, 200])):
        tokens = rng.choice([1, 1, 1, rng.randint(2, 9), rng.randint(9, 80)])
        chunks += chunk(tokens, rng.choice([0, rng.randrange(3000), rng.randrange(130_000)]))

    ranges = defaultdict(list)
    for p, items in planned(chunks, device, 2, window, sequences=256):
        assert all(item.splits == 1 for item in items[p.most_splits :])
        for item in items:
            for query in range(item.query, min(item.query + p.tile.queries, item.count), GROUP):
                ranges[item.row, query // GROUP].append((item.start, item.end))

    assert len(ranges) == sum(map(len, chunks))
    for (row, token), found in ranges.items():
        starts, ends = zip(*found, strict=True)
        position = chunks[row][token]
        assert starts[1:] == ends[:-1]
        assert starts[0] <= max(position + 1 - (window or LONGEST), 0)
        assert position < ends[-1] <= chunks[row].stop
