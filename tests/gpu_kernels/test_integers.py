import pytest
import torch

from shardline_kernels import Groups, gpu
from tests.gpu_kernels.operands import TOLERANCES, blank, fenced, full, realistic
from tests.rig.integers import FORMATS, RandomIntegers

pytestmark = pytest.mark.triton
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def assert_close(out, expected):
    tolerance = 3 * TOLERANCES[out.dtype]
    torch.testing.assert_close(out.cpu().double(), expected, rtol=tolerance, atol=tolerance)
    assert (~out._base.isnan()).sum() == out.numel()


@every_format
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [
        (3, 70, 150),
        full(17, 20, 1056),
        full(2, 5, 0),
        realistic(1, 4096, 4096),
        realistic(700, 4096, 1024),
    ],
)
def test_linear_matches_float64(device, format, tokens, outputs, inputs):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    weights = RandomIntegers(format, outputs, inputs)
    x, bias = torch.randn(tokens, inputs).to(dtype), torch.randn(outputs).to(dtype)
    out = blank(tokens, outputs, dtype, device)
    gpu.linear(fenced(x, device), weights.pack(gpu, device=device), bias.to(device), out)
    assert_close(out, x.double() @ weights.values[0].T + bias)


@pytest.mark.parametrize("name", ["4, superblocks", "4, gathered", full("8"), full("nvfp4")])
@pytest.mark.parametrize("inputs", [64, full(1024)])
def test_each_slot_takes_its_own_experts_weight(device, dtype, name, inputs):
    weights, x = (
        RandomIntegers(FORMATS[name], 24, inputs, count=3),
        torch.randn(10, inputs).to(dtype),
    )
    choices = torch.tensor([0, 0] * 9 + [2, -1], dtype=torch.int32, device=device)
    groups = Groups(torch.empty_like(choices), choices.new_empty(4))
    out = fenced(torch.ones(20, 24, dtype=dtype), device)
    gpu.group(choices, groups)
    gpu.grouped_linear(x.to(device), weights.pack(gpu, device=device), groups, out, accumulate=True)
    products = x.double() @ weights.values.mT
    expected = [(c >= 0) * products[c, slot // 2] + 1 for slot, c in enumerate(choices.tolist())]
    assert_close(out, torch.stack(expected))


@pytest.mark.parametrize("name", [name for name, each in FORMATS.items() if not each.gathered])
def test_embedding_gives_every_weight_its_value(device, name):
    weights, out = RandomIntegers(FORMATS[name], 3, 300), blank(5, 300, torch.float32, device)
    ids = torch.arange(4, 9, dtype=torch.int32, device=device)
    gpu.embed(ids, weights.pack(gpu, device=device), 5, out, 2)
    expected = 2 * torch.nn.functional.pad(weights.values[0], (0, 0, 1, 1))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-6, atol=1e-7)
