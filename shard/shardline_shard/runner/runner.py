"""Queues one step on the device: run the model, score, sample. It never waits for the device."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Collective
from shardline_shard.devices.interface import Array, Device
from shardline_shard.layers.rank import Rank
from shardline_shard.models.interface import Model
from shardline_shard.runner.forward import Forward
from shardline_shard.runner.rows import HostChunks, RowTable
from shardline_shard.runner.sampler import Sampler
from shardline_shard.runner.scoring import PromptScorer, Scores
from shardline_shard.runner.stopwatch import Stopwatch


@dataclass
class Launched:
    """A step on its way through the device."""

    step: wire.Step
    stopwatch: Stopwatch
    done: Callable[[], bool]
    samples: Array  # whether each chunk does
    token_ids: Tensor | None  # with padding
    scores: list[Scores]

    def result(self) -> wire.StepResult:
        """Only once it is done."""
        counts = self.samples.view(np.uint8).tolist()
        token_ids = [] if self.token_ids is None else self.token_ids.tolist()[: sum(counts)]
        result = wire.StepResult(number=self.step.number, counts=counts, token_ids=token_ids)
        for scores in self.scores:
            scores.add_to(result)
        return result


class Runner:
    def __init__(
        self, model: Model, rank: Rank, device: Device, capacity: wire.Capacity, eager: bool
    ) -> None:
        self.capacity = capacity
        digests = [rank.checkpoint.fingerprint, *(a.checkpoint.fingerprint for a in rank.adapters)]
        types = rank.weight_dtype, rank.dtype, rank.cache_dtype, rank.place.type
        self.weights = " ".join([*digests, *map(str, types)])
        self._rank, self._device = rank, device
        self._eager, self._recorded = eager, False
        self._rows = RowTable(capacity, device)
        self._forward = Forward(model, rank, device, self._rows, capacity)
        self._sampler = Sampler(rank, device, model.output, self._rows)
        self._score_prompts = PromptScorer(rank, device, model.output, self._rows.tokens)

    @property
    def collective(self) -> Collective:
        return self._rank.collective

    def join(self, collective: Collective) -> None:
        """Swaps the collective. Rows and pages need no clearing: the router starts them afresh."""
        if self._rank.size > 1:  # First, since NCCL's abort waits for the graphs to go.
            self._forward.forget_recordings()
            self._sampler.forget_recordings()
            self._recorded = False
            gc.collect()  # A capture that failed may be held by the cycle in its traceback.
        self._rank.collective.close()
        self._rank.collective = collective

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        if not (self._eager or self._recorded) and self.collective.recordable:
            self._forward.record_ahead(on_progress)
            self._sampler.record_ahead(lambda: on_progress(1))
            self._recorded = True

    def launch(self, step: wire.Step) -> Launched:
        traced = bool(step.traceparent or step.recorded)
        stopwatch = Stopwatch(self._device, self.collective, traced)
        self._rows.update(step)
        chunks = HostChunks.of(step, self._rows)
        forward = self._forward.prepare(chunks)
        stopwatch.lap()
        hidden = forward()
        stopwatch.lap()

        prompt_scores, output_scores, token_ids = self._score_prompts(hidden, chunks), None, None
        lengths = chunks.positions + chunks.counts
        if (samples := lengths >= chunks.options["admitted_tokens"]).any():
            draws = chunks.ends[samples] - 1, chunks.rows[samples], lengths[samples]
            token_ids, output_scores = self._sampler(hidden, *draws, step.masks)
            token_ids = self._device.download(token_ids)
        stopwatch.lap()
        scores = [each for each in (prompt_scores, output_scores) if each]
        return Launched(step, stopwatch, self._device.fence(), samples, token_ids, scores)
