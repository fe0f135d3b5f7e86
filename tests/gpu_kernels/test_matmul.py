from unittest import mock

import pytest
import torch

from shardline_kernels import Format, Groups, Matrix, gpu, reference
from shardline_kernels.gpu import fp8, matmul_plans
from tests.gpu_kernels.operands import (
    assert_close,
    assert_matches,
    blank,
    exact,
    fenced,
    full,
    on_a_gpu,
    random,
    realistic,
    vast,
)
from tests.rig.matrices import pack

pytestmark = pytest.mark.triton
FP8 = torch.float8_e4m3fn


def grouped(kernels, choices, count):
    groups = Groups(torch.empty_like(choices), choices.new_empty(count + 1))
    kernels.group(choices, groups)
    return groups


def weights_of(count, outputs, inputs, dtype, block=0):
    """Weights whose matmuls are about as large as their inputs, and their scales if FP8."""
    gain = max(inputs, 1) ** -0.5
    if not block:
        return random(count, outputs, inputs, dtype=dtype) * gain, None
    scales = (0.2 + torch.rand(count, outputs, -(-inputs // block))) * gain / 64
    return (64 * torch.randn(count, outputs, inputs)).clamp(-448, 448).to(FP8), scales


def lossless(tokens, inputs, block, dtype):
    """Activations that FP8 holds exactly, but only with the right scale for each block."""
    values = (64 * torch.randn(tokens, inputs)).clamp(-448, 448).to(FP8).float()
    values[:, ::block] = 448
    scales = 2.0 ** torch.randint(-9, -6, (tokens, -(-inputs // block)))
    return (values * scales[:, torch.arange(inputs) // block]).to(dtype)


def check_grouped(x, k, weights, scales, block, out, accumulate=False, lowest_choice=0):
    count, device = len(weights), out.device
    choices = torch.randint(lowest_choice, count, (len(x) * k,), dtype=torch.int32)
    expected, oracle = exact(out), pack(reference, weights, scales, block)
    reference.grouped_linear(
        exact(x), oracle, grouped(reference, choices, count), expected, accumulate
    )
    matrix = pack(gpu, weights.to(device), scales, block)
    groups = grouped(gpu, choices.to(device), count)
    gpu.grouped_linear(fenced(x, device), matrix, groups, out, accumulate)
    assert_matches(out, expected)


@pytest.mark.parametrize(
    ("tokens", "k", "count", "outputs", "inputs"),
    [
        (5, 2, 3, 70, 150),
        (0, 2, 3, 8, 8),
        (2, 2, 2, 0, 8),
        (2, 2, 2, 8, 0),
        full(1, 2, 8, 64, 128),
        full(150, 2, 3, 65, 16),
        full(3, 8, 128, 16, 16),
        realistic(1, 2, 8, 1024, 14336),
        realistic(700, 2, 8, 3584, 1024),
        realistic(300, 8, 128, 192, 2048),
    ],
)
def test_experts_match_the_reference(tokens, k, count, outputs, inputs, dtype, device):
    x, out = random(tokens, inputs, dtype=dtype), blank(tokens * k, outputs, dtype, device)
    check_grouped(x, k, *weights_of(count, outputs, inputs, dtype), 0, out)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(4, 1100), (70, 4), realistic(32000, 64)])
def test_adapters_leave_alone_the_slots_of_no_group(outputs, inputs, out_dtype, accumulate, device):
    x, out = random(7, inputs, dtype=torch.bfloat16), random(7, outputs, dtype=out_dtype)
    weights = weights_of(2, outputs, inputs, torch.bfloat16)
    check_grouped(x, 1, *weights, 0, fenced(out, device), accumulate, lowest_choice=-1)


@pytest.mark.full
def test_one_group_of_several_leaves_the_others_alone_where_the_inputs_are_split(device):
    x, out = random(5, 1100, dtype=torch.bfloat16), random(5, 4, dtype=torch.float32)
    weights, _ = weights_of(1, 4, 1100, torch.bfloat16)
    expected, out = exact(out), fenced(out, device)
    expected[1::2] = exact(x)[1::2] @ exact(weights)[0].T
    groups = grouped(gpu, torch.tensor([0, 1, 2, 1, 0], dtype=torch.int32, device=device), 3)
    matrix = pack(gpu, weights.to(device), None, 0)
    gpu.grouped_linear(fenced(x, device), matrix, Groups(groups.order, groups.bounds[1:3]), out)
    assert_matches(out, expected)


@pytest.mark.parametrize(
    ("inputs", "block"),
    [
        (200, 200),
        (300, 128),
        (50, 7),
        full(0, 128),
        full(1100, 4096),
        full(1100, 64),
        full(300, 96),
        full(600, 512),
        full(20, 1),
        full(100, 48),
        realistic(14336, 128),
        realistic(14336, 14336),
    ],
)
def test_fp8_experts_match_their_widened_weights(inputs, block, fp8_units, device):
    x, out = lossless(3, inputs, block, torch.bfloat16), blank(6, 70, torch.bfloat16, device)
    check_grouped(x, 2, *weights_of(2, 70, inputs, FP8, block), block, out)


@pytest.mark.parametrize(
    ("inputs", "block"), [(200, 200), full(1100, 64), full(50, 7), realistic(14336, 128)]
)
def test_fp8_linear_matches_its_widened_weight(inputs, block, fp8_units, dtype, device):
    if fp8_units and device.type == "cuda" and dtype != torch.bfloat16:
        pytest.skip("the FP8 units' sums are too short for this type's tolerance")
    x, bias = lossless(3, inputs, block, dtype), random(20, dtype=dtype)
    weight, scales = weights_of(1, 20, inputs, FP8, block)
    out = blank(3, 20, dtype, device)
    expected, matrix = exact(out), pack(gpu, weight.to(device), scales, block)
    reference.linear(exact(x), pack(reference, weight, scales, block), exact(bias), expected)
    gpu.linear(fenced(x, device), matrix, bias.to(device), out)
    assert matrix.data.dtype == FP8
    assert_matches(out, expected)


@pytest.mark.parametrize("fp8_units", [True], indirect=True)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "block", "through_torch"),
    [
        (33, 48, 64, 64, True),
        (32, 48, 64, 64, False),
        full(33, 40, 64, 64, False),
        full(33, 48, 64, 32, False),
        realistic(1001, 6144, 4096, 4096, True),
    ],
)
def test_dense_fp8_goes_to_scaled_mm_where_that_takes_it_and_wins(
    tokens, outputs, inputs, block, through_torch, fp8_units, device
):
    x, bias = lossless(tokens, inputs, block, torch.bfloat16), random(outputs, dtype=torch.bfloat16)
    weight, scales = weights_of(1, outputs, inputs, FP8, block)
    out = x.new_empty(tokens, outputs, device=device)
    expected, matrix = exact(out), pack(gpu, weight.to(device), scales, block)
    reference.linear(exact(x), pack(reference, weight, scales, block), exact(bias), expected)
    with mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as scaled_mm:
        gpu.linear(fenced(x, device), matrix, bias.to(device), out)
    assert scaled_mm.called == through_torch
    assert_close(out, expected)


@pytest.mark.full
@pytest.mark.parametrize("block", [0, 64, 256, 24])
def test_the_large_tile_matches_the_reference(block, fp8_units, device, monkeypatch):
    monkeypatch.setattr(matmul_plans, "_PROCESSORS", 1)
    x = lossless(140, 130, block or 130, torch.bfloat16)
    out = blank(280, 130, torch.bfloat16, device)
    check_grouped(x, 2, *weights_of(2, 130, 130, torch.bfloat16, block), block, out)


def test_every_fp8_number_is_widened_exactly(dtype, device):
    weight = torch.arange(256, dtype=torch.uint8).view(FP8)
    weight = weight[~weight.float().isnan(), None]
    matrix = pack(gpu, weight.to(device), torch.ones(len(weight), 1), 1)
    out = blank(1, len(weight), dtype, device)
    gpu.linear(torch.ones(1, 1, dtype=dtype, device=device), matrix, None, out)
    assert torch.equal(exact(out), weight.double().T)


@pytest.mark.parametrize("fp8_units", [True], indirect=True)
def test_quantizing_keeps_four_bits_of_each_block_however_small(fp8_units, device):
    x = random(3, 300, dtype=torch.bfloat16)
    x[0, :128] *= 1e-6
    x[1] = 0
    values, scales = fp8.quantize(fenced(x, device), 128)
    scales = exact(scales).repeat_interleave(128, dim=1)[:, :300]
    error = (values.cpu().double() * scales - exact(x)).abs()
    assert (error <= exact(x).abs() / 16 + scales / 1024).all()
    assert values.cpu().double()[0, :128].abs().max() == 448


@pytest.mark.full
def test_a_weight_past_the_reach_of_32_bit_offsets_is_read(device, tmp_path):
    count = 2**31 // (64 * 2**14) + 1
    data = vast((count, 64, 2**14), torch.float16, device, tmp_path)
    weight, x = weights_of(1, 64, 2**14, torch.float16)[0][0], random(1, 2**14, dtype=torch.float16)
    matrix, out = (
        Matrix(Format(data.dtype), data, 64, 2**14, count),
        blank(1, 64, torch.float16, device),
    )
    gpu.fill(matrix, count - 1, 0, weight, None)
    bounds = torch.arange(count + 1, dtype=torch.int32, device=device) // count
    gpu.grouped_linear(x.to(device), matrix, Groups(bounds[:1], bounds), out)
    assert_matches(out, exact(x) @ exact(weight).T)


def sparse_layer(kernels, x, logits, matrix, out):
    choices = x.new_empty(len(x), 2, dtype=torch.int32)
    topk_weights = torch.empty_like(choices, dtype=torch.float32)
    results = x.new_empty(2 * len(x), matrix.outputs)
    kernels.topk_softmax(logits, True, choices, topk_weights)
    kernels.grouped_linear(x, matrix, grouped(kernels, choices.flatten(), matrix.count), results)
    kernels.combine(results, topk_weights, out)


@on_a_gpu
@pytest.mark.parametrize("block", [0, 128])
def test_a_captured_sparse_layer_replays_with_other_choices(block, device):
    weights, scales = weights_of(8, 256, 2048, torch.bfloat16, block)
    x, logits = lossless(4, 2048, 128, torch.bfloat16).to(device), torch.zeros(4, 8, device=device)
    matrix, out = pack(gpu, weights.to(device), scales, block), x.new_empty(4, 256)
    oracle, graph = pack(reference, weights, scales, block), torch.cuda.CUDAGraph()
    sparse_layer(gpu, x, logits, matrix, out)
    with torch.cuda.graph(graph):
        sparse_layer(gpu, x, logits, matrix, out)
    for _ in range(3):
        logits.copy_(torch.randn(4, 8))
        graph.replay()
        expected = exact(out)
        sparse_layer(reference, exact(x), exact(logits), oracle, expected)
        assert_close(out, expected)
