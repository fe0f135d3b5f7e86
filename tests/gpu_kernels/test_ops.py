import pytest
import torch

from shardline_kernels import gpu
from tests.gpu_kernels.operands import DEVICE, full
from tests.rig import ops

pytestmark = pytest.mark.triton
LARGE = ops.LARGE if DEVICE.type == "cuda" else [*map(full, ops.LARGE)]


@pytest.mark.parametrize("case", ops.SMALL + LARGE, ids=ops.name_of)
def test_an_op_matches_the_reference(case, dtype, device):
    check, *sizes = case
    check(ops.Backend(gpu, dtype, device), *sizes)


@pytest.mark.parametrize("case", [*ops.DRAFTING, *map(full, ops.MORE_DRAFTING)], ids=ops.name_of)
def test_an_op_serves_drafts_exactly(case, device):
    check, *sizes = case
    check(ops.Backend(gpu, torch.bfloat16, device), *sizes)
