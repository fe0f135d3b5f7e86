"""The reference's Gumbel noise: the same bits from SplitMix64, and its logarithms in float32."""

import triton
import triton.language as tl

_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
_FIRST = tl.constexpr(0xBF58476D1CE4E5B9)
_SECOND = tl.constexpr(0x94D049BB133111EB)
_STEPS = tl.constexpr(2**52)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    stream = _mix(_mix(seed.to(tl.uint64)) + position.to(tl.uint64) * _GOLDEN)
    return gumbel_of_bits((_mix(stream + ids.to(tl.uint64) * _GOLDEN) >> 12).to(tl.int64))


@triton.jit
def gumbel_of_bits(bits: tl.tensor) -> tl.tensor:
    """`-log(-log(1 - u))`, for the uniform `u` that 52 bits stand for.

    In float32, `1 - u` would lose both tails. So it is taken from the bits, and where it is close
    to 1 its logarithm comes from the series in `u`.
    """
    u = (bits.to(tl.float32) + 0.5) * (1 / _STEPS)
    complement = ((bits ^ (_STEPS - 1)).to(tl.float32) + 0.5) * (1 / _STEPS)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(complement)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)
