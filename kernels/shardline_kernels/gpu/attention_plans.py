"""A step's attention as lists of work items, made on the device once for all layers.

For one KV head, a sequence's queries are its (token, head of the group) pairs, in that order, so a
group of any size fills its tiles and shares the keys it loads. An item is a tile of queries and a
range of keys, and each KV head runs it as one program. Where whole contexts would leave SMs idle,
they are cut into splits (split-KV), whose partial results a second kernel merges.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.softmax import first_key
from shardline_kernels.gpu.tiles import Tile, decode_tile, prefill_tile, wave
from shardline_kernels.interface import Batch

_FIELDS = tl.constexpr(8)  # of an item: see `load_item`
_BLOCK = tl.constexpr(64)  # sequences, items or spans that the planner takes at once
_SPANS_PER_WAVE = tl.constexpr(8)  # so the spans that it tries make from none to eight waves
_START_COST = tl.constexpr(2)  # tiles of keys that take as long as a program's start and end


class Plan(NamedTuple):
    tile: Tile
    items: Tensor  # int32 [items, 8]: splits, then whole contexts, then items with no queries
    most_splits: int  # in all, which bounds the memory for partial results


def plan(q: Tensor, cache: Tensor, batch: Batch, window: int | None) -> list[Plan]:
    """A plan for decodes, and one for prefills if the step may hold any.

    A few tokens, such as a draft to verify, count as a decode: they too are bound by reading the
    cache. Two decode tiles run side by side, so that their keys meet in L2.
    """
    decode, sequences = decode_tile(q, cache), len(batch.starts) - 1
    _, kv_heads, _, page_tokens, head_size = cache.shape
    group = q.shape[1] // (kv_heads * head_size)
    few = 1 if batch.decode_only else max(2 * decode.queries // group, 1)
    kinds = [(decode, 1, few)]
    if len(q) > few and not batch.decode_only:
        kinds.append((prefill_tile(q, cache), few + 1, len(q)))

    plans = []
    for tile, shortest, longest in kinds:
        # The host does not know the lengths, so it allows every sequence one ragged tile.
        takers = min(sequences, len(q) // shortest)
        tiles = min(
            takers * triton.cdiv(longest * group, tile.queries),
            (len(q) * group + takers * (tile.queries - 1)) // tile.queries,
        )
        # Even a program with no work takes time. So there are only enough waves that splitting
        # every tile once more would add a sixteenth.
        at_once = wave(tile, q.device)
        waves = min(triton.cdiv(16 * tiles * kv_heads, at_once), tile.waves)
        key_tiles = triton.cdiv(batch.page_table.shape[1] * page_tokens, tile.keys)
        most_splits = min(waves * at_once // kv_heads, tiles * key_tiles)
        items = batch.starts.new_empty(tiles + most_splits, _FIELDS.value)
        _plan[(triton.cdiv(len(items), _BLOCK.value),)](
            batch.starts,
            batch.positions,
            batch.rows,
            sequences,
            shortest,
            longest,
            group,
            tile.queries,
            tile.keys,
            tile.merged_splits,
            window,
            at_once / kv_heads,
            most_splits,
            items,
            len(items),
            PAGE_TOKENS=page_tokens,
            num_warps=8,
            maxnreg=255,  # left to itself, ptxas would rather spill than pass 128
        )
        plans.append(Plan(tile, items, most_splits))
    return plans


@triton.jit
def load_item(items: tl.tensor, item: tl.tensor) -> tl.tuple:
    """The sequence's first token, count of queries and row of the page table; the tile's first
    query; the start and end of its keys; and which split that is, of how many.

    A sequence's splits are listed in order, each with all its tiles.
    """
    at = items + item * _FIELDS
    return (
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


# It runs only once a step, so one binary serves both tiles, which saves time at start-up.
@triton.jit(
    do_not_specialize=[
        "starts", "positions", "rows", "sequences", "shortest", "longest", "group", "queries",
        "keys", "merged_splits", "window", "most_splits", "room",
    ]
)  # fmt: skip
def _plan(
    starts: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    merged_splits: tl.tensor,
    window: tl.tensor,
    wave_items: tl.tensor,
    most_splits: tl.tensor,
    items: tl.tensor,
    room: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    """Lists the sequences of `shortest` to `longest` tokens. Every program chooses the same span,
    and then writes its own block of items."""
    step = starts, positions, sequences, shortest, longest, group, queries, keys
    span, listed = _choose_span(step, merged_splits, window, wave_items, most_splits, PAGE_TOKENS)

    # Splits fill the list from the front, and whole contexts from the back. So the longest items
    # start first: the splits, and then the later tiles of a prompt.
    item = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    sequence, index, splits = tl.zeros_like(item), tl.zeros_like(item), tl.zeros_like(item)
    front, back = tl.zeros_like(listed), listed
    for first in range(0, sequences, _BLOCK):
        tiles, cached, _ = _measure(step, first, window, PAGE_TOKENS)
        cuts = tl.cdiv(cached, span)
        split_items, whole_items = tl.where(cuts > 1, tiles * cuts, 0), tl.where(cuts > 1, 0, tiles)
        from_front = item[:, None] - (front + tl.cumsum(split_items, 0) - split_items)[None, :]
        from_back = (back - tl.cumsum(whole_items, 0) + whole_items - 1)[None, :] - item[:, None]
        indices = tl.where((cuts > 1)[None, :], from_front, from_back)
        owns = (indices >= 0) & (indices < (tiles * cuts)[None, :])
        sequence += tl.sum(tl.where(owns, (first + tl.arange(0, _BLOCK))[None, :], 0), 1)
        index += tl.sum(tl.where(owns, indices, 0), 1)
        splits += tl.sum(tl.where(owns, cuts[None, :], 0), 1)
        front, back = front + tl.sum(split_items), back - tl.sum(whole_items)

    real, splits = item < listed, tl.maximum(splits, 1)
    token = tl.load(starts + sequence, real, other=0)
    count = (tl.load(starts + sequence + 1, real, other=0) - token) * group
    tile_count = tl.maximum(tl.cdiv(count, queries), 1)
    split, query = index // tile_count, index % tile_count * queries
    last_query = tl.minimum(query + queries, count) - 1
    earliest = tl.load(positions + token + query // group, real, other=0)
    start = first_key(earliest, window, PAGE_TOKENS)
    end = tl.load(positions + token + last_query // group, real, other=0) + 1
    key_tiles = tl.cdiv(end - start, keys)
    start, end = (
        start + key_tiles * split // splits * keys,
        tl.minimum(start + key_tiles * (split + 1) // splits * keys, end),
    )
    fields = token, count, tl.load(rows + token, real, other=0), query, start, end, split, splits
    for field in tl.static_range(_FIELDS):
        tl.store(items + item * _FIELDS + field, fields[field], item < room)


@triton.jit
def _choose_span(
    step: tl.tuple,
    merged_splits: tl.tensor,
    window: tl.tensor,
    wave_items: tl.tensor,
    most_splits: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
) -> tl.tuple:
    """The most tiles of cached keys that one item should take, and how many items that makes.

    It tries many spans, since an item too many costs a whole wave. The first splits nothing.
    """
    _, _, sequences, _, _, _, queries, keys = step
    work = tl.zeros([_BLOCK], tl.float32)
    for first in range(0, sequences, _BLOCK):
        tiles, cached, seen = _measure(step, first, window, PAGE_TOKENS)
        work += tiles.to(tl.float32) * (cached + seen) / 2
    wanted = tl.floor(tl.arange(0, _BLOCK) * wave_items / _SPANS_PER_WAVE)
    spans = tl.ceil(tl.minimum(tl.maximum(tl.sum(work), 1.0) / wanted, 2.0**30)).to(tl.int32)

    listed, split_items = tl.zeros_like(spans), tl.zeros_like(spans)
    longest_item, most_cuts = tl.zeros_like(spans), tl.zeros_like(spans)
    for first in range(0, sequences, _BLOCK):
        tiles, cached, seen = _measure(step, first, window, PAGE_TOKENS)
        cuts = tl.cdiv(cached[None, :], spans[:, None])
        listed += tl.sum(tiles[None, :] * cuts, 1)
        split_items += tl.sum(tl.where(cuts > 1, tiles[None, :] * cuts, 0), 1)
        longest_item = tl.maximum(longest_item, tl.max(tl.cdiv(seen[None, :], cuts), 1))
        most_cuts = tl.maximum(most_cuts, tl.max(cuts, 1))

    # Time is counted in tiles of keys. A partial result is written and read back in float32.
    waves = tl.ceil(listed / wave_items - 1e-3)  # rounding must not add one
    merging = split_items / wave_items * (2 * queries / keys) + most_cuts / merged_splits
    time = waves * (longest_item + _START_COST) + merging
    best = tl.argmin(tl.where(split_items <= most_splits, time, float("inf")), 0)
    chosen = tl.arange(0, _BLOCK) == best
    return tl.sum(tl.where(chosen, spans, 0)), tl.sum(tl.where(chosen, listed, 0))


@triton.jit
def _measure(
    step: tl.tuple, first: tl.tensor, window: tl.tensor, PAGE_TOKENS: tl.constexpr
) -> tl.tuple:
    """For a block of sequences: tiles of queries, and the tiles of keys that the first token sees
    and that the last does. Only the first count decides the splits, so a fresh prompt has none.

    A sequence that is spare, or on the other list, has no queries and one tile of keys.
    """
    starts, positions, sequences, shortest, longest, group, queries, keys = step
    sequence = first + tl.arange(0, _BLOCK)
    start = tl.load(starts + sequence, sequence < sequences, other=0)
    end = tl.load(starts + sequence + 1, sequence < sequences, other=0)
    taken = (end - start >= shortest) & (end - start <= longest)
    earliest = tl.load(positions + start, taken, other=0)
    latest = tl.load(positions + end - 1, taken, other=0)
    return (
        tl.where(taken, tl.cdiv((end - start) * group, queries), 0),
        tl.cdiv(earliest + 1 - first_key(earliest, window, PAGE_TOKENS), keys),
        tl.cdiv(latest + 1 - first_key(latest, window, PAGE_TOKENS), keys),
    )
