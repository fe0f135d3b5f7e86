"""The bound of `make gpu-check` passes right kernels in bfloat16, and fails subtly wrong ones."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu_check.families import CASES, measure
from benchmarks.gpu_check.modes import GPU
from shardline_kernels import Matrix, gpu, reference
from shardline_kernels.gpu import fp8
from shardline_shard.devices.interpreter import InterpreterDevice
from shardline_shard.precision import uniform

FP8 = torch.float8_e4m3fn


def truncated(x):
    """To FP8 by dropping bits, as if a conversion had the wrong rounding mode."""
    return (x.float().view(torch.int32) & -(1 << 20)).view(torch.float32).to(FP8)


def with_fp8_units(matmul, narrow=lambda x: x.to(FP8), reach=448):
    """The reference, with activations rounded as a GPU's FP8 units need them."""

    def quantized(x, weights, *rest, **options):
        if isinstance(weights, Matrix) and weights.format.block:
            parts = x.float().split(weights.format.block, dim=1)
            scales = [part.abs().amax(1, keepdim=True).clamp(min=1e-20) / reach for part in parts]
            pairs = zip(parts, scales, strict=True)
            x = torch.cat([narrow((p / s).clamp(-448, 448)).float() * s for p, s in pairs], 1)
            x = x.bfloat16()
        matmul(x, weights, *rest, **options)

    return quantized


RIGHT = vars(reference) | {
    "linear": with_fp8_units(reference.linear),
    "grouped_linear": with_fp8_units(reference.grouped_linear),
}


def scores_scaled_by(factor):
    def paged_attention(q, cache, batch, scale, out, **options):
        reference.paged_attention(q, cache, batch, factor * scale, out, **options)

    return {"paged_attention": paged_attention}


def window_one_too_wide(q, cache, batch, scale, out, window, **options):
    reference.paged_attention(q, cache, batch, scale, out, window=window + 1, **options)


def blind_to_the_newest_key(where):
    def paged_attention(q, cache, batch, scale, out, **options):
        positions = (batch.positions - where(batch).int()).clamp(min=0)
        reference.paged_attention(
            q, cache, replace(batch, positions=positions), scale, out, **options
        )

    return {"paged_attention": paged_attention}


def norm_over_one_too_few(residual, update, weight, eps, out):
    reference.rms_norm(residual, update, weight, eps, out)
    out *= (1 - 1 / len(weight)) ** 0.5


def fp8_tail_dropped(x, weight, bias, out):
    if weight.format.block:
        x = x.clone()
        x[:, -1] = 0
    RIGHT["linear"](x, weight, bias, out)


def last_scale_from_its_neighbour(x, weights, groups, out):
    scales = weights.scales.clone()
    scales[..., -1] = scales[..., -2]
    RIGHT["grouped_linear"](x, replace(weights, scales=scales), groups, out)


def shares_not_normalized(logits, normalize, choices, shares):
    reference.topk_softmax(logits, False, choices, shares)


def cache_truncated(q, k, v, rope, batch, cache, kv_scales):
    wide = cache.bfloat16()
    reference.rotate_and_cache(q, k, v, rope, batch, wide)
    cache.copy_(truncated(wide))


def second_best(logits, *rest):
    reference.sample(logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf), *rest)


FAULTS = {
    "scores 5% too large": ("llama", scores_scaled_by(1.05)),
    "a window one too wide": ("mistral", {"paged_attention": window_one_too_wide}),
    "a decode misses its own key": (
        "llama",
        blind_to_the_newest_key(lambda batch: torch.tensor(batch.decode_only)),
    ),
    "a page's first key is late": (
        "llama",
        blind_to_the_newest_key(lambda batch: batch.positions == 16),
    ),
    "a norm divides by n - 1": ("llama", {"rms_norm": norm_over_one_too_few}),
    "greedy takes the second best": ("llama", {"sample": second_best}),
    "shares are not normalized": ("mixtral fp8, static", {"topk_softmax": shares_not_normalized}),
    "FP8 drops the last input": ("llama fp8, channels", {"linear": fp8_tail_dropped}),
    "FP8 activations are truncated": (
        "llama fp8, channels",
        {"linear": with_fp8_units(reference.linear, narrow=truncated)},
    ),
    "FP8 activations saturate": (
        "llama fp8, channels",
        {"linear": with_fp8_units(reference.linear, reach=2 * 448)},
    ),
    "an FP8 block has the wrong scale": (
        "qwen3 moe fp8, blocks",
        {"grouped_linear": last_scale_from_its_neighbour},
    ),
    "the FP8 cache is truncated": ("fp8 cache", {"rotate_and_cache": cache_truncated}),
}


@pytest.fixture
def accuracy(tmp_path, monkeypatch):
    """Of a case, with the types of a GPU that has FP8 units, and at the sizes that it gets."""
    monkeypatch.setattr(fp8, "has_units", lambda device: True)

    def of(case, kernels, lengths=GPU.family_prompts):
        class Narrow(InterpreterDevice):
            def __init__(self, settings):
                super().__init__(settings)
                self.kernels = kernels

            def precision(self, stored, integers):
                return uniform(torch.bfloat16, self._settings)

        found = measure(case, tmp_path, lengths, GPU.output, make_device=Narrow)
        print(found)
        return found

    return of


def sampled(names, pattern):
    """The rest are for `make test-full`."""
    full = pytest.mark.full
    return [name if re.search(pattern, name) else pytest.param(name, marks=full) for name in names]


@pytest.mark.parametrize("case", sampled(CASES, "^llama$|blocks|cache"))
def test_right_kernels_are_within_the_bound(accuracy, case):
    assert accuracy(case, SimpleNamespace(**RIGHT)).is_right


@pytest.mark.parametrize("fault", sampled(FAULTS, "5%|decode|page|truncated|block"))
def test_a_wrong_kernel_is_beyond_the_bound(accuracy, fault):
    case, wrong = FAULTS[fault]
    assert not accuracy(case, SimpleNamespace(**RIGHT | wrong)).is_right


@pytest.mark.full
@pytest.mark.triton
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("case", ["llama", "llama fp8, channels", "fp8 cache"])
def test_the_triton_kernels_are_within_the_bound(accuracy, case):
    assert accuracy(case, gpu, lengths=(2, 7, 17, 30)).is_right
