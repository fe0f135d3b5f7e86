import pytest
import torch

from tests.rig.interpreter import interpret_without_a_gpu

interpret_without_a_gpu()

from shardline_kernels.gpu import fp8  # noqa: E402
from tests.gpu_kernels.operands import DEVICE, DTYPES, full  # noqa: E402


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


def _sampled(dtype):
    """The interpreter is slow, and float16 takes the same paths through it as bfloat16."""
    return full(dtype) if dtype == torch.float16 and DEVICE.type == "cpu" else dtype


@pytest.fixture(
    params=[*map(_sampled, DTYPES)], ids=lambda dtype: str(dtype).removeprefix("torch.")
)
def dtype(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["bytes", "units"])
def fp8_units(request, monkeypatch):
    """Any chip can do without its FP8 units, and the mended interpreter can stand in for them."""
    if request.param and DEVICE.type == "cuda" and not fp8.has_units(DEVICE):
        pytest.skip("needs FP8 units")
    monkeypatch.setattr(fp8, "has_units", lambda device: request.param)
    return request.param
