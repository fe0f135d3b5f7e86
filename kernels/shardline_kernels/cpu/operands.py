"""Checks tensors and turns them into the structs of csrc/ops.h, whose addresses C++ trusts."""

from typing import NoReturn

import torch
from torch import Tensor

from shardline_kernels.interface import Batch, Chunks, Draws, Groups, Inputs

PAGE_TOKENS = 16
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8)
CACHE_DTYPES = (torch.float32, torch.float16)


def array(name: str, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if x is None:
        return 0
    if not (x.dtype is dtype and x.is_cpu and x.shape == shape and x.is_contiguous()):
        refuse(name, x, f"dense {dtype} {list(shape)}")
    return x.data_ptr()


def rows(
    name: str, x: Tensor | None, count: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[int, int, int, int]:
    if x is None:
        return 0, 0, 0, 0
    data, stride, step = strided(name, x, count, width, dtype)
    if step != 1 and width > 1 and count > 0:
        refuse(name, x, "dense along its width")
    return data, count, width, stride


def shape(name: str, x: Tensor) -> tuple[int, int]:
    if x.ndim != 2:
        refuse(name, x, "two-dimensional")
    count, width = x.shape
    return count, width


def strided(
    name: str, x: Tensor | None, count: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[int, int, int]:
    if x is None:
        return 0, 0, 0
    if not (x.dtype is dtype and x.is_cpu and x.shape == (count, width)):
        refuse(name, x, f"{dtype} [{count}, {width}]")
    stride, step = x.stride()
    return x.data_ptr(), stride, step


def groups(sorted_slots: Groups, slots: int, count: int) -> tuple[int, int, int, int]:
    order = array("order", sorted_slots.order, slots, dtype=torch.int32)
    return order, array("bounds", sorted_slots.bounds, count + 1, dtype=torch.int32), slots, count


def cache_shape(pages: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    return pages, kv_heads, 2, head_size, PAGE_TOKENS


def cache(x: Tensor) -> tuple[int, int, int, int, int, int, int]:
    """Pages and heads may have any strides."""
    if x.ndim != 5 or x.shape[3] == 0 or x.dtype not in CACHE_DTYPES:
        refuse("cache", x, "made by new_cache")
    pages, kv_heads, _, head_size, _ = x.shape
    shape = cache_shape(min(pages, 1), min(kv_heads, 1), head_size)
    data = array("cache", x[:1, :1], *shape, dtype=x.dtype)
    return data, DTYPES.index(x.dtype), pages, kv_heads, head_size, x.stride(0), x.stride(1)


def latents(x: Tensor) -> tuple[int, int, int, int, int, int, int]:
    if x.ndim != 4 or x.shape[3] == 0 or x.dtype not in CACHE_DTYPES:
        refuse("cache", x, "pages of latents")
    pages, width = len(x), x.shape[3]
    data = array("cache", x[:1], min(pages, 1), 1, PAGE_TOKENS, width, dtype=x.dtype)
    return data, DTYPES.index(x.dtype), pages, 1, width, x.stride(0), 0


def chunks(step: Chunks) -> tuple[int, int, int, int]:
    entries = max(step.starts.numel(), 1)
    return (
        array("starts", step.starts, entries, dtype=torch.int32),
        array("rows", step.rows, entries, dtype=torch.int32),
        array("adapters", step.adapters, entries, dtype=torch.int32),
        entries - 1,
    )


def token_table(tokens: Tensor, lengths: Tensor) -> tuple[tuple[int, int, int, int], int]:
    count, width = shape("tokens", tokens)
    table = rows("tokens", tokens, count, width, torch.int32)
    return table, array("lengths", lengths, count, dtype=torch.int32)


def inputs(step: Inputs, tokens: int) -> tuple[int, int, int, int]:
    return (
        array("ids", step.ids, tokens, dtype=torch.int32),
        array("rows", step.rows, tokens, dtype=torch.int32),
        array("positions", step.positions, tokens, dtype=torch.int32),
        array("adapters", step.adapters, tokens, dtype=torch.int32),
    )


def batch(batch: Batch, tokens: int) -> tuple[int, int, int, int, int, int]:
    return (
        array("positions", batch.positions, tokens, dtype=torch.int32),
        array("rows", batch.rows, tokens, dtype=torch.int32),
        *rows("page_table", batch.page_table, *shape("page_table", batch.page_table), torch.int32),
    )


def draws(how: Draws, count: int) -> tuple[int, int, int, int, int, int]:
    return (
        array("temperature", how.temperature, count),
        array("top_k", how.top_k, count, dtype=torch.int32),
        array("top_p", how.top_p, count),
        array("min_p", how.min_p, count),
        array("seed", how.seed, count, dtype=torch.int64),
        array("position", how.position, count, dtype=torch.int32),
    )


def divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0


def refuse(name: str, x: Tensor, wanted: str) -> NoReturn:
    raise ValueError(
        f"{name} must be {wanted}, on the CPU; "
        f"it is {x.dtype} {list(x.shape)} with strides {list(x.stride())}, on {x.device}"
    )
