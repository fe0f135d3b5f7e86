"""Copies cache pages to or from pinned host memory, or within a cache, all layers in one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# PCIe sets the pace, so a few programs are enough. More would only take the forward pass's place.
_PROGRAMS = 32
_MOST_WORDS = 4096  # that a program moves at once


def copy_pages(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    if not (source.numel() and target.numel()):
        return
    source, target = (x.flatten(3).view(torch.int32) for x in (source, target))
    layers, _, heads, words = source.shape
    # Within a cache there is no PCIe to wait for, and the next forward pass waits for the copy.
    within = source.data_ptr() == target.data_ptr()
    _copy_pages[(max(len(source_pages), 1) * layers * heads if within else _PROGRAMS,)](
        source,
        *source.stride()[:3],
        source_pages,
        target,
        *target.stride()[:3],
        target_pages,
        len(source_pages),
        LAYERS=layers,
        HEADS=heads,
        WORDS=words,
        BLOCK=math.gcd(words, _MOST_WORDS),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["source_pages", "target_pages", "count"])
def _copy_pages(
    source: tl.tensor,
    source_layer_stride: tl.tensor,
    source_page_stride: tl.tensor,
    source_head_stride: tl.tensor,
    source_pages: tl.tensor,
    target: tl.tensor,
    target_layer_stride: tl.tensor,
    target_page_stride: tl.tensor,
    target_head_stride: tl.tensor,
    target_pages: tl.tensor,
    count: tl.tensor,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for item in range(tl.program_id(0), count * LAYERS * HEADS, tl.num_programs(0)):
        index = item // (LAYERS * HEADS)
        layer, head = tl.cast(item // HEADS % LAYERS, tl.int64), tl.cast(item % HEADS, tl.int64)
        old = tl.load(source_pages + index).to(tl.int64) * source_page_stride
        old += layer * source_layer_stride + head * source_head_stride
        new = tl.load(target_pages + index).to(tl.int64) * target_page_stride
        new += layer * target_layer_stride + head * target_head_stride
        if (source + old).to(tl.int64) != (target + new).to(tl.int64):
            for first in tl.static_range(0, WORDS, BLOCK):
                words = first + tl.arange(0, BLOCK)
                tl.store(target + new + words, tl.load(source + old + words))
