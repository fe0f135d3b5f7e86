import pytest
import torch

from shardline_kernels import Format, gpu, reference
from tests.gpu_kernels.operands import (
    assert_matches,
    blank,
    exact,
    fenced,
    full,
    moved,
    random,
    realistic,
)
from tests.rig.matrices import pack

pytestmark = pytest.mark.triton
SIZES = [(3, 77), (2, 1040), (0, 16), (2, 0), full(1, 1), full(2, 4096), realistic(300, 14336)]


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("updated", [True, False])
@pytest.mark.parametrize(("tokens", "width"), SIZES)
def test_norms_match_the_reference(op, updated, tokens, width, dtype, device):
    residual = fenced(random(tokens, width, dtype=dtype) + 2, device)
    update = fenced(random(tokens, width, dtype=dtype), device) if updated else None
    vectors = [random(width, dtype=dtype).to(device) for _ in range(1 + (op == "layer_norm"))]
    summed = exact((exact(residual) + exact(update)).to(dtype) if updated else residual)
    out, expected = blank(tokens, width, dtype, device), torch.empty_like(summed)

    getattr(reference, op)(summed, None, *map(exact, vectors), 1e-3, expected)
    getattr(gpu, op)(residual, update, *vectors, 1e-3, out)
    assert_matches(residual, summed)
    assert_matches(out, expected)


def test_rms_norm_keeps_every_bit_of_a_float32_weight(device):
    """In bfloat16 this weight is 1, and 1.5 times it would round down."""
    residual = torch.tensor([[3.0, 3, 3, 3, 0, 0, 0, 0, 0]], dtype=torch.bfloat16, device=device)
    out = torch.empty_like(residual)
    gpu.rms_norm(residual, None, torch.full((9,), 1.0035, device=device), 0, out)
    assert out[0, 0] == 1.5 + 2**-7


def test_layer_norm_may_overwrite_the_residual(dtype, device):
    residual, update = (fenced(random(3, 77, dtype=dtype), device) for _ in range(2))
    vectors = [random(77, dtype=dtype).to(device) for _ in range(2)]
    expected = exact((exact(residual) + exact(update)).to(dtype))
    reference.layer_norm(expected, None, *map(exact, vectors), 1e-3, expected)
    gpu.layer_norm(residual, update, *vectors, 1e-3, residual)
    assert_matches(residual, expected)


@pytest.mark.parametrize(
    ("tokens", "heads", "head_size"), [(3, 5, 20), (2, 9, 128), (0, 2, 16), (2, 0, 16)]
)
def test_norm_heads_matches_the_reference(tokens, heads, head_size, dtype, device):
    x = fenced(random(tokens, heads * head_size, dtype=dtype), device)
    weight, expected = random(head_size, dtype=dtype), exact(x)
    reference.norm_heads(expected, exact(weight), 1e-3)
    gpu.norm_heads(x, weight.to(device), 1e-3)
    assert_matches(x, expected)


@pytest.mark.parametrize(("tokens", "width"), SIZES)
def test_add_and_soft_cap_match_the_reference(tokens, width, device):
    x, update = (fenced(torch.randn(tokens, width) ** 3 * 20, device) for _ in range(2))
    expected = exact(x + update)
    reference.soft_cap(expected, 30)
    gpu.add(x, update)
    gpu.soft_cap(x, 30)
    assert_matches(x, expected)


def test_a_norm_squares_in_float32(device):
    residual = torch.full((1, 64), 6e4, dtype=torch.float16, device=device)
    out = torch.empty_like(residual)
    gpu.rms_norm(residual, None, residual.new_ones(64), 1e-5, out)
    assert (out == 1).all()


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("tokens", "width"), SIZES)
def test_activations_match_the_reference(kind, gated, tokens, width, dtype, device):
    fused = 3 * random(tokens, 2 * width, dtype=dtype)
    fused[:, : width // 8] *= 100
    x, up = fenced(fused, device).split([width, width], dim=1)
    up = up if gated else None
    out, expected = blank(tokens, width, dtype, device), exact(x)
    reference.activate(kind, exact(x), exact(up), expected)
    gpu.activate(kind, x, up, out)
    assert_matches(out, expected)


@pytest.mark.parametrize("entries", [0, 9])
@pytest.mark.parametrize(("tokens", "width"), SIZES)
def test_embed_gives_zeros_for_the_ids_of_other_ranks(entries, tokens, width, dtype, device):
    table = random(entries, width, dtype=dtype)
    ids = torch.tensor([13, 14, 4, 5, 0] * 60, dtype=torch.int32)[:tokens]
    out, expected = blank(tokens, width, dtype, device), torch.empty(tokens, width).double()
    reference.embed(ids, pack(reference, table), 5, expected, 0.7)
    gpu.embed(ids.to(device), pack(gpu, table.to(device)), 5, out, 0.7)
    assert_matches(out, expected)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 64, 48), (5, 33, 71), (0, 8, 8), (3, 0, 8), (3, 8, 0), realistic(64, 1024, 16032)],
)
def test_linear_matches_the_reference(logits, biased, tokens, inputs, outputs, dtype, device):
    """Logits are held to float32's tolerance, which a matmul rounded to 16 bits would miss."""
    x = fenced(random(tokens, inputs, dtype=dtype), device)
    weight = random(inputs, outputs, dtype=dtype).T / max(inputs, 1) ** 0.5
    bias = random(outputs, dtype=dtype) if biased else None
    out = blank(tokens, outputs, torch.float32 if logits else dtype, device)
    expected = exact(out)
    reference.linear(exact(x), pack(reference, weight), exact(bias), expected)
    gpu.linear(x, pack(gpu, weight.to(device)), moved(bias, device), out)
    assert_matches(out, expected)


def test_a_matrix_is_zero_but_for_the_rows_filled_from_views_of_any_stride(device):
    source, matrix = torch.randn(9, 7), gpu.new_matrix(2, 6, 4, Format(torch.float32), device)
    gpu.fill(matrix, 1, 2, source.T[1::2, 1::2], None)
    expected = torch.zeros(2, 6, 4)
    expected[1, 2:5] = source.T[1::2, 1::2]
    assert torch.equal(matrix.data.cpu(), expected)


@pytest.mark.parametrize("kernels", [gpu, reference])
def test_a_new_cache_has_the_given_dtype_and_device(kernels):
    cache = kernels.new_cache(5, 16, 3, 80, torch.bfloat16, torch.device("meta"))
    assert (cache.is_meta, cache.dtype, cache.numel()) == (True, torch.bfloat16, 2 * 5 * 16 * 240)
