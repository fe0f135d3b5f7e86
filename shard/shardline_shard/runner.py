"""Runs one step: lay out its tokens, run the model, sample, score."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardline_kernels import Placement
from shardline_protos import PAGE_TOKENS
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Collective
from shardline_shard.layers.rank import Rank
from shardline_shard.models.interface import Model
from shardline_shard.rows import Row, RowTable
from shardline_shard.sampler import Draw, Sampler

Recorder = Callable[[Callable[[], object]], Callable[[], None]]
"""Captures the kernel calls that a function makes, and returns a function that replays them."""

_RECORD_UP_TO = 128  # tokens; a larger step is so long that Python's share of it is lost in it
_SCORE_AT_ONCE = 32  # prompt tokens, each of which takes a whole vocabulary of logits


class Runner:
    def __init__(self, model: Model, rank: Rank, capacity: wire.Capacity, record: Recorder | None):
        self.capacity = capacity
        self._model, self._rank, self._record = model, rank, record
        self._rows = RowTable(capacity, rank.device)
        self._sampler = Sampler(rank, model.output)
        kv_heads = len(model.heads.kv) // model.heads.size
        self._caches = [
            rank.kernels.new_cache(capacity.pages, PAGE_TOKENS, kv_heads, model.heads.size)
            for _ in model.layers
        ]
        # Each token's row, position and id. A recorded step reads them from these same addresses.
        self._inputs = self._rows.tokens.new_empty(3, capacity.step_tokens)
        self._recordings: dict[int, tuple[Callable[[], None], Tensor]] = {}

    def join(self, collective: Collective) -> None:
        """Swaps the collective. Rows and pages need no clearing: the router starts them afresh."""
        self._rank.collective.close()
        self._rank.collective = collective
        self._recordings.clear()

    def run(self, step: wire.Step) -> wire.StepResult:
        self._rows.update(step)
        rows, starts, counts = step.rows[:], step.starts[:], step.counts[:]
        hidden = self._forward(self._lay_out(rows, starts, counts))

        result = wire.StepResult(number=step.number)
        draws, last_tokens, masks = [], [], dict(step.masks)
        for index, start, count, end in zip(rows, starts, counts, accumulate(counts), strict=True):
            row = self._rows[index]
            if row.prompt_logprobs is not None:
                self._score_prompt(row, start, hidden[end - count : end], result)
            samples = start + count >= row.admitted_tokens
            result.counts.append(int(samples))
            if samples:
                draws.append(Draw(row, start + count, masks.get(index)))
                last_tokens.append(end - 1)
        if draws:
            self._sample(
                hidden if len(draws) == len(hidden) else hidden[last_tokens], draws, result
            )
        return result

    def _lay_out(self, rows: list[int], starts: list[int], counts: list[int]) -> int:
        tokens = sum(counts)
        first_tokens = np.cumsum(counts) - counts
        layout = np.repeat([rows, starts - first_tokens], counts, axis=1)
        layout[1] += np.arange(tokens)
        inputs = self._inputs[:, :tokens]
        inputs[:2] = torch.from_numpy(layout)
        inputs[2] = self._rows.tokens[inputs[0], inputs[1]]
        return tokens

    def _forward(self, tokens: int) -> Tensor:
        def eager() -> Tensor:
            rows, positions, ids = self._inputs[:, :tokens]
            return self._model(ids, Placement(positions, rows, self._rows.pages), self._caches)

        if not (self._record and self._rank.collective.recordable and tokens <= _RECORD_UP_TO):
            return eager()
        if tokens not in self._recordings:
            returned: list[Tensor] = []
            replay = self._record(lambda: returned.append(eager()))
            self._recordings[tokens] = replay, returned[0]
        replay, hidden = self._recordings[tokens]
        replay()
        return hidden

    def _sample(self, hidden: Tensor, draws: list[Draw], result: wire.StepResult) -> None:
        ids, logprobs = self._sampler(hidden, draws)
        # The next step is already planned, and reads its input here. The router ends a sequence
        # that has no token, but until then it needs a valid one.
        places = [draw.row.index for draw in draws], [draw.position for draw in draws]
        self._rows.tokens[places] = ids.clamp(min=0)
        result.token_ids.extend(ids.tolist())
        for index, values in logprobs.items():
            row = draws[index].row
            entry = _entry(values, result.token_ids[index], row.logprobs or 0)
            result.scores[row.index].output.append(entry)

    def _score_prompt(self, row: Row, start: int, hidden: Tensor, result: wire.StepResult) -> None:
        predicted = row.tokens[start + 1 : row.prompt_tokens][: len(hidden)].tolist()
        for first in range(0, len(predicted), _SCORE_AT_ONCE):
            token_ids = predicted[first : first + _SCORE_AT_ONCE]
            logits = self._model.output.all_logits(hidden[first : first + len(token_ids)])
            result.scores[row.index].prompt.extend(
                _entry(values.log_softmax(0), token_id, row.prompt_logprobs or 0)
                for values, token_id in zip(logits, token_ids, strict=True)
            )


def _entry(logprobs: Tensor, token_id: int, alternatives: int) -> api.TokenLogprobs:
    entry = api.TokenLogprobs(token_id=token_id, logprob=float(logprobs[token_id]))
    values, ids = logprobs.topk(alternatives)
    for value, other in zip(values.tolist(), ids.tolist(), strict=True):
        entry.top.add(token_id=other, logprob=value)
    return entry
