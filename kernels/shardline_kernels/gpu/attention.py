"""Paged attention for a step of decodes followed by prefills."""

from torch import Tensor

from shardline_kernels.gpu.decode import attend_decodes
from shardline_kernels.gpu.prefill import attend_prefills
from shardline_kernels.interface import Placement


def attend(
    q: Tensor,
    cache: Tensor,
    at: Placement,
    scale: float,
    out: Tensor,
    *,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    """A query sees the last `window` keys, its own included, as `softcap * tanh(s / softcap)`."""
    if not q.numel():
        return
    scale, softcap = float(scale), None if softcap is None else float(softcap)
    if at.decodes:
        attend_decodes(q, cache, at, scale, window, softcap, out)
    if at.decodes < len(q):
        attend_prefills(q, cache, at, scale, window, softcap, out)
