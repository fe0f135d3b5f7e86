"""Log-probabilities, from the device to the wire."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shardline_protos import MAX_LOGPROBS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device
from shardline_shard.models.interface import Model
from shardline_shard.runner.rows import NO_LOGPROBS, HostChunks, ends_of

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

    def add_to(self, result: wire.StepResult, which: Array | slice = slice(None)) -> None:
        """Only once the step is done."""
        logprobs, ids = self._both.numpy()[:, :, : 1 + self._alternatives.max()]
        columns = self._rows, self._alternatives, logprobs, ids.view(np.int32)
        for row, count, values, token_ids in zip(
            *(c[which].tolist() for c in columns), strict=True
        ):
            entries = getattr(result.scores[row], self._kind)
            add = entries.add(token_id=token_ids[0], logprob=values[0]).top.add
            for token_id, value in zip(token_ids[1 : 1 + count], values[1:], strict=False):
                add(token_id=token_id, logprob=value)


class PromptScorer:
    """Scores the prompt tokens that a step's tokens predict, for the sequences that ask."""

    def __init__(self, model: Model, device: Device, tokens: Tensor) -> None:
        self._model, self._device, self._tokens = model, device, tokens
        self._last: HostChunks | None = None

    def __call__(self, hidden: Tensor, step: HostChunks) -> Scores | None:
        if step is self._last:
            return None  # It only decodes.
        self._last, options = step, step.options
        asked = options["prompt_logprobs"] != NO_LOGPROBS
        if not asked.any():
            return None
        chunks, later = ends_of(step.counts)
        positions = (options["sent_tokens"] + step.counts)[chunks] - 1 - later
        places = np.flatnonzero(asked[chunks] & (positions + 1 < options["prompt_tokens"][chunks]))
        if not len(places):
            return None
        rows, options = step.rows[chunks[places]], options.take(chunks[places])
        following = rows.astype(np.int64) * self._tokens.shape[1] + positions[places] + 1
        indices, targets, adapters = self._device.upload(places, following, options["adapter"])
        hidden, token_ids = hidden.index_select(0, indices), self._tokens.take(targets)

        model, at_once = self._model, self._model.context.workspace.draws
        vocabulary = model.output.partition.total
        scores = Scores("prompt", rows, options["prompt_logprobs"], vocabulary, self._device)
        for first in range(0, len(places), at_once):
            some = slice(first, first + at_once)
            model.choose_adapters(adapters[some])
            logits = model.output.all_logits(hidden[some])
            model.rank.kernels.score(
                logits, token_ids[some], scores.logprobs[some], scores.ids[some]
            )
        scores.download(self._device)
        return scores
