"""The block types of GGUF files. Each is a row of a table: its format, and how to take it apart."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardline_kernels import IntegerFormat, IntegerRows
from shardline_shard.weights.quantized.fp4 import MXFP4, half_of_e8m0

_Parts = tuple[Tensor, Tensor, Tensor | None]  # of each block: codes, scales and superscales


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds several runs of values: first in its lowest bits, and so on up."""
    runs = packed.unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _halves(packed: Tensor) -> Tensor:
    return packed.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _legacy(blocks: Tensor, bits: int, planes: int) -> _Parts:
    scales, high, low = blocks.split_with_sizes([2 * planes, 4 * (bits - 4), 16], dim=1)
    codes = _fields(low, 4, 16)
    if bits == 5:
        codes |= (high[:, :, None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten(1) << 4
    return codes, _halves(scales), None


def _q8_0(blocks: Tensor) -> _Parts:
    return blocks[:, 2:] ^ 128, _halves(blocks[:, :2]), None


def _k_with_minimums(blocks: Tensor, bits: int) -> _Parts:
    factors, first, last, high, low = blocks.split_with_sizes([4, 8, 4, 32 * (bits - 4), 128], 1)
    codes = _fields(low, 4, 32)
    if bits == 5:
        codes |= _fields(high, 1, 32) << 4
    # Eight scales and eight minimums of 6 bits. The last four of each lend their top two bits to
    # the bytes of the first four.
    first, last = first.unflatten(1, (2, 4)), _fields(last, 4, 4).unflatten(1, (2, 4))
    scales = torch.cat([first & 63, last | first >> 6 << 4], dim=2).mT.to(torch.int8)
    return codes, scales, _halves(factors).float() * torch.tensor([1, -1])


def _q6_k(blocks: Tensor) -> _Parts:
    low, high, scales, factor = blocks.split_with_sizes([128, 64, 16, 2], dim=1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return codes, scales.view(torch.int8), _halves(factor).float()


def _mxfp4(blocks: Tensor) -> _Parts:
    return _fields(blocks[:, 1:], 4, 16), half_of_e8m0(blocks[:, :1]), None


TYPES: dict[str, tuple[IntegerFormat, Callable[[Tensor], _Parts]]] = {
    "Q4_0": (IntegerFormat(4, 32), partial(_legacy, bits=4, planes=1)),
    "Q4_1": (IntegerFormat(4, 32, offsets=True), partial(_legacy, bits=4, planes=2)),
    "Q5_0": (IntegerFormat(5, 32), partial(_legacy, bits=5, planes=1)),
    "Q5_1": (IntegerFormat(5, 32, offsets=True), partial(_legacy, bits=5, planes=2)),
    "Q8_0": (IntegerFormat(8, 32), _q8_0),
    "Q4_K": (IntegerFormat(4, 32, torch.int8, True, 256), partial(_k_with_minimums, bits=4)),
    "Q5_K": (IntegerFormat(5, 32, torch.int8, True, 256), partial(_k_with_minimums, bits=5)),
    "Q6_K": (IntegerFormat(6, 16, torch.int8, False, 256), _q6_k),
    "MXFP4": (MXFP4, _mxfp4),
}


def decode(kind: str, stored: Tensor, inputs: int) -> IntegerRows:
    """`stored` is uint8 `[outputs, bytes]`."""
    (format, take_apart), outputs = TYPES[kind], len(stored)
    blocks = inputs // (format.superblock or format.block)
    codes, scales, factors = take_apart(stored.reshape(outputs * blocks, stored.shape[1] // blocks))
    return IntegerRows(
        codes.reshape(outputs, inputs),
        scales.reshape(outputs, inputs // format.block, format.planes),
        None if factors is None else factors.reshape(outputs, blocks, format.planes),
    )
