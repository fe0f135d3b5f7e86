import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from shardline_kernels.gpu import fp8, tiles
from tests.gpu_kernels import steps
from tests.gpu_kernels.steps import MIXTRAL, QWEN, Model, Step
from tests.rig.compiling import (
    SHARED_BYTES,
    captured_launches,
    compile_launch,
    variant,
    without_interpreter,
)
from tests.rig.integers import FORMATS

pytestmark = pytest.mark.triton


def compile_for(capability, part, models):
    chip = mock.patch.object(tiles, "is_hopper", return_value=capability == 90)
    units = mock.patch.object(fp8, "has_units", return_value=capability >= 89)
    with chip, units, captured_launches() as launches:
        for model in models:
            part(model, Step(decodes=1))
            part(model, Step(decodes=3, prefills=(8000,)))
    distinct = {variant(launch): launch for launch in launches}
    return [compile_launch(launch, capability) for launch in distinct.values()]


def assert_all_fit(capability, part, models):
    kernels = without_interpreter(compile_for, capability, part, models)
    assert kernels
    assert [kernel for kernel in kernels if kernel.spill_bytes] == []
    assert [kernel for kernel in kernels if kernel.shared_bytes > SHARED_BYTES[capability]] == []
    return kernels


def assert_prefills_use_wgmma(kernels):
    prefills = [k for k in kernels if k.name == "_paged_attention" and k.constants["QUERIES"] > 16]
    assert prefills
    assert all("wgmma.mma_async" in kernel.ptx for kernel in prefills)
    assert not any("mma.sync" in kernel.ptx for kernel in prefills)


def test_a_llama_step_compiles_for_hopper_to_wgmma_and_16_byte_accesses():
    kernels = assert_all_fit(90, steps.whole, [Model()])
    assert_prefills_use_wgmma(kernels)
    for kernel in kernels:
        assert "ld.global.b16" not in kernel.ptx, kernel
        if kernel.name == "_paged_attention":
            assert "cp.async.cg" in kernel.ptx, kernel


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("head_size", [64, 80, 96, 128, 256])
def test_attention_compiles_without_spills(head_size, capability):
    """Every pairing of a type, a window and a soft cap, in half of their combinations."""
    models = [
        Model(torch.bfloat16, head_size=head_size),
        Model(torch.bfloat16, head_size=head_size, window=4096, softcap=50),
        Model(torch.float16, head_size=head_size, window=4096),
        Model(torch.float16, head_size=head_size, softcap=50),
    ]
    kernels = assert_all_fit(capability, steps.attention, models)
    if capability == 90:
        assert_prefills_use_wgmma(kernels)


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
def test_models_of_other_shapes_compile_without_spills(capability):
    models = [
        Model(torch.float16, 768, 12, 12, 64, 3072, 50257, activation="gelu_tanh", like_gpt2=True),
        Model(torch.bfloat16, 4544, 71, 1, 64, 18176, 65024, activation="gelu", like_gpt2=True),
        Model(torch.float16, 3584, 28, 4, 128, 18944, 152064, activation="relu"),
        Model(torch.bfloat16, 16384, 16, 1, 128, 6656, 262144),
        Model(torch.bfloat16, 60, 3, 3, 20, 100, 301),
    ]
    assert_all_fit(capability, steps.whole, models)


@pytest.mark.full
def test_float32_compiles_to_exact_matmuls():
    models = [Model(torch.float32, head_size=head_size) for head_size in (8, 256)]
    for kernel in without_interpreter(compile_for, 90, steps.whole, models):
        assert kernel.shared_bytes <= SHARED_BYTES[80]
        assert "tf32" not in kernel.ptx


@pytest.mark.full
def test_fp8_experts_compile_for_hopper_to_fp8_wgmma():
    kernels = assert_all_fit(90, steps.matmuls, [MIXTRAL])
    products = [kernel for kernel in kernels if kernel.name == "_matmul"]
    assert products
    for kernel in products:
        assert re.search(r"wgmma\.mma_async\S+e4m3\.e4m3", kernel.ptx), kernel
        assert "cp.async.cg" in kernel.ptx, kernel


@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "models"),
    [
        (80, [Model(block=14336), Model(torch.float16, block=64)]),
        (89, [Model(block=128)]),
        (90, [replace(QWEN, block=128), Model(block=24)]),
    ],
)
def test_matmuls_of_every_kind_compile_without_spills(capability, models):
    assert_all_fit(capability, steps.matmuls, models)


@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "model"),
    [(80, MIXTRAL), (89, MIXTRAL), (90, Model(head_size=256, window=4096, softcap=50))],
)
def test_attention_over_an_fp8_cache_compiles_without_spills(capability, model):
    assert_all_fit(capability, steps.attention, [replace(model, fp8_cache=True)])


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
def test_integer_matmuls_compile_to_tensor_cores_without_spills(capability):
    names = "4", "4, offsets", "4, superblocks", "6", "8", "nvfp4"
    models = [Model(integers=FORMATS[name]) for name in names]
    models += [replace(QWEN, rank=0, integers=FORMATS["4"])]
    models += [Model(integers=replace(FORMATS["4, offsets"], gathered=14336))]
    kernels = assert_all_fit(capability, steps.matmuls, models)
    matmuls = [kernel for kernel in kernels if kernel.name == "_integer_matmul"]
    assert len(matmuls) >= 2 * len(models)
    for kernel in matmuls:
        assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in kernel.ptx, kernel
        assert "cp.async" in kernel.ptx, kernel


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
def test_recent_families_ops_compile_without_spills(capability):
    assert_all_fit(capability, steps.recent, [Model()])
    assert_all_fit(capability, steps.attention, [Model(kv_heads=4, head_size=512)])  # Gemma 4's
