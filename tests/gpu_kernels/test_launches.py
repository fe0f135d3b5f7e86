import math
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shardline_kernels import Kernels, gpu
from shardline_kernels.gpu import tiles
from tests.gpu_kernels import steps
from tests.gpu_kernels.operands import batch_of, full
from tests.gpu_kernels.steps import MIXTRAL, QWEN, Model, Step
from tests.rig.compiling import captured_launches, variant

pytestmark = pytest.mark.triton
MODELS = {
    "llama": Model(),
    "gemma": Model(torch.bfloat16, 3584, 16, 8, 256, 14336, 256000, window=4096, softcap=50),
    "odd": Model(torch.float16, 60, 3, 3, 20, 100, 50257, activation="gelu", like_gpt2=True),
}


def launches_of(model, step):
    with captured_launches() as launches:
        steps.whole(model, step)
    return launches


def random_step(rng):
    """Triton specialises on 1 and on multiples of 16, so those come up often."""

    def size(most):
        return rng.choice([1, 16, 32, rng.randint(1, most)])

    decodes = rng.choice([0, size(256)])
    prefills = tuple(size(2000) + rng.randint(0, 1) for _ in range(rng.randint(not decodes, 17)))
    prefills = rng.choice([prefills, ()]) if decodes else prefills
    return Step(decodes, prefills, table_pages=size(8192), offset=rng.randint(0, 4))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_no_step_needs_a_kernel_that_one_mixed_step_has_not_compiled(model):
    compiled = {variant(launch) for launch in launches_of(model, Step(2, (50,)))}
    rng = random.Random(0)
    for step in (random_step(rng) for _ in range(60)):
        assert {variant(launch) for launch in launches_of(model, step)} <= compiled, step


@pytest.mark.parametrize("model", [MIXTRAL, full(QWEN), full(Model(block=128))])
def test_no_product_needs_a_kernel_beyond_the_smallest_and_largest_steps(model, fp8_units):
    def variants(step):
        with captured_launches() as launches:
            steps.matmuls(model, step)
        return {variant(launch) for launch in launches}

    compiled, rng = variants(Step(1)) | variants(Step(0, (40_000,))), random.Random(0)
    for step in (random_step(rng) for _ in range(15)):
        assert variants(step) <= compiled, step


def test_draft_states_need_no_kernels_of_their_own():
    def variants(step, draft_states):
        with captured_launches() as launches:
            steps.recent(Model(), step, draft_states)
        return {variant(launch) for launch in launches}

    for step in Step(3), Step(2, (50,), offset=1):
        compiled = variants(step, None)
        for entries in 1, 7, 256:
            assert variants(step, step.column(entries)) == compiled


@pytest.mark.parametrize("model", [MIXTRAL, QWEN], ids=["mixtral", "qwen"])
@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_experts_have_a_program_for_each_processor_of_an_h100(model, tokens):
    launches = launches_of(replace(model, rank=0), Step(tokens))
    assert min(math.prod(x.grid) for x in launches if x.name == "_matmul") >= 132


def attention_launches(batch, layers):
    q = steps.empty(len(batch.rows), 4096, dtype=torch.bfloat16)
    cache = gpu.new_cache(9, 16, 8, 128, q.dtype, q.device)
    with captured_launches() as launches:
        for _ in range(layers):
            gpu.paged_attention(q, cache, batch, 0.1, q)
    return launches


def test_attention_launches_the_same_whatever_a_step_holds():
    def recorded(step):
        batch = batch_of(step, torch.empty(4, 8192, dtype=torch.int32), "cpu", 64, 32)
        return [
            (variant(launch), launch.grid, [getattr(x, "shape", x) for x in launch.args])
            for launch in attention_launches(batch, layers=1)
        ]

    for step in ({0: range(64)}, {2: [100_000]}, {1: range(90_000, 90_020), 0: [5], 3: range(3)}):
        assert recorded(step) == recorded({})


@pytest.mark.parametrize(("step", "plans"), [(Step(8), 1), (Step(8, (100,)), 2)])
def test_attention_plans_once_for_all_layers(step, plans):
    names = [launch.name for launch in attention_launches(step.batch_of(), layers=3)]
    assert names == ["_plan"] * plans + ["_paged_attention", "_merge"] * plans * 3


def test_attentions_scratch_memory_is_bounded_on_an_h100(monkeypatch):
    monkeypatch.setattr(tiles, "sm_count", lambda device: 132)
    launches = attention_launches(Step(4095, (131072,), 65536).batch_of(), layers=1)
    scratch = [x for launch in launches if launch.name == "_merge" for x in launch.args[:3]]
    assert 0 < sum(x.nbytes for x in scratch) < 80 * 2**20


def test_a_step_gives_its_kernels_no_tensor_from_the_host():
    """That it runs at all on meta tensors shows that it reads none."""
    for launch in launches_of(MIXTRAL, Step(2, (50,))):
        assert all(x.is_meta for x in launch.args if isinstance(x, torch.Tensor)), launch


def test_the_largest_steps_stay_within_cudas_grid_limits():
    for launch in launches_of(replace(QWEN, kv_heads=1), Step(4096, (131072,), 65536)):
        assert launch.grid[0] < 2**31
        assert all(size < 2**16 for size in launch.grid[1:]), launch


def test_the_package_has_every_op_of_the_protocol():
    assert {name for name in vars(Kernels) if not name.startswith("_")} == set(gpu.__all__)


@pytest.mark.full
def test_importing_the_package_leaves_cuda_alone():
    script = """
import os
os.environ.pop("TRITON_INTERPRET", None)
import torch, triton, shardline_kernels.gpu
assert not torch.cuda.is_initialized() and triton.runtime.driver._active is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
