"""One function per op. A backend is a module that has them all.

Ops write into buffers that the caller owns, so that a step can be recorded and replayed. Tensors of
activations are `[tokens, width]`, dense along the width, with any stride between tokens. Any size
may be zero: where ranks outnumber heads, some hold none.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from shardline_kernels.integers import IntegerFormat, IntegerMatrix, IntegerRows

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"]

REJECTED = -2
"""In place of a token that was drawn after a wrong draft."""


@dataclass(frozen=True)
class Format:
    """How a matrix stores its values.

    FP8 (float8_e4m3fn) has a float32 scale for each output and each `block` inputs, of which the
    last may be short. The wider types have no scales, and a `block` of 0.
    """

    dtype: torch.dtype
    block: int = 0

    def blocks(self, inputs: int) -> int:
        """How many scales an output has."""
        return -(-inputs // self.block) if self.block else 0

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.dtype.itemsize + 4 * self.blocks(inputs)


@dataclass(frozen=True)
class Matrix:
    """`count` weights of `[outputs, inputs]`, in the layout of the backend that made them."""

    format: Format
    data: Tensor
    outputs: int
    inputs: int
    count: int = 1
    scales: Tensor | None = None
    arithmetic: torch.dtype = torch.float32  # what a CPU rounds activations to


Weight = Matrix | IntegerMatrix


@dataclass(frozen=True)
class Groups:
    """Slots, sorted by the weight that each has chosen: an expert's, or an adapter's."""

    order: Tensor  # int32 [slots]; what lies outside the bounds means nothing
    bounds: Tensor  # int32 [count + 1]: weight i has the slots order[bounds[i] : bounds[i + 1]]

    def of(self, slots: int) -> "Groups":
        """The same room, for fewer slots."""
        return Groups(self.order[:slots], self.bounds)


@dataclass(frozen=True)
class Chunks:
    """A step as the host describes it: a run of tokens for each sequence.

    Each tensor is int32 `[sequences + 1]`, and the last entry of each is for padding.
    """

    starts: Tensor  # where in the step its tokens start; spare entries repeat the last one's end
    rows: Tensor  # its sequence's row of the tables of tokens and pages
    adapters: Tensor  # its adapter's index, or -1


@dataclass(frozen=True)
class Inputs:
    """A step token by token. Each tensor is int32 `[tokens]`."""

    ids: Tensor
    rows: Tensor
    positions: Tensor
    adapters: Tensor


@dataclass(frozen=True)
class Batch:
    """Attention's metadata: where each token of a step stands.

    A sequence's tokens are adjacent and in order.
    The host knows only the shapes and `decode_only`, so one recording serves every step that fits
    them. Spare entries of `starts` repeat the end of the last sequence. Tokens past that end are
    padding: they have a valid row and position, and what attention gives them means nothing.
    """

    positions: Tensor  # int32 [tokens]: its position in its sequence
    rows: Tensor  # int32 [tokens]: its sequence's row of the page table
    page_table: Tensor  # int32 [rows, pages]: each sequence's pages, in order
    starts: Tensor  # int32 [sequences + 1]: each sequence's first token, then the last one's end
    decode_only: bool  # whether no sequence has more than one token
    # int32 [sequences + 1]: where each finds its recurrent state, and where it leaves the next
    states: tuple[Tensor, Tensor] | None = None
    rope_offsets: Tensor | None = None  # int32 [rows]: where `rotate` finds a row's position 0
    # int32 [any length]: for each of the step's first tokens, -1 or a slot that also gets the state
    # after it, with the bits of a chunk that ends there. No such slot is used twice in a step, or
    # is a source or a target. The entries of padding and of a chunk's last token are not read.
    draft_states: Tensor | None = None
    # What a backend works out for the first layer and keeps for the rest.
    plans: dict[object, Any] = field(default_factory=dict, init=False)


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are ranked by `sigmoid(logit) + bias`, and weighted by the sigmoid alone.

    They stand in equal `groups`, of which only those with the best pairs are `kept`.
    """

    bias: Tensor | None = None  # float32 [experts]
    groups: int = 1
    kept: int = 1
    normalize: bool = False  # whether a token's weights sum to 1 before `scale`
    scale: float = 1


@dataclass(frozen=True)
class DeltaGates:
    """A token keeps `exp(-rate * softplus(forget + bias))` of a state, and then writes its value
    with the strength `sigmoid(write)`. Each tensor has an entry for each value head."""

    forget: Tensor  # [tokens, heads], like the next
    write: Tensor
    rate: Tensor  # float32 [heads], like the next
    bias: Tensor


@dataclass(frozen=True)
class Draws:
    """How to draw one token from each row of logits. Every tensor is dense and `[rows]`."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seed: Tensor  # int64
    position: Tensor  # int32: where in its sequence the drawn token will stand


@dataclass(frozen=True)
class Penalties:
    """An entry for each row of logits that has any. Every tensor is dense."""

    draws: Tensor  # int32: the row of logits
    rows: Tensor  # int32: its sequence's row of the table of tokens
    prompt_tokens: Tensor  # int32
    repetition: Tensor  # float32, like the next two
    presence: Tensor
    frequency: Tensor


@dataclass(frozen=True)
class Biases:
    """An entry for each row of logits that has a bias. Every tensor is dense."""

    table: Tensor  # float32 [slots, 2, vocabulary]: a bias, then the same with -inf for its bans
    draws: Tensor  # int32: the row of logits
    slots: Tensor  # int32: its bias
    banned_until: Tensor  # int32: the bans hold at earlier positions


class Kernels(Protocol):
    def expand_chunks(self, chunks: Chunks, tokens: Tensor, lengths: Tensor, out: Inputs) -> None:
        """Lays out each chunk from where its row stands, and moves the row on to the chunk's end.

        `tokens` is int32 `[rows, length]`, and `lengths` says how many of each row's have been
        computed. Padding stands at position 0.
        """

    def commit(
        self,
        ids: Tensor,
        rows: Tensor,
        later: Tensor,
        vocabulary: int,
        tokens: Tensor,
        lengths: Tensor,
    ) -> None:
        """Writes sampled `ids` to their `rows`, accepting drafts for as long as they equal those.

        A sequence's draws are adjacent, and `later` says how many of them follow each. The last is
        for the position `lengths[row]`, and the drafts stand at the others'. Draws past the first
        that differs from its draft become `REJECTED`, and the row's length goes back by as many.
        What is written is clamped to the vocabulary, since the next step reads it regardless.
        """

    def new_matrix(
        self,
        count: int,
        outputs: int,
        inputs: int,
        format: Format,
        device: torch.device,
        arithmetic: torch.dtype = torch.float32,
    ) -> Matrix:
        """Weights that are zero until filled. They may be filled again.

        Only the CPU heeds `arithmetic`: its matmuls round their activations to that.
        """

    def fill(
        self, matrix: Matrix, index: int, first_output: int, rows: Tensor, scales: Tensor | None
    ) -> None:
        """Writes some outputs of one weight. `rows` has the matrix's dtype, and `scales` is
        `[len(rows), blocks]`. Both may have any strides, and be on the host."""

    def new_integer_matrix(
        self,
        count: int,
        outputs: int,
        inputs: int,
        format: IntegerFormat,
        device: torch.device,
        arithmetic: torch.dtype = torch.float32,
    ) -> IntegerMatrix:
        """Here `arithmetic` may be int8 too, with a scale for each token and 16 or 32 columns."""

    def fill_integers(
        self, matrix: IntegerMatrix, index: int, first_output: int, rows: IntegerRows
    ) -> None:
        """Like `fill`. All of a weight's outputs have the same sources."""

    def quantize(self, rows: Tensor, bits: int) -> IntegerRows:
        """See `integers.quantize`. Backends may differ where two scales are nearly as good."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
        """`out = x @ weight.T + bias`. For logits, `out` is float32 whatever `x` is."""

    def topk_softmax(
        self, logits: Tensor, normalize: bool, choices: Tensor, topk_weights: Tensor
    ) -> None:
        """Each token's likeliest experts, best first, and their weights in a float32 softmax.

        `choices` (int32) and `topk_weights` (float32) are dense `[tokens, k]`. The lowest index
        wins a tie. Choices are distinct and in range whatever the logits hold, NaN included. With
        `normalize`, a token's weights sum to 1.
        """

    def topk_sigmoid(
        self, logits: Tensor, routing: SigmoidRouting, choices: Tensor, topk_weights: Tensor
    ) -> None:
        """The same, by another rule."""

    def group(self, choices: Tensor, groups: Groups) -> None:
        """Sorts slots by their int32 choices, stably. A choice of -1 is in no group. With k times
        as many slots as choices, each choice is that of k adjacent slots."""

    def grouped_linear(
        self, x: Tensor, weights: Weight, groups: Groups, out: Tensor, accumulate: bool = False
    ) -> None:
        """`out[slot] = x[slot // k] @ weights[its choice].T`, where `k = len(out) // len(x)`.

        It adds to `out` if asked to, and leaves alone the slots of no group. A weight that no slot
        chose is never read. `out` may be float32 whatever `x` is.
        """

    def combine(self, x: Tensor, topk_weights: Tensor, out: Tensor) -> None:
        """`out[token]` is the sum, in order, of `topk_weights[token, i] * x[token * k + i]`."""

    def embed(
        self, ids: Tensor, table: Weight, first_id: int, out: Tensor, scale: float = 1
    ) -> None:
        """`out = scale * table[ids - first_id]`, and zero for the int32 ids that another rank
        holds. The table is never FP8."""

    def add(self, residual: Tensor, update: Tensor) -> None:
        """`residual += update`."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """`x = cap * tanh(x / cap)`, on float32 logits."""

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """RMS-norms in place each head of `x`, which is as wide as `weight`."""

    def rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """`residual += update`, then `out = rms_norm(residual)`. `weight` may be float32."""

    def layer_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
    ) -> None:
        """`residual += update`, then `out = layer_norm(residual)`. `out` may be `residual`."""

    def activate(self, kind: Activation, x: Tensor, up: Tensor | None, out: Tensor) -> None:
        """`out = kind(x) * up`. `out` may be either of them."""

    def clamped_swiglu(
        self, gate: Tensor, up: Tensor, alpha: float, limit: float, out: Tensor
    ) -> None:
        """`out = gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit` and `up`
        within it either way."""

    def rotate(self, x: Tensor, rope: Tensor, batch: Batch, interleaved: bool, out: Tensor) -> None:
        """RoPE by itself, for what `rotate_and_cache` does not cover. `x` and `out`, which may be
        the same, are `[tokens, heads, size]` with any stride between heads. If `interleaved`,
        element 2i pairs with element 2i + 1."""

    def new_cache(
        self,
        pages: int,
        page_tokens: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """Keys and values, as `[pages, kv_heads, ...]`. A slot never written may hold anything.

        `dtype` may be float8_e4m3fn on a GPU, or float16 on a CPU. Values are clamped to those.
        """

    def copy_pages(
        self, source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor
    ) -> None:
        """Copies pages, given as int32, between caches of `[layers, pages, kv_heads, ...]`.

        Those three dimensions may have any strides. Either cache may be in pinned host memory.
        Both may be the same tensor. Then a page that is copied to itself is skipped, and no other
        may be both read and written.
        """

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: Tensor | None,
        batch: Batch,
        cache: Tensor,
        kv_scales: Tensor | None = None,
    ) -> None:
        """Rotates `q` in place, and writes the rotated `k` and `v` to their pages.

        `rope` is `[positions, head_size]`: cosines, then sines. Element i of a head pairs with
        element i + head_size / 2. `k` may be overwritten. An FP8 cache may have `kv_scales`, two
        float32s by which it divides keys and values.
        """

    def paged_attention(
        self,
        q: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        out: Tensor,
        *,
        window: int | None = None,
        softcap: float | None = None,
        kv_scales: Tensor | None = None,
        chunked: bool = False,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention over cached pages. Adjacent query heads share a KV head.

        A query sees the last `window` positions, its own included, or if `chunked`, those since the
        last multiple of `window`. Scores are capped after `scale`. `sinks` has a float32 score for
        each query head, which takes part in the softmax and has no value.
        """

    def cache_latents(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        """Writes each token's vector to a cache of `[pages, 1, page_tokens, width]`."""

    def latent_attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor
    ) -> None:
        """Attention over such a cache. Each vector is the key of every head, and its start is the
        value. `out` has as many heads as `q`, which tells how wide that is."""

    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """The SiLU of each channel's last few inputs, weighted by float32 `[taps, width]`.

        `states` is float32 `[slots, heads, (taps - 1) * width / heads]`, with any strides between
        slots and heads. A sequence at position 0 starts from zeros, whatever its slot holds.
        """

    def gated_delta_rule(
        self, qkv: Tensor, gates: DeltaGates, states: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """Gated DeltaNet's recurrence (Yang, Kautz and Hatamizadeh, arXiv 2412.06464).

        For each key head, `qkv` has a query, a key, and the values of the heads that share them.
        Queries and keys are normalized here. `states` is as above, with a matrix of key size by
        value size for each of a key head's values, in the backend's own layout.
        """

    def penalize(
        self, logits: Tensor, penalties: Penalties, positions: Tensor, tokens: Tensor
    ) -> None:
        """Penalizes the tokens that a sequence has before the position being drawn.

        Repetition divides a positive logit and multiplies a negative one, if the token is anywhere
        there. Then presence and frequency are subtracted, for those that come after the prompt.
        """

    def add_biases(self, logits: Tensor, biases: Biases, positions: Tensor) -> None:
        """`positions` has one for each row of logits, as in `Draws`."""

    def apply_masks(self, logits: Tensor, draws: Tensor, masks: Tensor) -> None:
        """In row `draws[n]`, bit i % 8 of `masks[n, i // 8]` allows token i. The rest get -inf."""

    def score(self, logits: Tensor, token_ids: Tensor, logprobs: Tensor, ids: Tensor) -> None:
        """For each row: the log-probability and id of the given token, then of the likeliest ones.

        `logprobs` (float32) and `ids` (int32) are dense `[rows, 1 + alternatives]`.
        """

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
