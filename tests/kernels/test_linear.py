from itertools import pairwise

import pytest
import torch

from shardline_kernels import Format, cpu, reference
from tests.kernels.tensors import (
    assert_matches,
    assert_same_bits,
    blank,
    double,
    fenced,
    int32,
    random_weights,
)
from tests.rig.matrices import pack

pytestmark = pytest.mark.usefixtures("instruction_set")
FP8 = torch.float8_e4m3fn
WIDE = [torch.float32, torch.bfloat16, torch.float16]
every_format = pytest.mark.parametrize(
    ("dtype", "block"), [*((dtype, 0) for dtype in WIDE), (FP8, 128)], ids=str
)


def product(x, weight, bias=None):
    out = blank(len(x), weight.outputs)
    cpu.linear(x, weight, bias, out)
    return out


@every_format
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (17, 3), (64, 64), (131, 77), (200, 1539), (0, 5), (37, 0)]
)
def test_linear_matches_the_reference(dtype, block, outputs, inputs):
    source = random_weights((outputs, inputs), dtype, block)
    packed, plain = pack(cpu, *source), pack(reference, *source)
    for tokens in [*range(8), 13, 49, 101]:
        for bias in [None, torch.randn(outputs)]:
            x = fenced(torch.randn(tokens, inputs))
            expected = torch.empty(tokens, outputs, dtype=torch.float64)
            reference.linear(x.double(), plain, double(bias), expected)
            assert_matches(product(x, packed, bias), expected)


@every_format
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(dtype, block):
    weight, bias = pack(cpu, *random_weights((203, 1031), dtype, block)), torch.randn(203)
    x = torch.randn(150, 1031)
    whole = product(x, weight, bias)
    for threads in [1, 2, 5]:
        cpu.set_threads(threads)
        for first, count in [(0, 1), (149, 1), (3, 2), (8, 3), (1, 4), (7, 5), (5, 16), (9, 97)]:
            part = slice(first, first + count)
            assert_same_bits(product(x[part], weight, bias), whole[part])


def widened(kernels, matrix):
    out = torch.empty(matrix.inputs, matrix.outputs)
    kernels.linear(torch.eye(matrix.inputs), matrix, None, out)
    return out.T


@every_format
def test_fill_takes_any_strides_and_keeps_the_dtype(dtype, block):
    source = torch.randn(150, 210).to(dtype)
    for weight in [source.T, source[5:70, 9:100], source[::2, ::3], source[:1].expand(20, -1)]:
        scales = torch.rand(-(-weight.shape[1] // block), len(weight)).T if block else None
        ours, theirs = (pack(kernels, weight, scales, block) for kernels in (cpu, reference))
        assert ours.data.dtype == dtype
        assert torch.equal(widened(cpu, ours), widened(reference, theirs))


@every_format
def test_fill_starts_at_any_output_and_leaves_the_rest_alone(dtype, block):
    weight, scales, _ = random_weights((203, 150), dtype, block)
    matrices = {
        k: k.new_matrix(1, 203, 150, Format(dtype, block), weight.device) for k in (cpu, reference)
    }
    parts = [slice(*ends) for ends in pairwise([0, 1, 3, 3, 16, 64, 67, 190, 203])]
    for i in torch.randperm(len(parts)):
        part = parts[i]
        for kernels, matrix in matrices.items():
            kernels.fill(matrix, 0, part.start, weight[part], scales[part] if block else None)
        assert torch.equal(*(widened(*each) for each in matrices.items()))


@pytest.mark.parametrize("block", [1, 7, 254, 10**9])
def test_every_fp8_value_widens_exactly_in_every_column_with_any_block(block):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    weight = torch.stack([codes.roll(shift) for shift in range(70)]).view(FP8)
    scales = torch.rand(70, -(-254 // block))
    expected = weight.float() * scales[:, torch.arange(254) // block]
    assert torch.equal(widened(cpu, pack(cpu, weight, scales, block)), expected)


def test_an_fp8_nan_spoils_its_own_output_and_no_other():
    weight, scales, block = random_weights((70, 40), FP8, 16)
    weight.view(torch.uint8)[[1, 66], [39, 0]] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8)
    out = product(torch.randn(1, 40), pack(cpu, weight, scales, block))
    assert out[0].isnan().nonzero().flatten().tolist() == [1, 66]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_embed_scales_its_own_ids_and_zeroes_the_rest(dtype):
    table = torch.randn(50257, 7).to(dtype)
    ids = int32([-1, 0, 99, *range(100, 170), 50356, 50357, 2**31 - 1])
    out, expected = blank(len(ids), 7), torch.empty(len(ids), 7, dtype=torch.float64)
    cpu.embed(ids, pack(cpu, table), 100, out, 0.25)
    reference.embed(ids, pack(reference, table), 100, expected, 0.25)
    assert_matches(out, expected, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_widens_exactly(dtype):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    out = torch.empty(256, 256)
    cpu.embed(int32(range(256)), pack(cpu, table), 0, out)
    torch.testing.assert_close(out, table.float(), rtol=0, atol=0, equal_nan=True)
