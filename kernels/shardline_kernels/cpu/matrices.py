"""The ops of `Kernels` that make or read weights. csrc/panels.h and integer_panels.h have the
layouts."""

import torch
from torch import Tensor

from shardline_kernels.cpu import _native, memory, operands
from shardline_kernels.cpu.operands import DTYPES, array, divides, refuse, rows, shape, strided
from shardline_kernels.integers import CHUNK, IntegerFormat, IntegerMatrix, IntegerRows
from shardline_kernels.interface import Format, Groups, Matrix, Weight

_PAIRS = len(DTYPES)  # Dtype::kBfloat16Pairs
_FLOAT_ARITHMETIC = torch.float32, torch.bfloat16
_weights = memory.HugePages()


def new_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: Format,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> Matrix:
    _check_format(format, arithmetic)
    data = _weights.allocate(*_stored(count, outputs, inputs, format, arithmetic))
    scales = _weights.allocate(_panels(count, outputs, format.blocks(inputs)), torch.float32)
    return Matrix(
        format, data, outputs, inputs, count, scales if format.block else None, arithmetic
    )


def fill(
    matrix: Matrix, index: int, first_output: int, rows: Tensor, scales: Tensor | None
) -> None:
    outputs = _check_place(matrix, index, first_output, rows)
    if (scales is None) != (matrix.scales is None):
        raise ValueError("scales must be given for FP8, and only for FP8")
    source = strided("rows", rows, outputs, matrix.inputs, matrix.format.dtype)
    if matrix.data.dtype != rows.dtype:  # It has pairs.
        rows = rows.clone(memory_format=torch.contiguous_format)
        source = rows.data_ptr(), matrix.inputs // 2, 1
    scales = None if scales is None else scales.float()
    factors = strided("scales", scales, outputs, matrix.format.blocks(matrix.inputs))
    _native.fill(_operand(matrix), index, first_output, outputs, source, factors)


def new_integer_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: IntegerFormat,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> IntegerMatrix:
    parts = _integer_parts(count, outputs, inputs, format, arithmetic)
    codes, scales, superscales, sources = (_weights.allocate(*part) for part in parts)
    return IntegerMatrix(
        format, outputs, inputs, count, codes, scales, superscales, sources, arithmetic
    )


def fill_integers(matrix: IntegerMatrix, index: int, first_output: int, rows: IntegerRows) -> None:
    codes, columns = rows.codes.contiguous(), matrix.format.columns(matrix.inputs)
    outputs = _check_place(matrix, index, first_output, codes)
    table = operands.rows("codes", codes, outputs, columns, torch.uint8)
    _native.fill_integers(_operand(matrix), index, first_output, table)
    places, width = torch.arange(first_output, first_output + outputs), _native.panel_width()
    for target, given in (matrix.scales, rows.scales), (matrix.superscales, rows.superscales):
        if given is not None:
            target[index].mT[places // width, places % width] = given.flatten(1)
    if rows.sources is not None:
        matrix.sources[index] = rows.sources


def quantize(rows: Tensor, bits: int) -> IntegerRows:
    outputs, columns = shape("rows", rows)
    if bits not in (4, 8) or columns % CHUNK:
        raise ValueError(f"cannot quantize {columns} columns to {bits} bits")
    codes = torch.empty(outputs, columns, dtype=torch.uint8)
    scales = torch.empty(outputs, columns // CHUNK, 1, dtype=torch.float16)
    source = operands.rows("rows", rows, outputs, columns)
    _native.quantize(source, bits, codes.data_ptr(), scales.data_ptr())
    return IntegerRows(codes, scales)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    tokens, _ = shape("x", x)
    _native.linear(
        rows("x", x, tokens, weight.inputs),
        _one_weight(weight),
        array("bias", bias, weight.outputs),
        rows("out", out, tokens, weight.outputs),
    )


def grouped_linear(
    x: Tensor, weights: Weight, groups: Groups, out: Tensor, accumulate: bool = False
) -> None:
    (tokens, _), (slots, _) = shape("x", x), shape("out", out)
    if not divides(tokens, slots):
        raise ValueError(f"out has {slots} slots, which {tokens} tokens cannot share evenly")
    _native.grouped_linear(
        rows("x", x, tokens, weights.inputs),
        _operand(weights),
        operands.groups(groups, slots, weights.count),
        rows("out", out, slots, weights.outputs),
        accumulate,
    )


def embed(ids: Tensor, table: Weight, first_id: int, out: Tensor, scale: float = 1) -> None:
    if table.format.gathered if isinstance(table, IntegerMatrix) else table.format.block:
        raise ValueError("a table of embeddings cannot be FP8, or gathered")
    tokens, _ = shape("out", out)
    _native.embed(
        array("ids", ids, tokens, dtype=torch.int32),
        _one_weight(table),
        first_id,
        rows("out", out, tokens, table.inputs),
        scale,
    )


_Part = tuple[tuple[int, ...], torch.dtype]


def _panels(count: int, outputs: int, depth: int) -> tuple[int, int, int, int]:
    """`depth` is how many numbers an output has."""
    width = _native.panel_width()
    return count, -(-outputs // width), depth, width


def _stored(
    count: int, outputs: int, inputs: int, format: Format, arithmetic: torch.dtype
) -> _Part:
    in_bfloat16 = format.dtype == arithmetic == torch.bfloat16
    if in_bfloat16 and inputs % 2 == 0 and _native.multiplies_pairs():
        return _panels(count, outputs, inputs // 2), torch.int32
    return _panels(count, outputs, inputs), format.dtype


def _integer_parts(
    count: int, outputs: int, inputs: int, format: IntegerFormat, arithmetic: torch.dtype
) -> list[_Part]:
    if not (
        format.bits in ((4,) if format.e2m1 else (4, 5, 6, 8))
        and format.block > 0 == format.block % 16 == format.superblock % format.block
        and format.superblock >= 0 == format.gathered % CHUNK
        and format.scale_dtype in (torch.float16, torch.float32, torch.int8)
        and not (format.e2m1 and format.offsets)
        and arithmetic in (*_FLOAT_ARITHMETIC, torch.int8)
    ):
        raise ValueError(f"a weight cannot be {format} with {arithmetic} arithmetic")
    return [
        (_panels(count, outputs, format.columns(inputs) // CHUNK * format.bits), torch.int32),
        (_panels(count, outputs, format.blocks(inputs) * format.planes), format.scale_dtype),
        (_panels(count, outputs, format.superblocks(inputs) * format.planes), torch.float32),
        ((count, format.gathered), torch.int32),
    ]


def _check_format(format: Format, arithmetic: torch.dtype) -> None:
    dtype, block, floats = format.dtype, format.block, list(DTYPES[:-1])
    if dtype not in floats:
        raise ValueError(f"a weight cannot be {dtype}; choose from {floats}")
    if block < 0 or (block > 0) != (dtype is torch.float8_e4m3fn):
        raise ValueError(f"block must be positive for FP8 and else 0; it is {block} for {dtype}")
    if arithmetic not in _FLOAT_ARITHMETIC:
        raise ValueError(f"a weight of {dtype} cannot have {arithmetic} arithmetic")


def _check_place(matrix: Weight, index: int, first_output: int, rows: Tensor) -> int:
    outputs, _ = shape("rows", rows)
    if not (0 <= index < matrix.count and 0 <= first_output <= matrix.outputs - outputs):
        raise IndexError(
            f"outputs {first_output} to {first_output + outputs} of weight {index} are outside "
            f"the matrix, which holds {matrix.count} of {matrix.outputs} outputs"
        )
    return outputs


def _address(x: Tensor | None, part: _Part) -> int:
    if x is None or not ((x.shape, x.dtype) == part and x.is_cpu and x.is_contiguous()):
        made = f"made by new_matrix for {_native.instruction_set()}"
        refuse("weight", torch.empty(0) if x is None else x, made)
    return x.data_ptr() if x.numel() else 0


def _operand(weight: Weight) -> tuple[int, ...]:
    sizes = weight.count, weight.outputs, weight.inputs
    if isinstance(weight, Matrix):
        _check_format(weight.format, weight.arithmetic)
        (*_, depth, _), dtype = stored = _stored(*sizes, weight.format, weight.arithmetic)
        block, scales = weight.format.block, _panels(*sizes[:2], weight.format.blocks(sizes[2]))
        return (
            _address(weight.data, stored),
            _PAIRS if dtype == torch.int32 else DTYPES.index(dtype),
            weight.outputs,
            depth,
            _address(weight.scales, (scales, torch.float32)) if block else 0,
            block,
            DTYPES.index(weight.arithmetic),
        )
    format, tensors = (
        weight.format,
        (weight.codes, weight.scales, weight.superscales, weight.sources),
    )
    parts = _integer_parts(*sizes, format, weight.arithmetic)
    codes, factors, superscales, sources = map(_address, tensors, parts)
    return (
        *(codes, format.bits, format.e2m1, weight.outputs, format.columns(weight.inputs)),
        *(factors, DTYPES.index(format.scale_dtype), format.planes, format.block),
        *(superscales, format.superblock, sources, DTYPES.index(weight.arithmetic)),
    )


def _one_weight(weight: Weight) -> tuple[int, ...]:
    if weight.count != 1:
        raise ValueError(f"weight must be a matrix of one weight, not of {weight.count}")
    return _operand(weight)
