"""Hidden states to tokens. Every rank draws the same ones, so none has to be told.

It has two stages, which a GPU replays as graphs: find the logits, then pick from them. What only
some requests ask for comes between the two.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_kernels import REJECTED, Draws
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device, Replay
from shardline_shard.models.interface import Model
from shardline_shard.runner.adjustments import Adjustments
from shardline_shard.runner.columns import Columns
from shardline_shard.runner.rows import NO_BIAS, NO_LOGPROBS, HostChunks, RowTable, ends_of
from shardline_shard.runner.scoring import Scores

_ROW_OPTIONS = "seed", "adapter", "temperature", "top_k", "top_p", "min_p"


class _Shape(NamedTuple):
    draws: int
    all_logits: bool  # or just this rank's, of which only the winner is exchanged


class _Plan(NamedTuple):
    """All that follows from a step's chunks alone."""

    step: HostChunks
    chunks: Array  # that each draw is of
    rows: Array
    hidden: Tensor
    adjusted: bool
    all_logits: bool
    scored: Array  # which of the draws ask for scores
    alternatives: Array  # and with how many


class Sampled(NamedTuple):
    """A step's draws, on their way to the host."""

    chunks: Array  # that each is of
    token_ids: Tensor  # and then padding
    scored: Array  # which of the draws asked for scores
    scores: Scores | None

    def add_to(self, result: wire.StepResult) -> None:
        """Only once the step is done. `result.counts` is all zeros."""
        token_ids, counts = self.token_ids.tolist(), result.counts[:]
        for chunk, token_id in zip(self.chunks.tolist(), token_ids, strict=False):
            counts[chunk] += token_id != REJECTED
        del token_ids[len(self.chunks) :]
        result.counts[:] = counts
        result.token_ids.extend([each for each in token_ids if each != REJECTED])
        if self.scores:
            self.scores.add_to(result, np.array(token_ids)[self.scored] != REJECTED)


class Sampler:
    def __init__(
        self, model: Model, device: Device, table: RowTable, lengths: Tensor, most: int
    ) -> None:
        """For at most so many draws in a step. `lengths` says how far this model is in each row."""
        self._model, self._device, self._table, self._lengths = model, device, table, lengths
        self._rank, self._output = model.rank, model.output
        self._adjustments = Adjustments(device, table)
        self._columns = Columns(
            device,
            most,
            place=np.int64(0),  # of its hidden state in the step
            seed=np.int64(0),
            row=np.int32(table.spare),
            later=np.int32(0),  # how many of its sequence's draws follow it
            position=np.int32(0),  # which only the device knows
            adapter=np.int32(-1),
            temperature=np.float32(0),
            top_k=np.int32(0),
            top_p=np.float32(1),
            min_p=np.float32(0),
        )
        self._hidden = torch.zeros(
            most, model.output.width, dtype=model.rank.dtype, device=device.place
        )
        self._plan: _Plan | None = None
        self._buckets = device.draw_buckets(most)
        self._replays: dict[_Shape, tuple[Replay, Replay]] = {}

    def __call__(
        self, hidden: Tensor, step: HostChunks, masks: Mapping[int, bytes]
    ) -> Sampled | None:
        """Draws the step's tokens, and writes to their rows those that stand."""
        if not (self._plan and self._plan.step is step):
            self._plan = self._make_plan(step)
        if not (plan := self._plan):
            return None
        count, scored = len(plan.chunks), plan.scored
        columns = self._columns.first(count)
        torch.index_select(hidden, 0, columns["place"], out=plan.hidden)

        adjusted = plan.adjusted or bool(masks)
        find_logits, pick = self._stages(_Shape(count, adjusted or plan.all_logits))
        logits = find_logits(count)
        if len(scored):
            [indices] = self._device.upload(scored)
            unadjusted = logits.index_select(0, indices)
        if adjusted:
            self._adjustments.apply(logits, plan.rows, columns["position"], masks)
        ids = pick(count)
        if not len(scored):
            return Sampled(plan.chunks, self._device.download(ids), scored, None)

        size = logits.shape[1]
        scores = Scores("output", plan.rows[scored], plan.alternatives, size, self._device)
        drawn = ids.index_select(0, indices).clamp_(0, size - 1)
        self._rank.kernels.score(unadjusted, drawn, scores.logprobs, scores.ids)
        scores.download(self._device)
        return Sampled(plan.chunks, self._device.download(ids), scored, scores)

    def _make_plan(self, step: HostChunks) -> _Plan | None:
        chunks, later = ends_of(step.draws)
        if not len(chunks):
            return None
        rows, options = step.rows[chunks], step.options.take(chunks)
        from_rows = {name: options[name] for name in _ROW_OPTIONS}
        self._columns.write(place=step.ends[chunks] - 1 - later, row=rows, later=later, **from_rows)
        scored = np.flatnonzero(options["logprobs"] != NO_LOGPROBS)
        return _Plan(
            step,
            chunks,
            rows,
            hidden=self._hidden[: len(chunks)],
            adjusted=bool((options["penalized"] | (options["bias"] != NO_BIAS)).any()),
            all_logits=not self._output.is_split or bool(options["needs_all_logits"].any()),
            scored=scored,
            alternatives=options["logprobs"][scored],
        )

    def record_ahead(self, on_progress: Callable[[], None]) -> None:
        self._columns.write()
        record = self._device.record
        for draws in reversed(self._buckets):
            for shape in sorted({_Shape(draws, True), _Shape(draws, not self._output.is_split)}):
                find_logits, pick = partial(self._find_logits, shape), partial(self._pick, shape)
                self._replays[shape] = record(find_logits, draws), record(pick, draws)
                on_progress()

    def forget_recordings(self) -> None:
        self._replays = {}

    def _stages(self, shape: _Shape) -> tuple[Replay, Replay]:
        if not self._replays:
            return lambda _: self._find_logits(shape), lambda _: self._pick(shape)
        bucket = next(draws for draws in self._buckets if draws >= shape.draws)
        return self._replays[_Shape(bucket, shape.all_logits)]

    def _find_logits(self, shape: _Shape) -> Tensor:
        columns = self._columns.first(shape.draws)
        ends = self._lengths.index_select(0, columns["row"])
        torch.sub(ends, columns["later"], out=columns["position"])
        self._model.choose_adapters(columns["adapter"])
        find = self._output.all_logits if shape.all_logits else self._output.own_logits
        return find(self._hidden[: shape.draws])

    def _pick(self, shape: _Shape) -> Tensor:
        columns, partition = self._columns.first(shape.draws), self._output.partition
        draws = Draws(**{field.name: columns[field.name] for field in fields(Draws)})
        scores, ids = torch.empty_like(draws.temperature), torch.empty_like(draws.position)
        logits, table = self._output.last_logits(shape.draws, shape.all_logits), self._table
        first_id = 0 if shape.all_logits else partition.start
        self._rank.kernels.sample(logits, first_id, draws, scores, ids)
        if not shape.all_logits:
            ids = self._best_of_ranks(scores, ids)
        rows, later = columns["row"], columns["later"]
        self._rank.kernels.commit(ids, rows, later, partition.total, table.tokens, self._lengths)
        return ids

    def _best_of_ranks(self, scores: Tensor, ids: Tensor) -> Tensor:
        """Ranks exchange their winners, not their logits. The lowest rank wins a tie."""
        winners = scores.new_empty(len(ids), self._rank.size * 2)
        # float32 holds any token id exactly.
        self._rank.collective.all_gather(torch.stack([scores, ids.float()], dim=1), winners)
        best = winners[:, 0::2].argmax(dim=1, keepdim=True)
        return winners[:, 1::2].gather(1, best).squeeze(1).int()
