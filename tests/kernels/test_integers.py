"""Matmuls that round their activations: to int8 with integer weights, or to bfloat16 with any."""

import gguf
import pytest
import torch

from shardline_kernels import Format, Groups, IntegerFormat, cpu, reference
from shardline_kernels.integers import dequantize
from tests.kernels.tensors import assert_matches, assert_same_bits, blank, fenced, int32
from tests.rig.integers import FORMATS, RandomIntegers

pytestmark = pytest.mark.usefixtures("dot_products")
ARITHMETIC = [torch.int8, torch.float32, torch.bfloat16]
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def product(x, weight, bias=None):
    out = blank(len(x), weight.outputs)
    cpu.linear(x, weight, bias, out)
    return out


def rounded(x, arithmetic, weights, index=0):
    """What the activations stand for, in float64."""
    if arithmetic != torch.int8:
        return x.to(arithmetic).double()
    format, inputs = weights.format, x.shape[1]
    sources = weights.rows[index].sources
    sources = torch.arange(format.columns(inputs)).clamp(max=inputs) if sources is None else sources
    padded = torch.cat([x, torch.zeros(len(x), 1)], dim=1)
    span = 16 if format.block % 32 or format.bits == 6 else 32
    spans = padded[:, sources.long()].unflatten(1, (len(sources) // span, span))
    peaks = spans.abs().amax(2, keepdim=True).clamp(min=1e-30)
    levels = (spans * (torch.tensor(127.0) / peaks)).round()
    padded[:, sources.long()] = (levels * (peaks / 127)).flatten(1)
    return padded[:, :inputs].double()


@every_format
@pytest.mark.parametrize("arithmetic", ARITHMETIC, ids=str)
def test_linear_matches_float64(format, arithmetic):
    for outputs, inputs in [(1, 1), (131, 77), (70, 544), (0, 32), (37, 0)]:
        weights = RandomIntegers(format, outputs, inputs)
        matrix = weights.pack(cpu, arithmetic)
        for tokens in [*range(8), 49]:
            x, bias = fenced(torch.randn(tokens, inputs)), torch.randn(outputs)
            expected = rounded(x, arithmetic, weights) @ weights.values[0].T + bias
            assert_matches(product(x, matrix, bias), expected, 2e-5)


@every_format
def test_the_largest_sums_do_not_overflow(format):
    for code in 0, 7, 8, (1 << format.bits) - 1:
        weights = RandomIntegers(format, 20, 64, codes=code)
        for signs in [1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1]:
            for tokens in 1, 2:
                x = torch.tensor(signs).float().repeat(tokens, 16)
                out = product(x, weights.pack(cpu, torch.int8))
                assert_matches(out, x.double() @ weights.values[0].T, 2e-5)


@every_format
@pytest.mark.parametrize("arithmetic", ARITHMETIC[:2], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(format, arithmetic):
    weight, x = RandomIntegers(format, 203, 1056).pack(cpu, arithmetic), torch.randn(150, 1056)
    whole = product(x, weight)
    for threads in [1, 3]:
        cpu.set_threads(threads)
        for first, count in [(0, 1), (149, 1), (3, 2), (8, 3), (1, 4), (7, 5), (5, 7), (9, 97)]:
            part = slice(first, first + count)
            assert_same_bits(product(x[part], weight), whole[part])


@every_format
@pytest.mark.parametrize("arithmetic", ARITHMETIC[:2], ids=str)
def test_each_slot_takes_its_own_experts_weight(format, arithmetic):
    weights, x = RandomIntegers(format, 40, 96, count=4), torch.randn(9, 96)
    choices = int32([0, 3] * 7 + [0, 1, -1, 0])
    groups, out = Groups(int32([0] * 18), int32([0] * 5)), fenced(torch.ones(18, 40))
    cpu.group(choices, groups)
    cpu.grouped_linear(x, weights.pack(cpu, arithmetic), groups, out, accumulate=True)
    expected = torch.ones(18, 40, dtype=torch.float64)
    for slot, choice in enumerate(choices.tolist()):
        if choice >= 0:
            expected[slot] += (
                weights.values[choice] @ rounded(x, arithmetic, weights, choice)[slot // 2]
            )
    assert_matches(out, expected, 2e-5)


@every_format
@pytest.mark.parametrize("kernels", [cpu, reference], ids=["cpu", "reference"])
def test_every_weight_keeps_its_value(format, kernels):
    weights, out = RandomIntegers(format, 70, 300), blank(72, 300)
    if format.gathered:
        kernels.linear(torch.eye(300), weights.pack(kernels), None, found := torch.empty(300, 70))
        out[1:-1], out[[0, -1]] = 2 * found.T, 0
    else:
        kernels.embed(int32(range(4, 76)), weights.pack(kernels), 5, out, 2)
    assert_matches(out, 2 * torch.nn.functional.pad(weights.values[0], (0, 0, 1, 1)), 1e-7)


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_token_and_no_other(spoiler):
    x = torch.randn(3, 64)
    x[0], x[1, 37] = 0, spoiler
    out = product(x, RandomIntegers(FORMATS["4"], 20, 64).pack(cpu, torch.int8))
    assert out.isfinite().sum(1).tolist() == [20, 0, 20]
    assert not out[0].any()


@pytest.mark.parametrize("kernels", [cpu, reference], ids=["cpu", "reference"])
@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_0"), (8, "Q8_0")])
def test_quantizing_is_at_least_as_close_as_llama_cpps(kernels, bits, kind):
    rows, kind = torch.randn(50, 256) * torch.rand(50, 1), gguf.GGMLQuantizationType[kind]
    rows[3] = 0
    ours = dequantize(IntegerFormat(bits, 32), kernels.quantize(rows, bits), 256)
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(rows.numpy(), kind), kind))
    assert (ours - rows).norm() < 1.02 * (theirs - rows).norm()
    assert not ours[3].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(131, 77), (200, 578), (9, 2), (5, 0)])
def test_bfloat16_arithmetic_rounds_the_activations_and_nothing_else(dtype, outputs, inputs):
    values = (torch.randn(2, inputs, outputs) / max(inputs, 1) ** 0.5).to(dtype).mT
    one, two = (
        cpu.new_matrix(count, outputs, inputs, Format(dtype), values.device, torch.bfloat16)
        for count in (1, 2)
    )
    for matrix, index in (one, 0), (two, 0), (two, 1):
        cpu.fill(matrix, index, 0, values[index], None)
    x = fenced(torch.randn(20, inputs))
    whole, expected = product(x, one), x.bfloat16().double() @ values.double().mT
    assert_matches(whole, expected[0])
    for count in range(1, 8):
        assert_same_bits(product(x[count : 2 * count], one), whole[count : 2 * count])

    cpu.grouped_linear(
        x, two, Groups(int32(range(20)), int32([0, 7, 20])), out := blank(20, outputs)
    )
    assert_matches(out, torch.cat([expected[0, :7], expected[1, 7:]]))
    cpu.embed(int32(range(outputs)), one, 0, out := blank(outputs, inputs))
    assert_matches(out, values[0].double(), 0)
