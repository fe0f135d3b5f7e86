"""One rank's launches. They only queue work, so a CUDA graph can hold them."""

from typing import Any

import torch
import triton
from torch import Tensor

from shardline_kernels.peers import barrier, kernels
from shardline_kernels.peers.layout import Layout


class PeerGroup:
    """All ranks must make the same calls in the same order, each on one stream at a time.

    `window` is the address of every rank's region, zeroed before any rank's first call.
    `programs` is the same on all ranks, and at most any GPU's multiprocessors: a program that was
    not yet running could otherwise be kept out by others that wait for theirs.
    `patience` is how many times a program polls for its peers before the rank gives up.
    """

    def __init__(
        self,
        layout: Layout,
        window: int,
        rank: int,
        device: torch.device,
        programs: int,
        patience: int,
    ) -> None:
        self.layout = layout
        self._programs = programs
        self._state = torch.zeros(barrier.STATE_WORDS, dtype=torch.int64, device=device)
        self._waited = self._state[barrier.WAITED.value :]
        status = self._host_word(torch.int32)
        self._status = status.numpy()
        self._leading = (window, self._state, status, rank, patience)
        self._reducing, self._gathering = reduce_constants(layout), gather_constants(layout)

    def all_reduce(self, x: Tensor) -> None:
        """Rows of another width than the model's are cut anew, so that they need no kernel."""
        width = self.layout.width
        if x.shape[1] == width:
            self._reduce(x, x, x, x, 0.0, norm=False)
            return
        flat = torch.cat([x.flatten(), x.new_zeros(-x.numel() % width)])
        self.all_reduce(flat.view(-1, width))
        x.copy_(flat[: x.numel()].view_as(x))

    def reduce_and_norm(
        self, residual: Tensor, partial: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self._reduce(partial, residual, weight, out, eps, norm=True)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if x.dtype != torch.float32 or not x.is_contiguous() or out.stride(1) != 1:
            raise ValueError("all_gather takes dense float32 rows")
        piece, slots = self.layout.piece, self.layout.slots
        for start in range(0, x.numel(), piece * slots):
            end = min(start + piece * slots, x.numel())
            kernels.all_gather[self._grid(triton.cdiv(end - start, piece))](
                *self._leading, x, out, start, end, x.shape[1], out.stride(0), **self._gathering
            )

    def read_waited(self, out: Tensor | None = None) -> Tensor:
        """Queues a copy to the host of the nanoseconds that the calls so far spend waiting."""
        out = self._host_word(torch.int64) if out is None else out
        return out.copy_(self._waited, non_blocking=True)

    def release(self) -> None:
        """Ends every wait, now and later. It calls no CUDA function, so any thread may do it."""
        if not self._status[0]:
            self._status[0] = barrier.RELEASED.value

    def check(self) -> None:
        """Raises ConnectionError if a finished call may have left garbage."""
        if self._status[0] == barrier.TIMED_OUT.value:
            raise ConnectionError("a peer never came to the custom all-reduce")
        if self._status[0]:
            raise ConnectionError("the custom all-reduce was released")

    def _reduce(
        self, x: Tensor, residual: Tensor, weight: Tensor, out: Tensor, eps: float, norm: bool
    ) -> None:
        layout = self.layout
        if x.dtype != layout.dtype or x.shape[1] != layout.width:
            raise ValueError(f"got {x.dtype} {list(x.shape)}, for a group with {layout}")
        if not (x.is_contiguous() and residual.is_contiguous() and out.is_contiguous()):
            raise ValueError("all_reduce takes dense rows")
        if len(x) <= layout.slots:
            self._launch(x, residual, weight, out, eps, norm, layout.takes_two_shots(len(x)))
            return
        for start in range(0, len(x), layout.slots):
            rows = slice(start, start + layout.slots)
            self._reduce(x[rows], residual[rows], weight, out[rows], eps, norm)

    def _launch(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        out: Tensor,
        eps: float,
        norm: bool,
        two_shot: bool,
    ) -> None:
        operands = (x, residual, weight, out, float(eps), len(x))
        kernels.all_reduce[self._grid(len(x))](
            *self._leading, *operands, **self._reducing, TWO_SHOT=two_shot, NORM=norm
        )

    def _grid(self, slots: int) -> tuple[int]:
        return (min(slots, self._programs),)

    def _host_word(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(1, dtype=dtype, device="cpu", pin_memory=self._state.is_cuda)


def precompile(layout: Layout, device: torch.device) -> None:
    """Compiles and loads every variant, by launching it in a group that has already given up.

    Triton also has variants for pointers that are not aligned to 16 bytes. None is compiled:
    activations start where their buffers do.
    """
    group = PeerGroup(layout, window=0, rank=0, device=device, programs=1, patience=0)
    group._state.fill_(1)
    x = torch.zeros(1, layout.width, dtype=layout.dtype, device=device)
    for two_shot in {False, layout.takes_two_shots(layout.slots)}:
        group._launch(x, x, x, x, 0.0, False, two_shot)
        for gains in {layout.dtype, torch.float32}:  # Gemma keeps its norms' weights in float32.
            weight = torch.zeros(layout.width, dtype=gains, device=device)
            group._launch(x, x, weight, x, 0.0, True, two_shot)
    logits = torch.zeros(1, layout.ranks, dtype=torch.float32, device=device)
    group.all_gather(logits[:, :1], logits)


def reduce_constants(layout: Layout) -> dict[str, Any]:
    block = triton.next_power_of_2(layout.width)
    return _window_constants(layout, block, warps=block // 512) | {
        "WIDTH": layout.width,
        "SHARE": layout.share,
        "SHARE_BLOCK": triton.next_power_of_2(layout.share),
    }


def gather_constants(layout: Layout) -> dict[str, Any]:
    block = triton.next_power_of_2(layout.piece)
    return _window_constants(layout, block, warps=block // 128) | {"PIECE": layout.piece}


def _window_constants(layout: Layout, block: int, warps: int) -> dict[str, Any]:
    warps = min(max(warps, 1), 16)
    return {
        "RANKS": layout.ranks,
        "REGION_BYTES": layout.region_bytes,
        "HALF_BYTES": layout.slots * layout.slot_bytes,
        "SLOT_BYTES": layout.slot_bytes,
        "BLOCK": block,
        "num_warps": warps,
        "num_stages": 1,
        # A program has a multiprocessor to itself. Unless told so, ptxas spills to fit more.
        "maxnreg": 128 if warps == 16 else 255,
    }
