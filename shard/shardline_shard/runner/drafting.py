"""Runs a drafter: a pass for each draft, which it samples with its target's noise and writes to the
row, where the target's forward pass finds it. The host never learns of it, and so never waits.

A draft model sees tokens only when it is to draft, so it costs nothing while it is not. A head
needs hidden states that last for just one step, so it absorbs every step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device
from shardline_shard.drafters.head import Head
from shardline_shard.models.interface import Model
from shardline_shard.runner.forward import Forward, Pass
from shardline_shard.runner.rows import NO_LOGPROBS, HostChunks, RowTable
from shardline_shard.runner.sampler import Sampler

_NO_STATES = np.empty((0, 2), np.int32)


class Drafted(NamedTuple):
    """A step's drafts, on their way to the host."""

    step: wire.Step
    passes: list[Tensor]  # the token ids that each drew
    done: Callable[[], bool]

    def message(self) -> wire.Drafts:
        """Only once it is done."""
        passes, depths = [ids.tolist() for ids in self.passes], self.step.drafting.depths
        drawn = (ids[n] for n, depth in enumerate(depths) for ids in passes[:depth])
        return wire.Drafts(number=self.step.number, token_ids=[max(each, 0) for each in drawn])


class Drafting:
    def __init__(
        self,
        model: Model,
        caches: list[tuple[Tensor, int]],
        device: Device,
        table: RowTable,
        capacity: wire.Capacity,
    ) -> None:
        self._device, self._table = device, table
        self._head = head = model if isinstance(model, Head) else None
        # How far it is in each row, and where its next draft goes. A head is a position behind.
        self._lengths = self._ends = torch.zeros_like(table.lengths)
        way = Pass(model, model, caches, table.tokens, self._lengths, device.buckets(capacity))
        self._absorb: Forward | None = None
        if head:
            self._ends = torch.zeros_like(table.lengths)
            self._last_features = head.features.new_zeros(len(table.lengths), head.width)
            way = way._replace(tokens=table.tokens[:, 1:])
            self._absorb = Forward(way._replace(run=head.absorb), device, table, capacity)
            way = way._replace(buckets=[b for b in way.buckets if b.decode_only] or way.buckets)
        self._forward = Forward(way, device, table, capacity)
        self._sampler = Sampler(model, device, table, self._ends, capacity.draws)

    def draft(self, plan: wire.Drafting) -> list[Tensor]:
        """Before the forward pass. Returns the token ids of each pass, once the device is there."""
        columns = plan.rows, plan.unseen, plan.counts, plan.depths
        rows, unseen, counts, depths = np.array(columns, np.int32)
        indices, back = self._device.upload(rows.astype(np.int64), unseen + bool(self._head))
        # `unseen` counts rejected drafts too, so it may reach back past the start.
        starts = (self._table.lengths.index_select(0, indices) - back).clamp_(min=0)
        self._lengths.index_copy_(0, indices, starts)
        if self._head:
            torch.index_select(
                self._last_features, 0, indices, out=self._head.features[: len(rows)]
            )

        passes, chunks = [], self._chunks(rows, counts, depths > 0)
        for depth in range(1, max(depths[0], 1) + 1):
            hidden = self._forward.prepare(chunks)()
            if self._head:
                torch.add(self._lengths, 1, out=self._ends)
            if sampled := self._sampler(hidden, chunks, {}):
                passes.append(sampled.token_ids)
            going_on = rows[depths > depth]
            if len(going_on) and len(going_on) != chunks.ends[-1]:
                chunks = self._chunks(going_on, ones := np.ones_like(going_on), ones)
        return passes

    def start(self, step: HostChunks) -> Callable[[], None] | None:
        """Call it before the forward pass, and what it returns, if anything, after sampling."""
        if not (self._head and self._absorb):
            return None
        self._lengths.copy_(self._table.lengths)
        return partial(self._take_in, self._absorb.prepare(step), self._head.features, step)

    def record_ahead(self, on_progress: Callable[[], None]) -> None:
        for forward in filter(None, (self._absorb, self._forward)):
            forward.record_ahead(lambda _: on_progress())
        self._sampler.record_ahead(on_progress)

    def forget_recordings(self) -> None:
        for forward in filter(None, (self._absorb, self._forward)):
            forward.forget_recordings()
        self._sampler.forget_recordings()

    def _take_in(self, absorb: Callable[[], Tensor], features: Tensor, step: HostChunks) -> None:
        """Then keeps the features of each row's last token that stands, to draft from."""
        absorb()
        rows, lasts = self._device.upload(step.rows.astype(np.int64), step.ends - 1)
        rejected = (self._lengths - self._table.lengths).index_select(0, rows)
        self._last_features.index_copy_(0, rows, features.index_select(0, lasts - rejected))

    def _chunks(self, rows: Array, counts: Array, draws: Array) -> HostChunks:
        options = self._table.options.take(rows)
        options["logprobs"] = NO_LOGPROBS
        return HostChunks(
            rows, counts, draws.astype(np.int32), counts.cumsum(), options, _NO_STATES
        )
