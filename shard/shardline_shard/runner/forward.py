"""Runs the model over a step's tokens, by replaying the recording of the least bucket that fits.

A recording knows only its bucket's shapes. Which sequences the step has, their lengths and their
pages are all read on the device, so prompts and streams replay alike, in any mix.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_kernels import Batch, Chunks, Inputs
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Bucket, Device, Replay
from shardline_shard.layers.caches import Cache, RecurrentState
from shardline_shard.models.interface import Model
from shardline_shard.runner.columns import Columns
from shardline_shard.runner.rows import HostChunks, RowTable


class Pass(NamedTuple):
    """A model's way through a step: the target's, or one of a drafter's."""

    model: Model
    run: Callable[[Tensor, Tensor, list[Cache]], Tensor]  # takes ids, positions and caches
    caches: list[tuple[Tensor, int]]  # each layer's, and its page table
    tokens: Tensor  # each row's, by position
    lengths: Tensor  # how many of those it has computed
    buckets: list[Bucket]


class Forward:
    def __init__(self, way: Pass, device: Device, rows: RowTable, capacity: wire.Capacity) -> None:
        self._pass, self._device, self._rows = way, device, rows
        padding = {"starts": np.int32(0), "rows": np.int32(rows.spare), "adapters": np.int32(-1)}
        self._draft_states: Columns | None = None
        if any(isinstance(spec, RecurrentState) for spec in way.model.cache_specs):
            padding |= {"sources": np.int32(0), "targets": np.int32(0)}
            # A step with drafts has no more tokens than draws.
            self._draft_states = Columns(device, capacity.draws, slots=np.int32(-1))
            self._draft_states.write()
        self._chunks = Columns(device, capacity.rows + 1, **padding)
        self._inputs = rows.tokens.new_empty(len(fields(Inputs)), capacity.step_tokens)
        same_tables = way.model.short_tokens == capacity.short_tokens
        self._rope_offsets, self._draws = rows.rope_offsets if same_tables else None, capacity.draws
        self._replays: dict[Bucket, Replay] = {}
        self._prepared: tuple[HostChunks, Callable[[], Tensor]] | None = None
        self._had_drafts = False

    def prepare(self, step: HostChunks) -> Callable[[], Tensor]:
        """Returns a function that gives each token's last hidden state, and perhaps padding."""
        if not (self._prepared and self._prepared[0] is step):
            self._prepared = step, self._prepare(step)
        return self._prepared[1]

    def _prepare(self, step: HostChunks) -> Callable[[], Tensor]:
        sequences, tokens = len(step.rows), int(step.ends[-1])
        starts = np.full(self._rows.spare + 1, tokens)
        starts[:sequences] = step.ends - step.counts
        slots = {}
        if self._draft_states and len(step.states):
            slots = {"sources": step.states[:, 0], "targets": step.states[:, 1]}
            self._write_draft_states(self._draft_states, step.draft_states)
        self._chunks.write(starts=starts, rows=step.rows, adapters=step.options["adapter"], **slots)
        exact = Bucket(tokens, sequences, decode_only=tokens == sequences)
        for bucket, replay in self._replays.items():
            if bucket.holds(exact):
                return partial(replay, tokens)
        return partial(self._run, exact)

    def _write_draft_states(self, columns: Columns, slots: Array | None) -> None:
        if slots is not None or self._had_drafts:
            columns.write(**{} if slots is None else {"slots": slots})
        self._had_drafts = slots is not None

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        """The largest first, so that the rest fit in the memory that it took."""
        self._chunks.write()
        if self._draft_states:
            self._write_draft_states(self._draft_states, None)
        replays, buckets = {}, self._pass.buckets
        for bucket in reversed(buckets):
            replays[bucket] = self._device.record(partial(self._run, bucket), bucket.tokens)
            on_progress(len(replays) / len(buckets))
        self._replays = dict(reversed(replays.items()))

    def forget_recordings(self) -> None:
        self._replays, self._prepared = {}, None

    def _run(self, bucket: Bucket) -> Tensor:
        columns = self._chunks.first(bucket.sequences + 1)
        chunks = Chunks(columns["starts"], columns["rows"], columns["adapters"])
        states = (columns["sources"], columns["targets"]) if "sources" in columns else None
        inputs = Inputs(*self._inputs[:, : bucket.tokens])
        spare = self._draft_states.first(self._draws)["slots"] if self._draft_states else None
        model, run, caches, tokens, lengths, _ = self._pass
        model.rank.kernels.expand_chunks(chunks, tokens, lengths, inputs)
        model.choose_adapters(inputs.adapters)
        batches = [
            Batch(
                inputs.positions,
                inputs.rows,
                pages,
                chunks.starts,
                bucket.decode_only,
                states,
                self._rope_offsets,
                spare,
            )
            for pages in self._rows.pages
        ]
        return run(inputs.ids, inputs.positions, [Cache(data, batches[n]) for data, n in caches])
