"""Calls of every kind, each checked against float64. Every rank can make up every rank's input."""

import hashlib

import torch
from torch.nn.functional import rms_norm

EPS = 1e-5


def noise(seed, *shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_near(actual, exact, roundings):
    tolerance = roundings * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=tolerance, atol=tolerance)


class Sums:
    """`bits` collects the results, to compare between ranks."""

    def __init__(self, rank, width, dtype, device="cpu"):
        self.bits = []
        self._rank, self._width, self._dtype, self._device = rank, width, dtype, device
        self._seed = 0

    def all_reduce(self, call, rows, in_rank_order=True, width=None):
        parts = self._parts(rows, width or self._width, self._dtype)
        x = parts[self._rank.index].to(self._device, copy=True)
        call(x)
        assert_near(x, parts.double().sum(0), roundings=2 * self._rank.size)
        if in_rank_order:
            assert torch.equal(x.cpu(), sum(parts.float()).to(self._dtype))
        self._keep(x)

    def reduce_and_norm(self, call, rows):
        parts = self._parts(rows, self._width, self._dtype)
        before = noise(-self._seed, rows, self._width, dtype=self._dtype)
        weight = noise(0, self._width, dtype=self._dtype)
        residual, partial, scale = (
            x.to(self._device, copy=True) for x in (before, parts[self._rank.index], weight)
        )
        out = torch.empty_like(residual)
        call(residual, partial, scale, EPS, out)
        exact = before.double() + parts.double().sum(0)
        assert_near(residual, exact, roundings=4 * self._rank.size)
        normed = rms_norm(residual.cpu().double(), weight.shape, weight.double(), EPS)
        assert_near(out, normed, roundings=8)
        self._keep(residual, out)

    def all_gather(self, call, rows, width):
        parts = self._parts(rows, width, torch.float32)
        padded = torch.zeros(rows, self._rank.size * width + 3, device=self._device)
        call(parts[self._rank.index].to(self._device), padded[:, :-3])
        assert torch.equal(padded.cpu(), torch.cat([*parts, torch.zeros(rows, 3)], dim=1))

    def _parts(self, rows, width, dtype):
        self._seed += 1
        return noise(self._seed, self._rank.size, rows, width, dtype=dtype)

    def _keep(self, *results):
        self.bits += [hashlib.sha256(x.cpu().view(torch.uint8).numpy()).digest() for x in results]
