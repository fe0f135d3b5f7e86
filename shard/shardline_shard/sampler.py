"""Hidden states to tokens. Every rank draws the same ones, so none has to be told."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_kernels import Draws
from shardline_shard.layers.embedding import Embedding
from shardline_shard.layers.rank import Rank
from shardline_shard.rows import Row


class Draw(NamedTuple):
    row: Row
    position: int  # of the token to be drawn
    mask: bytes | None


class Sampler:
    def __init__(self, rank: Rank, output: Embedding) -> None:
        self._rank, self._output = rank, output

    def __call__(self, hidden: Tensor, draws: list[Draw]) -> tuple[Tensor, dict[int, Tensor]]:
        """The tokens and, by index of the draws that asked, the unadjusted log-probabilities."""
        if not any(draw.row.needs_all_logits or draw.mask is not None for draw in draws):
            winners = self._best(self._output.own_logits(hidden), self._output.share.start, draws)
            return self._best_of_ranks(*winners), {}

        logits = self._output.all_logits(hidden)
        logprobs = {}
        for index, draw in enumerate(draws):
            if draw.row.logprobs is not None:
                logprobs[index] = logits[index].log_softmax(0)
            _penalize(logits[index], draw)
            _restrict(logits[index], draw)
        _, ids = self._best(logits, 0, draws)
        return ids, logprobs

    def _best(self, logits: Tensor, first_id: int, draws: list[Draw]) -> tuple[Tensor, Tensor]:
        def column(field: str, dtype: torch.dtype) -> Tensor:
            return logits.new_tensor([getattr(draw.row, field) for draw in draws], dtype=dtype)

        settings = Draws(
            temperature=column("temperature", torch.float32),
            top_k=column("top_k", torch.int32),
            top_p=column("top_p", torch.float32),
            min_p=column("min_p", torch.float32),
            seed=column("seed", torch.int64),
            position=logits.new_tensor([draw.position for draw in draws], dtype=torch.int32),
        )
        scores, ids = torch.empty_like(settings.temperature), torch.empty_like(settings.position)
        self._rank.kernels.sample(logits, first_id, settings, scores, ids)
        return scores, ids

    def _best_of_ranks(self, scores: Tensor, ids: Tensor) -> Tensor:
        """Ranks exchange their winners, not their logits. The lowest rank wins a tie."""
        if self._rank.size == 1:
            return ids
        winners = scores.new_empty(len(ids), self._rank.size * 2)
        # float32 holds any token id exactly.
        self._rank.collective.all_gather(torch.stack([scores, ids.float()], dim=1), winners)
        best = winners[:, 0::2].argmax(dim=1, keepdim=True)
        return winners[:, 1::2].gather(1, best).squeeze(1).int()


def _penalize(logits: Tensor, draw: Draw) -> None:
    """Counts are taken from the row's tokens each time, so there is none for a replay to forget."""
    row = draw.row
    if (penalty := row.repetition_penalty) != 1:
        seen = row.tokens[: draw.position]
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if row.presence_penalty or row.frequency_penalty:
        output = row.tokens[row.prompt_tokens : draw.position]
        counts = torch.zeros_like(logits).index_add_(0, output, logits.new_ones(len(output)))
        logits[output] -= counts[output] * row.frequency_penalty + row.presence_penalty
    if len(row.biased_ids):
        logits[row.biased_ids] += row.biases


def _restrict(logits: Tensor, draw: Draw) -> None:
    if draw.position < draw.row.banned_until:
        logits[draw.row.banned_ids] = -torch.inf
    if draw.mask is not None:
        bits = np.frombuffer(draw.mask, np.uint8)
        allowed = torch.from_numpy(np.unpackbits(bits, count=len(logits), bitorder="little"))
        logits.masked_fill_(allowed.to(logits.device) == 0, -torch.inf)
