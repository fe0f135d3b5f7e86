"""Integer weights on a GPU: their layout, and how a kernel turns a tile of them into floats.

    codes        [count, outputs, bytes]: a row's low nibbles, then any bits above those
    scales       [count, planes, blocks, outputs], and superscales likewise

Eight-bit codes are a byte each. Narrower fields fill a byte from its lowest bits up.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.integers import IntegerFormat, IntegerMatrix, IntegerRows

_ALIGNMENT = 16  # of a row, so that it is read in the widest loads


def new_integer_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: IntegerFormat,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> IntegerMatrix:
    def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, *shape, dtype=dtype, device=device)

    size = format.columns(inputs) * format.bits // 8
    codes = zeros(outputs, size + -size % _ALIGNMENT, dtype=torch.uint8)
    scales = zeros(format.planes, format.blocks(inputs), outputs, dtype=format.scale_dtype)
    superscales = zeros(format.planes, format.superblocks(inputs), outputs, dtype=torch.float32)
    sources = zeros(format.gathered, dtype=torch.int32)
    return IntegerMatrix(format, outputs, inputs, count, codes, scales, superscales, sources)


def fill_integers(matrix: IntegerMatrix, index: int, first_output: int, rows: IntegerRows) -> None:
    outputs, bits = slice(first_output, first_output + len(rows.codes)), matrix.format.bits
    codes = rows.codes.to(matrix.codes.device)
    if bits < 8:
        high = [_pack(codes >> 4, bits - 4)] if bits > 4 else []
        codes = torch.cat([_pack(codes & 0xF, 4), *high], dim=1)
    matrix.codes[index, outputs, : codes.shape[1]].copy_(codes)
    for target, given in (matrix.scales, rows.scales), (matrix.superscales, rows.superscales):
        if given is not None:
            target[index, :, :, outputs].copy_(given.permute(2, 1, 0))
    if rows.sources is not None:
        matrix.sources[index].copy_(rows.sources)


def _pack(fields: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    by_byte = fields.unflatten(1, (fields.shape[1] // len(shifts), len(shifts)))
    return torch.sum(by_byte << shifts, 2, dtype=torch.uint8)


def described(matrix: IntegerMatrix, depth: int) -> dict[str, Any]:
    """The arguments by which a kernel passes a matrix on to `dequantize`."""
    format = matrix.format
    return {
        "codes": matrix.codes,
        "scales": matrix.scales,
        "superscales": matrix.superscales if format.superblock else None,
        "OUTPUTS": matrix.outputs,
        "COLUMNS": format.columns(matrix.inputs),
        "BITS": format.bits,
        "KIND": "offsets" if format.offsets else "e2m1" if format.e2m1 else "centred",
        "BLOCK": format.block,
        "SUPERBLOCK": format.superblock,
        "DEPTH": depth,
        "SPAN": math.gcd(depth, format.block),
    }


@triton.jit
def dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    superscales: tl.tensor,
    index: tl.tensor,
    outputs: tl.tensor,
    has_output: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """`DEPTH` columns from `first`, of a column of `outputs`, in float32. Past the end, zeros."""
    height: tl.constexpr = outputs.shape[0]
    rows = codes + (index * OUTPUTS + outputs) * ((COLUMNS * BITS // 8 + 15) // 16 * 16)
    levels = _fields(rows, has_output, first, 8 if BITS == 8 else 4, COLUMNS, DEPTH)
    if BITS == 5 or BITS == 6:
        levels |= _fields(rows + COLUMNS // 2, has_output, first, BITS - 4, COLUMNS, DEPTH) << 4
    if KIND == "e2m1":
        sizes = (0x68643210 >> (levels & 7) * 4 & 0xF) << ((levels & 7) == 7).to(tl.int32)
        levels = tl.where(levels < 8, 16 + sizes, 16 - sizes)
    zero: tl.constexpr = 0 if KIND == "offsets" else 16 if KIND == "e2m1" else 1 << BITS - 1
    # The bits of 2^23 plus the level: the chip's own conversion is eight times slower.
    values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)
    values = tl.reshape(values, [height, DEPTH // SPAN, SPAN])

    columns = first + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]
    inside = has_output & ((columns < COLUMNS) | (COLUMNS % DEPTH == 0))
    planes: tl.constexpr = 2 if KIND == "offsets" else 1
    for plane in tl.static_range(planes):
        place = index * planes + plane
        each = _scales(scales, place, outputs, columns, inside, OUTPUTS, COLUMNS, BLOCK)
        if superscales is not None:
            each *= _scales(
                superscales, place, outputs, columns, inside, OUTPUTS, COLUMNS, SUPERBLOCK
            )
        values = values * each[:, :, None] if plane == 0 else values + each[:, :, None]
    return tl.reshape(values, [height, DEPTH])


@triton.jit
def _fields(
    rows: tl.tensor,
    has_output: tl.tensor,
    first: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    each: tl.constexpr = 8 // BITS
    places = tl.multiple_of(first // each, DEPTH // each) + tl.arange(0, DEPTH // each)[None, :]
    inside = has_output & ((places < COLUMNS // each) | (COLUMNS % DEPTH == 0))
    packed = tl.load(rows + places, inside, other=0).to(tl.int32)
    fields = packed[:, :, None] >> (BITS * tl.arange(0, each))[None, None, :] & (1 << BITS) - 1
    return tl.reshape(fields, [rows.shape[0], DEPTH])


@triton.jit
def _scales(
    scales: tl.tensor,
    place: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    blocks = place * ((COLUMNS + BLOCK - 1) // BLOCK) + columns // BLOCK
    return tl.load(scales + blocks * OUTPUTS + outputs, inside, other=0).to(tl.float32)
