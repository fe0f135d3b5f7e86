"""Operands that expose a kernel's stray reads and writes, and ways to compare results."""

import torch

from shardline_kernels import Batch


def fenced(values):
    """A copy of `values` as a misaligned view, with NaN on every side."""
    count, width = values.shape
    view = torch.full((count + 2, width + 8), torch.nan)[1:-1, 3 : 3 + width]
    return view.copy_(values)


def blank(count, width):
    return fenced(torch.full((count, width), torch.nan))


def random_weights(shape, dtype, block=0):
    """The arguments of `pack`, for products of about the size of their inputs."""
    *outer, inputs = shape
    size = max(inputs, 1) ** -0.5
    if not block:
        return (size * torch.randn(shape)).to(dtype), None, 0
    return (
        torch.randn(shape).to(dtype),
        size * (0.5 + torch.rand(*outer, -(-inputs // block))),
        block,
    )


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32)


def double(x):
    return None if x is None else x.double()


def assert_matches(view, expected, tolerance=1e-5):
    """A fenced view holds the expected values, and its fence is intact."""
    torch.testing.assert_close(view.double(), expected, rtol=tolerance, atol=tolerance)
    assert (~view._base.isnan()).sum() == view.numel()


def assert_same_bits(a, b):
    assert torch.equal(a.contiguous().view(torch.int32), b.contiguous().view(torch.int32))


def batch_of(positions, rows, page_table):
    starts = [n for n, row in enumerate(rows) if n == 0 or row != rows[n - 1]] + [len(rows)]
    decode_only = len(starts) > len(rows)
    return Batch(int32(positions), int32(rows), page_table, int32(starts), decode_only)
