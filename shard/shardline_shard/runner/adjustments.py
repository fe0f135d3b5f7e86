"""Penalties, biases and masks: each a launch or two for a batch, and none if nobody asks."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from shardline_kernels import Biases, Penalties
from shardline_shard.devices.interface import Array, Device
from shardline_shard.runner.rows import NO_BIAS, RowTable


class Adjustments:
    def __init__(self, device: Device, table: RowTable) -> None:
        self._device, self._table = device, table
        self._uploaded_for: tuple[bytes, int] | None = None
        self._penalties: Penalties | None = None
        self._biases: Biases | None = None

    def apply(
        self, logits: Tensor, rows: Array, positions: Tensor, masks: Mapping[int, bytes]
    ) -> None:
        """`rows` and `positions` are those of the draws, and `masks` go by draw."""
        kernels, table = self._device.kernels, self._table
        if self._uploaded_for != (batch := (rows.tobytes(), table.admissions)):
            self._uploaded_for = batch
            self._upload(rows)
        if self._penalties:
            kernels.penalize(logits, self._penalties, positions, table.tokens)
        if self._biases:
            kernels.add_biases(logits, self._biases, positions)
        if masks:
            size = -(-logits.shape[1] // 8)
            each = [np.frombuffer(m[:size].ljust(size, b"\0"), np.uint8) for m in masks.values()]
            draws, bits = self._device.upload(np.array([*masks], np.int32), each)
            kernels.apply_masks(logits, draws, bits.view(-1, size))

    def _upload(self, rows: Array) -> None:
        """What does not change for as long as the same sequences draw together."""
        options, upload = self._table.options.take(rows), self._device.upload
        self._penalties = self._biases = None
        if len(draws := np.flatnonzero(options["penalized"]).astype(np.int32)):
            names = "prompt_tokens", "repetition", "presence", "frequency"
            columns = (options[name][draws] for name in names)
            self._penalties = Penalties(*upload(draws, rows[draws], *columns))
        draws = np.flatnonzero(options["bias"] != NO_BIAS).astype(np.int32)
        if len(draws) and (held := self._table.biases):
            slots, ends = options["bias"][draws], options["banned_until"][draws]
            self._biases = Biases(held.values, *upload(draws, slots, ends))
