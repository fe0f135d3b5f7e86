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


@pytest.fixture(autouse=True)
def _one_thread():
    """The reference makes thousands of tiny calls, and on a busy machine threads stall each one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param
