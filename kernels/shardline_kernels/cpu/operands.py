"""Checks tensors and turns them into the structs of csrc/ops.h, whose addresses C++ trusts."""

from typing import NoReturn

import torch
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.interface import Draws, Matrix, Placement

PAGE_TOKENS = 16
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def array(name: str, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if x is None:
        return 0
    if not (x.dtype is dtype and x.is_cpu and x.shape == shape and x.is_contiguous()):
        _refuse(name, x, f"dense {dtype} {list(shape)}")
    return x.data_ptr()


def rows(
    name: str, x: Tensor | None, count: int, width: int, dtype: torch.dtype = torch.float32
) -> tuple[int, int, int, int]:
    if x is None:
        return 0, 0, 0, 0
    if not (x.dtype is dtype and x.is_cpu and x.shape == (count, width)):
        _refuse(name, x, f"{dtype} [{count}, {width}]")
    stride, step = x.stride()
    if step != 1 and width > 1 and count > 0:
        _refuse(name, x, "dense along its width")
    return x.data_ptr(), count, width, stride


def shape(name: str, x: Tensor) -> tuple[int, int]:
    if x.ndim != 2:
        _refuse(name, x, "two-dimensional")
    count, width = x.shape
    return count, width


def strided(weight: Tensor) -> tuple[int, int, int]:
    if not (weight.dtype in WEIGHT_DTYPES and weight.is_cpu and weight.ndim == 2):
        _refuse("weight", weight, "a float32, bfloat16 or float16 matrix")
    return weight.data_ptr(), weight.stride(0), weight.stride(1)


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    width = _native.panel_width()
    return -(-outputs // width), inputs, width


def matrix(weight: Matrix) -> tuple[int, int, int, int]:
    data = weight.data
    fits = data.shape == packed_shape(weight.outputs, weight.inputs)
    if not (fits and data.dtype in WEIGHT_DTYPES and data.is_cpu and data.is_contiguous()):
        _refuse("weight", data, f"packed for {_native.instruction_set()}")
    return data.data_ptr(), WEIGHT_DTYPES.index(data.dtype), weight.outputs, weight.inputs


def cache_shape(pages: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    return pages, kv_heads, 2, head_size, PAGE_TOKENS


def cache(x: Tensor) -> tuple[int, int, int, int]:
    if x.ndim != 5 or x.shape[3] == 0:
        _refuse("cache", x, "made by new_cache")
    pages, kv_heads, _, head_size, _ = x.shape
    return array("cache", x, *cache_shape(pages, kv_heads, head_size)), pages, kv_heads, head_size


def placement(at: Placement, tokens: int) -> tuple[int, int, int, int, int, int]:
    return (
        array("positions", at.positions, tokens, dtype=torch.int32),
        array("rows", at.rows, tokens, dtype=torch.int32),
        *rows("page_table", at.page_table, *shape("page_table", at.page_table), torch.int32),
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


def _refuse(name: str, x: Tensor, wanted: str) -> NoReturn:
    raise ValueError(
        f"{name} must be {wanted}, on the CPU; "
        f"it is {x.dtype} {list(x.shape)} with strides {list(x.stride())}, on {x.device}"
    )
