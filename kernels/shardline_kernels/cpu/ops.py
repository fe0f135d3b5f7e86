"""The ops of `Kernels`, which documents them. All but weights and ids are float32."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_kernels.cpu import _native, memory, operands
from shardline_kernels.cpu.operands import PAGE_TOKENS, array, rows, shape
from shardline_kernels.interface import Activation, Draws, Matrix, Placement

_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh", "relu")
_weights = memory.HugePages()


def record(step: Callable[[], object]) -> Callable[[], None]:
    """Captures the ops that `step` issues, unrun, and returns a function that runs them all.

    Shapes and addresses are fixed, and contents are read at each replay. The caller keeps the
    tensors alive. Only this backend's ops are captured: torch's run at once, and never again.
    """
    return _native.Recording(step).replay


def pack(weight: Tensor) -> Matrix:
    source = operands.strided(weight)
    outputs, inputs = weight.shape
    data = _weights.allocate(operands.packed_shape(outputs, inputs), weight.dtype)
    packed = Matrix(data, outputs, inputs)
    _native.pack(source, operands.matrix(packed))
    return packed


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
    tokens, _ = shape("x", x)
    _native.linear(
        rows("x", x, tokens, weight.inputs),
        operands.matrix(weight),
        array("bias", bias, weight.outputs),
        rows("out", out, tokens, weight.outputs),
    )


def embed(ids: Tensor, table: Matrix, first_id: int, out: Tensor) -> None:
    tokens, _ = shape("out", out)
    _native.embed(
        array("ids", ids, tokens, dtype=torch.int32),
        operands.matrix(table),
        first_id,
        rows("out", out, tokens, table.inputs),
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


def new_cache(
    pages: int,
    page_tokens: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    if dtype != torch.float32:
        raise ValueError(f"the cache is float32 on the CPU, not {dtype}")
    if page_tokens != PAGE_TOKENS:
        raise ValueError(f"a page holds {PAGE_TOKENS} tokens on the CPU, not {page_tokens}")
    return memory.lazy(operands.cache_shape(pages, kv_heads, head_size))


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rope: Tensor | None, at: Placement, cache: Tensor
) -> None:
    _, _, kv_heads, head_size = pages = operands.cache(cache)
    tokens, width = _query_shape(q, kv_heads, head_size)
    if rope is not None and head_size % 2:
        raise ValueError(f"rope needs an even head size, not {head_size}")
    _native.rotate_and_cache(
        rows("q", q, tokens, width),
        rows("k", k, tokens, kv_heads * head_size),
        rows("v", v, tokens, kv_heads * head_size),
        rows("rope", rope, 0 if rope is None else len(rope), head_size),
        operands.placement(at, tokens),
        pages,
    )


def attend(q: Tensor, cache: Tensor, at: Placement, scale: float, out: Tensor) -> None:
    _, _, kv_heads, head_size = pages = operands.cache(cache)
    tokens, width = _query_shape(q, kv_heads, head_size)
    _native.attend(
        rows("q", q, tokens, width),
        pages,
        operands.placement(at, tokens),
        scale,
        rows("out", out, tokens, width),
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


def _query_shape(q: Tensor, kv_heads: int, head_size: int) -> tuple[int, int]:
    tokens, width = shape("q", q)
    if width and (kv_heads == 0 or width % (kv_heads * head_size)):
        raise ValueError(
            f"q is {width} wide, which {kv_heads} KV heads of size {head_size} cannot share evenly"
        )
    return tokens, width
