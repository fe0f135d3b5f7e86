"""Queues one step on the device: run the model, score, sample. It never waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.adjustments import Draw
from shardline_shard.collectives.interface import Collective
from shardline_shard.devices.interface import Device
from shardline_shard.forward import Forward
from shardline_shard.layers.lora import choose_adapters
from shardline_shard.layers.rank import Rank
from shardline_shard.models.interface import Model
from shardline_shard.rows import Row, RowTable
from shardline_shard.sampler import Sampler
from shardline_shard.scoring import Scores
from shardline_shard.stopwatch import Stopwatch

SCORE_AT_ONCE = 32  # prompt tokens, each of which takes a whole vocabulary of logits


@dataclass
class Launched:
    """A step on its way through the device."""

    step: wire.Step
    stopwatch: Stopwatch
    done: Callable[[], bool] = field(init=False)
    counts: list[int] = field(default_factory=list)
    token_ids: Tensor | None = None
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)  # by row
    scored_rows: list[int] = field(default_factory=list)
    output_scores: Scores | None = None

    def result(self) -> wire.StepResult:
        """Only once it is done."""
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()
        result = wire.StepResult(number=self.step.number, counts=self.counts, token_ids=token_ids)
        for row, scores in self.prompt_scores:
            result.scores[row].prompt.extend(scores)
        for row, entry in zip(self.scored_rows, self.output_scores or (), strict=True):
            result.scores[row].output.append(entry)
        return result


class Runner:
    def __init__(
        self, model: Model, rank: Rank, device: Device, capacity: wire.Capacity, eager: bool
    ) -> None:
        self.capacity = capacity
        digests = [rank.checkpoint.fingerprint, *(a.checkpoint.fingerprint for a in rank.adapters)]
        types = rank.weight_dtype, rank.dtype, rank.cache_dtype, rank.place.type
        self.weights = " ".join([*digests, *map(str, types)])
        self._model, self._rank, self._device = model, rank, device
        self._rows = RowTable(capacity, device)
        self._forward = Forward(model, rank, device, self._rows, capacity, eager)
        self._sampler = Sampler(rank, device, model.output, self._rows.tokens)

    @property
    def collective(self) -> Collective:
        return self._rank.collective

    def join(self, collective: Collective) -> None:
        """Swaps the collective. Rows and pages need no clearing: the router starts them afresh."""
        if self._rank.size > 1:
            self._forward.forget_recordings()  # first, since NCCL's abort waits for them to go
        self._rank.collective.close()
        self._rank.collective = collective

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        self._forward.record_ahead(on_progress)

    def launch(self, step: wire.Step) -> Launched:
        traced = bool(step.traceparent or step.recorded)
        launched = Launched(step, stopwatch := Stopwatch(self._device, self.collective, traced))
        self._rows.update(step)
        chunks = step.rows[:], step.starts[:], step.counts[:]
        forward = self._forward.prepare(*chunks)
        stopwatch.lap()
        hidden = forward()
        stopwatch.lap()
        self._sample(hidden, *chunks, launched)
        stopwatch.lap()
        launched.done = self._device.fence()
        return launched

    def _sample(
        self,
        hidden: Tensor,
        rows: list[int],
        starts: list[int],
        counts: list[int],
        launched: Launched,
    ) -> None:
        draws, last_tokens, masks = [], [], dict(launched.step.masks)
        for index, start, count, end in zip(rows, starts, counts, accumulate(counts), strict=True):
            row = self._rows[index]
            if row.prompt_logprobs is not None:
                self._score_prompt(row, start, hidden[end - count : end], launched)
            samples = start + count >= row.admitted_tokens
            launched.counts.append(int(samples))
            if samples:
                draws.append(Draw(row, start + count, masks.get(index)))
                last_tokens.append(end - 1)
        if draws:
            if len(draws) < len(hidden):
                hidden = hidden[self._device.upload(np.array(last_tokens))]
            self._adapt_logits([draw.row for draw in draws])
            token_ids, launched.output_scores = self._sampler(hidden, draws)
            launched.token_ids = self._device.download(token_ids)
            launched.scored_rows = [d.row.index for d in draws if d.row.logprobs is not None]

    def _adapt_logits(self, rows: list[Row]) -> None:
        if self._rank.adapters:
            choices = np.array([row.adapter for row in rows], np.int32)
            choose_adapters(self._rank, self._device.upload(choices))

    def _score_prompt(self, row: Row, start: int, hidden: Tensor, launched: Launched) -> None:
        predicted = self._rows.tokens[row.index, start + 1 : row.prompt_tokens][: len(hidden)]
        for first in range(0, len(predicted), SCORE_AT_ONCE):
            token_ids = predicted[first : first + SCORE_AT_ONCE]
            self._adapt_logits([row] * len(token_ids))
            logits = self._model.output.all_logits(hidden[first : first + len(token_ids)])
            alternatives = [row.prompt_logprobs or 0] * len(token_ids)
            scores = Scores(logits.log_softmax(1), token_ids, alternatives, self._device)
            launched.prompt_scores.append((row.index, scores))
