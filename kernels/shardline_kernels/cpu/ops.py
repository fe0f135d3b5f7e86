"""The ops of `Kernels`, which documents them. Activations are float32. matrices.py has the rest."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from shardline_kernels.cpu import _native, memory, operands
from shardline_kernels.cpu.operands import PAGE_TOKENS, array, divides, rows, shape
from shardline_kernels.interface import (
    Activation,
    Batch,
    Chunks,
    Draws,
    Groups,
    Inputs,
    SigmoidRouting,
)

_Number = TypeVar("_Number", int, float)

_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity")
_NO_WINDOW = 2**31  # past every position


def expand_chunks(chunks: Chunks, tokens: Tensor, lengths: Tensor, out: Inputs) -> None:
    count, table = out.ids.numel(), operands.token_table(tokens, lengths)
    _native.expand_chunks(operands.chunks(chunks), *table, operands.inputs(out, count), (count,))


def commit(
    ids: Tensor, rows: Tensor, later: Tensor, vocabulary: int, tokens: Tensor, lengths: Tensor
) -> None:
    count = ids.numel()
    _native.commit(
        array("ids", ids, count, dtype=torch.int32),
        array("rows", rows, count, dtype=torch.int32),
        array("later", later, count, dtype=torch.int32),
        (count,),
        _positive("vocabulary", vocabulary),
        *operands.token_table(tokens, lengths),
    )


def topk_softmax(logits: Tensor, normalize: bool, choices: Tensor, topk_weights: Tensor) -> None:
    (tokens, experts), (_, k) = shape("logits", logits), shape("choices", choices)
    if k > experts:
        raise ValueError(f"cannot choose {k} of {experts} experts")
    _native.topk_softmax(
        rows("logits", logits, tokens, experts),
        normalize,
        array("choices", choices, tokens, k, dtype=torch.int32),
        rows("topk_weights", topk_weights, tokens, k),
    )


def topk_sigmoid(
    logits: Tensor, routing: SigmoidRouting, choices: Tensor, topk_weights: Tensor
) -> None:
    (tokens, experts), (_, k) = shape("logits", logits), shape("choices", choices)
    groups, kept = routing.groups, routing.kept
    if k > experts or not (kept == groups or (0 < kept < groups <= experts // 2)):
        raise ValueError(f"cannot choose {k} of {experts} experts from {kept} of {groups} groups")
    _native.topk_sigmoid(
        rows("logits", logits, tokens, experts),
        (array("bias", routing.bias, experts), groups, kept, routing.normalize),
        routing.scale,
        array("choices", choices, tokens, k, dtype=torch.int32),
        rows("topk_weights", topk_weights, tokens, k),
    )


def group(choices: Tensor, groups: Groups) -> None:
    chosen, count = choices.numel(), max(groups.bounds.numel() - 1, 0)
    repeats = max(groups.order.numel() // max(chosen, 1), 1)
    _native.group(
        array("choices", choices, chosen, dtype=torch.int32),
        repeats,
        operands.groups(groups, chosen * repeats, count),
    )


def combine(x: Tensor, topk_weights: Tensor, out: Tensor) -> None:
    (tokens, k), (_, width) = shape("topk_weights", topk_weights), shape("x", x)
    _native.combine(
        rows("x", x, tokens * k, width),
        rows("topk_weights", topk_weights, tokens, k),
        rows("out", out, tokens, width),
    )


def add(residual: Tensor, update: Tensor) -> None:
    tokens, width = shape("residual", residual)
    _native.add(rows("residual", residual, tokens, width), rows("update", update, tokens, width))


def soft_cap(x: Tensor, cap: float) -> None:
    _native.soft_cap(rows("x", x, *shape("x", x)), _positive("cap", cap))


def norm_heads(x: Tensor, weight: Tensor, eps: float) -> None:
    (tokens, width), head_size = shape("x", x), weight.numel()
    if not divides(head_size, width):
        raise ValueError(f"x is {width} wide, which is not a number of heads of size {head_size}")
    _native.norm_heads(
        rows("x", x, tokens, width), array("weight", weight, head_size), head_size, eps
    )


def rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> None:
    tokens, width = shape("residual", residual)
    _native.rms_norm(
        rows("residual", residual, tokens, width),
        rows("update", update, tokens, width),
        array("weight", weight, width),
        eps,
        rows("out", out, tokens, width),
    )


def layer_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> None:
    tokens, width = shape("residual", residual)
    _native.layer_norm(
        rows("residual", residual, tokens, width),
        rows("update", update, tokens, width),
        array("weight", weight, width),
        array("bias", bias, width),
        eps,
        rows("out", out, tokens, width),
    )


def activate(kind: Activation, x: Tensor, up: Tensor | None, out: Tensor) -> None:
    if kind not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {kind!r}; choose from {list(_ACTIVATIONS)}")
    tokens, width = shape("x", x)
    _native.activate(
        _ACTIVATIONS.index(kind),
        rows("x", x, tokens, width),
        rows("up", up, tokens, width),
        rows("out", out, tokens, width),
    )


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
    size = shape("gate", gate)
    _native.clamped_swiglu(
        rows("gate", gate, *size), rows("up", up, *size), alpha, limit, rows("out", out, *size)
    )


def rotate(x: Tensor, rope: Tensor, batch: Batch, interleaved: bool, out: Tensor) -> None:
    if x.ndim != 3 or x.shape != out.shape or x.shape[2] % 2:
        operands.refuse("x", x, f"heads of an even size, as out is: {list(out.shape)}")
    tokens, heads, size = x.shape
    if heads:
        _native.rotate(
            rows("x", x[:, 0], tokens, size),
            (heads, x.stride(1), out.stride(1)),
            rows("rope", rope, len(rope), size),
            operands.batch(batch, tokens),
            array("rope_offsets", batch.rope_offsets, len(batch.page_table), dtype=torch.int32),
            interleaved,
            rows("out", out[:, 0], tokens, size),
        )


def new_cache(
    pages: int,
    page_tokens: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    if dtype not in operands.CACHE_DTYPES:
        raise ValueError(f"the cache is float32 or float16 on the CPU, not {dtype}")
    if page_tokens != PAGE_TOKENS:
        raise ValueError(f"a page holds {PAGE_TOKENS} tokens on the CPU, not {page_tokens}")
    return memory.lazy(operands.cache_shape(pages, kv_heads, head_size), dtype)


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rope: Tensor | None,
    batch: Batch,
    cache: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    pages, (kv_heads, head_size) = _unscaled(cache, kv_scales), cache.shape[1:4:2]
    tokens, width = _query_shape(q, kv_heads, head_size)
    if rope is not None and head_size % 2:
        raise ValueError(f"rope needs an even head size, not {head_size}")
    _native.rotate_and_cache(
        rows("q", q, tokens, width),
        rows("k", k, tokens, kv_heads * head_size),
        rows("v", v, tokens, kv_heads * head_size),
        rows("rope", rope, 0 if rope is None else len(rope), head_size),
        operands.batch(batch, tokens),
        pages,
    )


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
    pages, (kv_heads, head_size) = _unscaled(cache, kv_scales), cache.shape[1:4:2]
    tokens, width = _query_shape(q, kv_heads, head_size)
    reach = _NO_WINDOW if window is None else _positive("window", window)
    _native.paged_attention(
        rows("q", q, tokens, width),
        pages,
        operands.batch(batch, tokens),
        scale,
        rows("out", out, tokens, width),
        (reach, chunked, array("sinks", sinks, width // head_size)),
        0 if softcap is None else _positive("softcap", softcap),
    )


def cache_latents(x: Tensor, batch: Batch, cache: Tensor) -> None:
    (tokens, _), pages = shape("x", x), operands.latents(cache)
    _native.cache_latents(
        rows("x", x, tokens, cache.shape[3]), operands.batch(batch, tokens), pages
    )


def latent_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor) -> None:
    pages, (_, values) = operands.latents(cache), shape("out", out)
    tokens, width = _query_shape(q, 1, cache.shape[3])
    if values > width or not divides(width // cache.shape[3], values):
        operands.refuse("out", out, "as many heads as q has, and no wider")
    _native.latent_attention(
        rows("q", q, tokens, width),
        pages,
        operands.batch(batch, tokens),
        scale,
        rows("out", out, tokens, values),
    )


def sample(logits: Tensor, first_id: int, draws: Draws, scores: Tensor, ids: Tensor) -> None:
    count, width = shape("logits", logits)
    _native.sample(
        rows("logits", logits, count, width),
        first_id,
        operands.draws(draws, count),
        array("scores", scores, count),
        array("ids", ids, count, dtype=torch.int32),
    )


def _unscaled(cache: Tensor, kv_scales: Tensor | None) -> tuple[int, ...]:
    if kv_scales is not None:
        raise ValueError("only an FP8 cache has scales, and the CPU has none")
    return operands.cache(cache)


def _query_shape(q: Tensor, kv_heads: int, head_size: int) -> tuple[int, int]:
    tokens, width = shape("q", q)
    if not divides(kv_heads * head_size, width):
        raise ValueError(
            f"q is {width} wide, which {kv_heads} KV heads of size {head_size} cannot share evenly"
        )
    return tokens, width


def _positive(name: str, value: _Number) -> _Number:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return value
