import pytest
import torch

from tests.rig.interpreter import interpret_without_a_gpu

interpret_without_a_gpu()

from tests.gpu_kernels.operands import DEVICE, DTYPES  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param
