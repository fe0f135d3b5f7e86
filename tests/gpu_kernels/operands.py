"""Operands that expose a kernel's stray reads and writes. Random values are drawn on the CPU."""

from itertools import accumulate

import pytest
import torch
import triton

from shardline_kernels import Batch

DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TOLERANCES = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 2e-5}
# Of the error's norm over the result's, in units of the type's epsilon. One rounding leaves about
# 0.2, and a kernel may round an operand too. In float32 every term of a long sum is rounded.
NORM_TOLERANCES = {torch.bfloat16: 2 / 3, torch.float16: 2 / 3, torch.float32: 128}

_GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")]


def on_a_gpu(test):
    for mark in _GPU_MARKS:
        test = mark(test)
    return test


def realistic(*values):
    """A case too large for the interpreter."""
    return pytest.param(*values, marks=_GPU_MARKS)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def fenced(values, device):
    """A copy of `values` with NaN on every side, aligned only where its width lets a model's be."""
    count, width = values.shape
    margin = 3 if width % 16 else 16
    whole = values.new_full((count + 2, width + 2 * margin), torch.nan, device=device)
    return whole[1:-1, margin : margin + width].copy_(values)


def blank(count, width, dtype, device):
    return fenced(torch.full((count, width), torch.nan, dtype=dtype), device)


def vast(shape, dtype, device, folder):
    """On the host it is a sparse file, which costs only the pages that are touched."""
    if device.type == "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    size = torch.Size(shape).numel()
    return torch.from_file(str(folder / "vast"), True, size, dtype=dtype).view(shape)


def batch_of(step, page_table, device, tokens=0, sequences=0):
    """A step maps each sequence's row to the positions of its new tokens. It is padded to `tokens`
    and `sequences`, and is decode-only if its shapes allow."""
    lengths = [len(positions) for positions in step.values()]
    padding = [0] * (tokens - sum(lengths))
    columns = (
        [position for positions in step.values() for position in positions] + padding,
        [row for row, positions in step.items() for _ in positions] + padding,
        [0, *accumulate(lengths + [0] * (sequences - len(step)))],
    )
    positions, rows, starts = (torch.tensor(c, dtype=torch.int32, device=device) for c in columns)
    decode_only = set(lengths) == {1} and len(starts) - 1 == len(rows)
    return Batch(positions, rows, page_table.to(device), starts, decode_only)


def random(*shape, dtype):
    return torch.randn(shape).to(dtype)


def exact(x):
    """An operand as the reference takes it."""
    return None if x is None else x.to("cpu", torch.float64, copy=True)


def moved(x, device):
    return None if x is None else x.to(device)


def assert_close(actual, expected):
    """Each value, and their norm: small values could all be 5% off within an absolute tolerance."""
    dtype, actual = actual.dtype, exact(actual)
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    finite = expected.isfinite()
    error, size = (actual - expected)[finite].norm().item(), expected[finite].norm().item()
    bound = NORM_TOLERANCES[dtype] * torch.finfo(dtype).eps
    assert error <= bound * size, f"the error's norm is {error:.3g}, and the result's {size:.3g}"


def assert_matches(view, expected):
    """A fenced view holds the expected values, and its fence is intact."""
    assert_close(view, expected)
    assert (~view._base.isnan()).sum() == view.numel()
