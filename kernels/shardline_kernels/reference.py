"""Every op in plain torch: slow, short, and the oracle for the tuned backends."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels.integers import IntegerFormat, IntegerMatrix, IntegerRows, dequantize
from shardline_kernels.integers import quantize as quantize
from shardline_kernels.interface import (
    REJECTED,
    Activation,
    Batch,
    Chunks,
    Draws,
    Format,
    Groups,
    Inputs,
    Matrix,
    SigmoidRouting,
    Weight,
)
from shardline_kernels.logits import add_biases as add_biases
from shardline_kernels.logits import apply_masks as apply_masks
from shardline_kernels.logits import penalize as penalize
from shardline_kernels.logits import score as score
from shardline_kernels.pages import copy_pages as copy_pages
from shardline_kernels.recurrences import causal_conv as causal_conv
from shardline_kernels.recurrences import gated_delta_rule as gated_delta_rule

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": torch.positive,
}


def expand_chunks(chunks: Chunks, tokens: Tensor, lengths: Tensor, out: Inputs) -> None:
    places = torch.arange(len(out.ids), dtype=torch.int32)
    chunk = torch.searchsorted(chunks.starts.contiguous(), places, right=True) - 1
    positions = lengths[chunks.rows[chunk]] + places - chunks.starts[chunk]
    out.positions.copy_(positions.masked_fill(places >= chunks.starts[-1], 0))
    out.rows.copy_(chunks.rows[chunk])
    out.adapters.copy_(chunks.adapters[chunk])
    out.ids.copy_(tokens[out.rows, out.positions])
    lengths.index_add_(0, chunks.rows[:-1], chunks.starts.diff())


def commit(
    ids: Tensor, rows: Tensor, later: Tensor, vocabulary: int, tokens: Tensor, lengths: Tensor
) -> None:
    rejecting = False
    for draw, (row, following) in enumerate(zip(rows.tolist(), later.tolist(), strict=True)):
        if rejecting:
            ids[draw] = REJECTED
        else:
            position = int(lengths[row]) - following
            if rejecting := bool(tokens[row, position] != ids[draw]):
                lengths[row] = position
            tokens[row, position] = ids[draw].clamp(0, vocabulary - 1)
        rejecting = rejecting and following > 0


def new_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: Format,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> Matrix:
    data = torch.zeros(count, outputs, inputs, dtype=format.dtype, device=device)
    scales = torch.zeros(count, outputs, format.blocks(inputs), device=device)
    return Matrix(format, data, outputs, inputs, count, scales if format.block else None)


def fill(
    matrix: Matrix, index: int, first_output: int, rows: Tensor, scales: Tensor | None
) -> None:
    outputs = slice(first_output, first_output + len(rows))
    matrix.data[index, outputs] = rows
    if matrix.scales is not None and scales is not None:
        matrix.scales[index, outputs] = scales


def new_integer_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: IntegerFormat,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> IntegerMatrix:
    zeros = partial(torch.zeros, count, device=device)
    codes = zeros(outputs, format.columns(inputs), dtype=torch.uint8)
    scales = zeros(outputs, format.blocks(inputs), format.planes, dtype=format.scale_dtype)
    superscales = zeros(outputs, format.superblocks(inputs), format.planes)
    sources = zeros(format.gathered, dtype=torch.int32)
    return IntegerMatrix(format, outputs, inputs, count, codes, scales, superscales, sources)


def fill_integers(matrix: IntegerMatrix, index: int, first_output: int, rows: IntegerRows) -> None:
    outputs = slice(first_output, first_output + len(rows.codes))
    matrix.codes[index, outputs], matrix.scales[index, outputs] = rows.codes, rows.scales
    if rows.superscales is not None:
        matrix.superscales[index, outputs] = rows.superscales
    if rows.sources is not None:
        matrix.sources[index] = rows.sources


def _widen(matrix: Weight, index: int, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, IntegerMatrix):
        parts = matrix.codes, matrix.scales, matrix.superscales, matrix.sources
        rows = IntegerRows(*(part[index] for part in parts))
        return dequantize(matrix.format, rows, matrix.inputs).to(dtype)
    weight = matrix.data[index].to(dtype)
    if matrix.scales is None:
        return weight
    scales = matrix.scales[index].repeat_interleave(matrix.format.block, dim=1)
    return (weight * scales[:, : matrix.inputs]).to(dtype)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    out.copy_(functional.linear(x, _widen(weight, 0, x.dtype), bias))


def topk_softmax(logits: Tensor, normalize: bool, choices: Tensor, topk_weights: Tensor) -> None:
    choices.copy_(logits.argsort(dim=1, descending=True, stable=True)[:, : choices.shape[1]])
    chosen = logits.double().softmax(1).gather(1, choices.long())
    topk_weights.copy_(chosen / chosen.sum(1, keepdim=True) if normalize else chosen)


def topk_sigmoid(
    logits: Tensor, routing: SigmoidRouting, choices: Tensor, topk_weights: Tensor
) -> None:
    scores = logits.double().sigmoid()
    ranks = logits if routing.bias is None else scores + routing.bias
    if routing.kept < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        dropped = _best_first(grouped.topk(2).values.sum(2))[:, routing.kept :, None]
        ranks = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    choices.copy_(_best_first(ranks)[:, : choices.shape[1]])
    chosen = scores.gather(1, choices.long())
    total = chosen.sum(1, keepdim=True) + 1e-20 if routing.normalize else 1
    topk_weights.copy_(chosen / total * routing.scale)


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)


def group(choices: Tensor, groups: Groups) -> None:
    count = len(groups.bounds) - 1
    choices = choices.repeat_interleave(len(groups.order) // max(len(choices), 1))
    ranked, order = choices.masked_fill(choices < 0, count).sort(stable=True)
    groups.order.copy_(order)
    groups.bounds.copy_(torch.searchsorted(ranked, torch.arange(count + 1, device=ranked.device)))


def grouped_linear(
    x: Tensor, weights: Weight, groups: Groups, out: Tensor, accumulate: bool = False
) -> None:
    for index, (start, stop) in enumerate(pairwise(groups.bounds.tolist())):
        if start < stop:
            slots = groups.order[start:stop]
            product = x[slots // (len(out) // len(x))] @ _widen(weights, index, x.dtype).T
            out[slots] = (out[slots] + product if accumulate else product).to(out.dtype)


def combine(x: Tensor, topk_weights: Tensor, out: Tensor) -> None:
    out.copy_((x.unflatten(0, topk_weights.shape) * topk_weights[:, :, None]).sum(1))


def embed(ids: Tensor, table: Weight, first_id: int, out: Tensor, scale: float = 1) -> None:
    held = (ids >= first_id) & (ids < first_id + table.outputs)
    out.zero_()
    out[held] = _widen(table, 0, out.dtype)[ids[held] - first_id] * scale


def add(residual: Tensor, update: Tensor) -> None:
    residual += update


def soft_cap(x: Tensor, cap: float) -> None:
    x.div_(cap).tanh_().mul_(cap)


def norm_heads(x: Tensor, weight: Tensor, eps: float) -> None:
    heads = x.unflatten(1, (x.shape[1] // len(weight), len(weight)))
    heads.copy_(functional.rms_norm(heads, weight.shape, weight.to(x.dtype), eps))


def rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> None:
    if update is not None:
        residual += update
    out.copy_(functional.rms_norm(residual, weight.shape, weight.to(residual.dtype), eps))


def layer_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> None:
    if update is not None:
        residual += update
    out.copy_(functional.layer_norm(residual, weight.shape, weight, bias, eps))


def activate(kind: Activation, x: Tensor, up: Tensor | None, out: Tensor) -> None:
    out.copy_(_ACTIVATIONS[kind](x) * (1 if up is None else up))


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
    gate = gate.clamp(max=limit)
    out.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1))


def rotate(x: Tensor, rope: Tensor, batch: Batch, interleaved: bool, out: Tensor) -> None:
    offsets = 0 if batch.rope_offsets is None else batch.rope_offsets[batch.rows]
    cos, sin = rope[batch.positions + offsets, None].chunk(2, dim=-1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [low * cos - high * sin, high * cos + low * sin]
    out.copy_(torch.stack(turned, dim=3 if interleaved else 2).flatten(2))


def new_cache(
    pages: int,
    page_tokens: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    return torch.empty(pages, kv_heads, 2, page_tokens, head_size, dtype=dtype, device=device)


def by_token(cache: Tensor) -> Tensor:
    """A view of it as `[2, pages, page_tokens, kv_heads, head_size]`."""
    return cache.permute(2, 0, 3, 1, 4)


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rope: Tensor | None,
    batch: Batch,
    cache: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    page_tokens, head_size = cache.shape[3:]
    q, k, v = (x.unflatten(1, (x.shape[1] // head_size, head_size)) for x in (q, k, v))
    if rope is not None:
        for x in (q, k):
            rotate(x, rope, batch, False, x)
    pages = batch.page_table[batch.rows, batch.positions // page_tokens]
    limit = torch.finfo(cache.dtype).max if cache.dtype.itemsize < k.itemsize else torch.inf
    entries = torch.stack([k, v])
    entries = entries if kv_scales is None else entries / kv_scales.view(2, 1, 1, 1)
    entries = entries.clamp(-limit, limit)
    by_token(cache)[:, pages, batch.positions % page_tokens] = entries.to(cache.dtype)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    out: Tensor,
    *,
    window: int | None = None,
    softcap: float | None = None,
    kv_scales: Tensor | None = None,
    chunked: bool = False,
    sinks: Tensor | None = None,
) -> None:
    _, kv_heads, _, page_tokens, head_size = cache.shape
    if kv_heads == 0:
        return
    for token, (row, position) in enumerate(
        zip(batch.rows.tolist(), batch.positions.tolist(), strict=True)
    ):
        pages = batch.page_table[row, : position // page_tokens + 1]
        reach = window or position + 1
        first = position // reach * reach if chunked else max(position + 1 - reach, 0)
        cached = by_token(cache)[:, pages].flatten(1, 2)
        keys, values = cached[:, first : position + 1].to(q.dtype)
        if kv_scales is not None:
            keys, values = keys * kv_scales[0], values * kv_scales[1]
        queries = q[token].view(kv_heads, -1, head_size)
        scores = torch.einsum("hgd,thd->hgt", queries, keys) * scale
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kv_heads, -1, 1).to(q.dtype)], dim=2)
        weights = scores.softmax(-1)[..., : len(values)]
        out[token] = torch.einsum("hgt,thd->hgd", weights, values).flatten()


def cache_latents(x: Tensor, batch: Batch, cache: Tensor) -> None:
    page_tokens, limit = cache.shape[2], torch.finfo(cache.dtype).max
    pages = batch.page_table[batch.rows, batch.positions // page_tokens]
    cache[pages, 0, batch.positions % page_tokens] = x.clamp(-limit, limit).to(cache.dtype)


def latent_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor) -> None:
    _, _, page_tokens, width = cache.shape
    for token, position in enumerate(batch.positions.tolist() if q.numel() else []):
        pages = batch.page_table[batch.rows[token], : position // page_tokens + 1]
        keys = cache[pages].flatten(0, 2)[: position + 1].to(q.dtype)
        weights = (q[token].view(-1, width) @ keys.T * scale).softmax(1)
        out[token] = (weights @ keys[:, : out.shape[1] // len(weights)]).flatten()


def sample(logits: Tensor, first_id: int, draws: Draws, scores: Tensor, ids: Tensor) -> None:
    for row, values in enumerate(logits.double()):
        values = values.masked_fill(values.isnan(), -torch.inf)
        if temperature := float(draws.temperature[row]):
            floor = _lowest_kept(values, draws, row)
            noise = gumbel(
                draws.seed[row], draws.position[row], first_id + torch.arange(len(values))
            )
            values = (values + temperature * noise).masked_fill(values < floor, -torch.inf)
        # The leading -inf wins exactly when no token can.
        scores[row], winner = functional.pad(values.float(), (1, 0), value=-torch.inf).max(0)
        ids[row] = first_id + winner - 1 if winner else -1


def _lowest_kept(logits: Tensor, draws: Draws, row: int) -> float:
    ranked = logits.sort(descending=True).values[: int(draws.top_k[row]) or None]
    chances = (ranked / draws.temperature[row]).softmax(0)
    in_nucleus = (chances.cumsum(0) - chances < draws.top_p[row]) | (draws.top_p[row] == 1)
    kept = ranked[in_nucleus & (chances >= draws.min_p[row] * chances[:1])]
    return float(kept[-1]) if len(kept) else -torch.inf


def gumbel(seed: Tensor, position: Tensor, token_ids: Tensor) -> Tensor:
    """Standard Gumbel noise in float64. Large noise comes from the finely spaced small uniforms."""
    stream = _mix(_mix(seed) + position.long() * _GOLDEN)
    uniform = (_shift(_mix(stream + token_ids * _GOLDEN), 12).double() + 0.5) / 2**52
    return uniform.neg().log1p().neg().log().neg()


# SplitMix64's constants (Steele, Lea and Flood, 2014), as the signed integers that torch has.
_GOLDEN, _FIRST, _SECOND = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _FIRST
    x = (x ^ _shift(x, 27)) * _SECOND
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical right shift; torch's own is arithmetic."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
