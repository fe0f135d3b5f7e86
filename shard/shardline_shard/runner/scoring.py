"""Log-probabilities, from the device to the wire."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shardline_protos import MAX_LOGPROBS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device
from shardline_shard.layers.embedding import Output
from shardline_shard.layers.lora import choose_adapters
from shardline_shard.layers.rank import Rank
from shardline_shard.runner.rows import NO_LOGPROBS, HostChunks

Kind = Literal["prompt", "output"]


class Scores:
    """Of one token at each of several places, with each place's best alternatives."""

    def __init__(
        self, kind: Kind, rows: Array, alternatives: Array, vocabulary: int, device: Device
    ) -> None:
        self._kind, self._rows, self._alternatives = kind, rows, alternatives
        # Always as many, because the order of ties depends on it, and must not on batch mates.
        count = min(MAX_LOGPROBS, vocabulary) if alternatives.any() else 0
        self._both = torch.empty(2, len(rows), 1 + count, dtype=torch.float32, device=device.place)
        self.logprobs, self.ids = self._both[0], self._both[1].view(torch.int32)

    def download(self, device: Device) -> None:
        self._both = device.download(self._both)

    def add_to(self, result: wire.StepResult) -> None:
        """Only once the step is done."""
        logprobs, ids = self._both.numpy()[:, :, : 1 + self._alternatives.max()]
        columns = self._rows, self._alternatives, logprobs, ids.view(np.int32)
        for row, count, values, token_ids in zip(*(c.tolist() for c in columns), strict=True):
            entries = getattr(result.scores[row], self._kind)
            add = entries.add(token_id=token_ids[0], logprob=values[0]).top.add
            for token_id, value in zip(token_ids[1 : 1 + count], values[1:], strict=False):
                add(token_id=token_id, logprob=value)


class PromptScorer:
    """Scores the prompt tokens that a step's tokens predict, for the sequences that ask."""

    def __init__(self, rank: Rank, device: Device, output: Output, tokens: Tensor) -> None:
        self._rank, self._device, self._output, self._tokens = rank, device, output, tokens

    def __call__(self, hidden: Tensor, step: HostChunks) -> Scores | None:
        options = step.options
        asked = options["prompt_logprobs"] != NO_LOGPROBS
        if not asked.any():
            return None
        chunks = np.repeat(np.arange(len(asked)), step.counts)  # of each token
        positions = np.arange(len(chunks)) + (step.positions + step.counts - step.ends)[chunks]
        places = np.flatnonzero(asked[chunks] & (positions + 1 < options["prompt_tokens"][chunks]))
        if not len(places):
            return None
        rows, options = step.rows[chunks[places]], options.take(chunks[places])
        following = rows.astype(np.int64) * self._tokens.shape[1] + positions[places] + 1
        indices, targets, adapters = self._device.upload(places, following, options["adapter"])
        hidden, token_ids = hidden.index_select(0, indices), self._tokens.take(targets)

        rank, vocabulary = self._rank, self._output.partition.total
        scores = Scores("prompt", rows, options["prompt_logprobs"], vocabulary, self._device)
        for first in range(0, len(places), rank.logit_rows):
            some = slice(first, first + rank.logit_rows)
            if rank.adapters:
                choose_adapters(rank, adapters[some])
            logits = self._output.all_logits(hidden[some])
            rank.kernels.score(logits, token_ids[some], scores.logprobs[some], scores.ids[some])
        scores.download(self._device)
        return scores
