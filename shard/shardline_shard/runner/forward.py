"""Runs the model over a step's tokens, by replaying the recording of the least bucket that fits.

A recording knows only its bucket's shapes. Which sequences the step has, their lengths and their
pages are all read on the device, so prompts and streams replay alike, in any mix.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import partial

import numpy as np
from torch import Tensor

from shardline_kernels import Batch, Chunks, Inputs
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Bucket, Device, Replay
from shardline_shard.layers.caches import Cache
from shardline_shard.models.interface import Model
from shardline_shard.runner.caches import CacheLayout, Pool
from shardline_shard.runner.columns import Columns
from shardline_shard.runner.rows import HostChunks, RowTable


class Forward:
    def __init__(
        self,
        model: Model,
        layout: CacheLayout,
        pages: Pool,
        device: Device,
        rows: RowTable,
        capacity: wire.Capacity,
    ) -> None:
        self._model, self._device, self._rows = model, device, rows
        self._caches = list(zip(layout.by_layer(pages), layout.tables, strict=True))
        padding = {"starts": np.int32(0), "rows": np.int32(rows.spare), "adapters": np.int32(-1)}
        if layout.recurrent:
            padding |= {"sources": np.int32(0), "targets": np.int32(0)}
        self._chunks = Columns(device, capacity.rows + 1, **padding)
        self._inputs = rows.tokens.new_empty(len(fields(Inputs)), capacity.step_tokens)
        self._buckets = device.buckets(capacity)
        self._replays: dict[Bucket, Replay] = {}
        self._prepared: tuple[HostChunks, Callable[[], Tensor]] | None = None

    def prepare(self, step: HostChunks) -> Callable[[], Tensor]:
        """Returns a function that gives each token's last hidden state, and perhaps padding."""
        if not (self._prepared and self._prepared[0] is step):
            self._prepared = step, self._prepare(step)
        return self._prepared[1]

    def _prepare(self, step: HostChunks) -> Callable[[], Tensor]:
        sequences, tokens = len(step.rows), int(step.ends[-1])
        starts = np.full(self._rows.spare + 1, tokens)
        starts[:sequences] = step.ends - step.counts
        slots = (
            {"sources": step.states[:, 0], "targets": step.states[:, 1]} if len(step.states) else {}
        )
        self._chunks.write(starts=starts, rows=step.rows, adapters=step.options["adapter"], **slots)
        exact = Bucket(tokens, sequences, decode_only=tokens == sequences)
        for bucket, replay in self._replays.items():
            if bucket.holds(exact):
                return partial(replay, tokens)
        return partial(self._run, exact)

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        """The largest first, so that the rest fit in the memory that it took."""
        self._chunks.write()
        replays = {}
        for bucket in reversed(self._buckets):
            replays[bucket] = self._device.record(partial(self._run, bucket), bucket.tokens)
            on_progress(len(replays) / len(self._buckets))
        self._replays = dict(reversed(replays.items()))

    def forget_recordings(self) -> None:
        self._replays, self._prepared = {}, None

    def _run(self, bucket: Bucket) -> Tensor:
        columns = self._chunks.first(bucket.sequences + 1)
        chunks = Chunks(columns["starts"], columns["rows"], columns["adapters"])
        states = (columns["sources"], columns["targets"]) if "sources" in columns else None
        inputs = Inputs(*self._inputs[:, : bucket.tokens])
        model, rows = self._model, self._rows
        model.rank.kernels.expand_chunks(chunks, rows.tokens, rows.lengths, inputs)
        model.choose_adapters(inputs.adapters)
        batches = [
            Batch(
                inputs.positions,
                inputs.rows,
                pages,
                chunks.starts,
                bucket.decode_only,
                states,
                rows.rope_offsets,
            )
            for pages in rows.pages
        ]
        caches = [Cache(data, batches[table]) for data, table in self._caches]
        return model(inputs.ids, inputs.positions, caches)
