import pytest
import torch

from shardline_kernels import gpu, reference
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
    reference.embed(ids, reference.pack(table), 5, expected)
    gpu.embed(ids.to(device), gpu.pack(table.to(device)), 5, out)
    assert_matches(out, expected)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(1, 64, 48), (5, 33, 71), (0, 8, 8), (3, 0, 8), (3, 8, 0), realistic(64, 1024, 16032)],
)
def test_linear_matches_the_reference(logits, biased, tokens, inputs, outputs, dtype, device):
    """Logits are held to float32's tolerance, which a product rounded to 16 bits would miss."""
    x = fenced(random(tokens, inputs, dtype=dtype), device)
    weight = random(inputs, outputs, dtype=dtype).T / max(inputs, 1) ** 0.5
    bias = random(outputs, dtype=dtype) if biased else None
    out = blank(tokens, outputs, torch.float32 if logits else dtype, device)
    expected = exact(out)
    reference.linear(exact(x), reference.pack(weight), exact(bias), expected)
    gpu.linear(x, gpu.pack(weight.to(device)), moved(bias, device), out)
    assert_matches(out, expected)


def test_pack_copies_a_slice_but_not_a_whole_weight(device):
    weight = torch.randn(8, 8).to(device)
    assert gpu.pack(weight).data is weight
    assert gpu.pack(weight[1:3]).data.untyped_storage().nbytes() == weight[1:3].nbytes


@pytest.mark.parametrize("kernels", [gpu, reference])
def test_a_new_cache_has_the_given_dtype_and_device(kernels):
    cache = kernels.new_cache(5, 16, 3, 80, torch.bfloat16, torch.device("meta"))
    assert (cache.is_meta, cache.dtype, cache.numel()) == (True, torch.bfloat16, 2 * 5 * 16 * 240)
