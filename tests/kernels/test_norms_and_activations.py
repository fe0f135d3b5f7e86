from typing import get_args

import pytest
import torch

from shardline_kernels import Activation, cpu, reference
from tests.kernels.tensors import assert_matches, assert_same_bits, blank, double, fenced

pytestmark = pytest.mark.usefixtures("instruction_set")
SHAPES = [(1, 1), (3, 7), (2, 64), (40, 577), (0, 8), (2, 0)]


@pytest.mark.parametrize(("norm", "vectors"), [("rms_norm", 1), ("layer_norm", 2)])
@pytest.mark.parametrize("updated", [False, True])
def test_norms_match_the_reference(norm, vectors, updated):
    for shape in SHAPES:
        residual, out = fenced(3 * torch.randn(shape) + 5), blank(*shape)
        update = fenced(torch.randn(shape)) if updated else None
        learned = torch.randn(vectors, shape[1])
        summed, expected = residual.double(), out.double()
        getattr(reference, norm)(summed, double(update), *learned.double(), 1e-5, expected)
        getattr(cpu, norm)(residual, update, *learned, 1e-5, out)
        assert_matches(residual, summed)
        assert_matches(out, expected)


@pytest.mark.parametrize("kind", get_args(Activation))
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_the_reference(kind, gated):
    extremes = torch.tensor([[0, 1e-30, 20, 87, 89, 200, 1e10, 1e30]])
    for values in [*(4 * torch.randn(shape) for shape in SHAPES), extremes, -extremes]:
        x, out = fenced(values), blank(*values.shape)
        up = fenced(torch.randn(values.shape)) if gated else None
        expected = out.double()
        reference.activate(kind, x.double(), double(up), expected)
        cpu.activate(kind, x, up, out)
        assert_matches(out, expected, tolerance=2e-6)


@pytest.mark.parametrize("kind", get_args(Activation))
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(kind):
    weight, bias = torch.randn(2, 301)

    def chain(x):
        x, y = fenced(x), blank(*x.shape)
        cpu.rms_norm(x, None, weight, 1e-5, y)
        cpu.activate(kind, y, x, y)
        cpu.layer_norm(x, y, weight, bias, 1e-5, y)
        return y

    x = torch.randn(100, 301)
    whole = chain(x)
    for threads, part in [(1, slice(0, 100)), (2, slice(41, 42)), (3, slice(3, 90))]:
        cpu.set_threads(threads)
        assert_same_bits(chain(x[part]), whole[part])
