"""One function per op. A backend is a module that has them all.

Ops write into buffers that the caller owns, so that a step can be recorded and replayed. Tensors of
activations are `[tokens, width]`, dense along the width, with any stride between tokens. Any size
may be zero: where ranks outnumber heads, some hold none.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Matrix:
    """An `[outputs, inputs]` weight, in the layout of the backend that packed it."""

    data: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Placement:
    """Where each token of a step stands. A sequence's tokens are adjacent and in order."""

    positions: Tensor  # int32 [tokens]: its position in its sequence
    rows: Tensor  # int32 [tokens]: its sequence's row of the page table
    page_table: Tensor  # int32 [rows, pages]: each sequence's pages, in order
    starts: Tensor  # int32 [sequences + 1]: each sequence's first token, then the number of tokens
    decodes: int  # how many of the leading sequences have just one token each


@dataclass(frozen=True)
class Draws:
    """How to draw one token from each row of logits. Every tensor is dense and `[rows]`."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seed: Tensor  # int64
    position: Tensor  # int32: where in its sequence the drawn token will stand


class Kernels(Protocol):
    def pack(self, weight: Tensor) -> Matrix:
        """Lays out an `[outputs, inputs]` weight of any strides, keeping its dtype."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
        """`out = x @ weight.T + bias`. For logits, `out` is float32 whatever `x` is."""

    def embed(self, ids: Tensor, table: Matrix, first_id: int, out: Tensor) -> None:
        """`out = table[ids - first_id]`, and zero for the int32 ids that another rank holds."""

    def rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """`residual += update`, then `out = rms_norm(residual)`."""

    def layer_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
    ) -> None:
        """`residual += update`, then `out = layer_norm(residual)`."""

    def activate(self, kind: Activation, x: Tensor, up: Tensor | None, out: Tensor) -> None:
        """`out = kind(x) * up`."""

    def new_cache(
        self,
        pages: int,
        page_tokens: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """One layer's keys and values. A slot that was never written may hold anything."""

    def rotate_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor | None, at: Placement, cache: Tensor
    ) -> None:
        """Rotates `q` in place, and writes the rotated `k` and `v` to their pages.

        `rope` is `[positions, head_size]`: cosines, then sines. Element i of a head pairs with
        element i + head_size / 2. `k` may be overwritten.
        """

    def attend(self, q: Tensor, cache: Tensor, at: Placement, scale: float, out: Tensor) -> None:
        """Causal attention over cached pages. Adjacent query heads share a KV head."""

    def sample(
        self, logits: Tensor, first_id: int, draws: Draws, scores: Tensor, ids: Tensor
    ) -> None:
        """Finds each row's token with the highest `logit + temperature * gumbel`.

        The noise is a function of (seed, position, token id) alone, so the best of the winners of
        several slices of a vocabulary is the winner of the whole. Scores are compared as float32,
        and the lowest id wins a tie. Top-k, top-p and min-p apply in that order, after temperature,
        and keep every token that ties with the last one kept. NaN and -inf never win: a row with
        nothing else gets the int32 id -1 and the score -inf.
        """
