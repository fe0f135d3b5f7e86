"""The biases that sequences share, on the device.

Each is laid out as a row of logits when it comes. So a draw costs one addition of two vectors,
however many entries its bias has, and a step need only say which slot is whose.
"""

import numpy as np
import torch

from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Array, Device


class BiasTable:
    def __init__(self, device: Device, slots: int, vocabulary: int) -> None:
        self._device = device
        # As in `Biases`. A host commits memory only to the slots that get written.
        self.values = torch.empty(slots, 2, vocabulary, dtype=torch.float32, device=device.place)

    def write(self, slot: int, bias: wire.Bias) -> None:
        token_ids, values, banned = self._device.upload(
            _indices(bias.token_ids),
            np.frombuffer(bias.values, "<f4"),
            _indices(bias.banned_token_ids),
        )
        both = self.values[slot].zero_().index_copy_(1, token_ids, values.expand(2, -1))
        both[1].index_fill_(0, banned, -torch.inf)
        if bias.mask:
            mask = np.frombuffer(bias.mask, np.uint8)
            rows, masks = self._device.upload(np.arange(2, dtype=np.int32), [mask, mask])
            self._device.kernels.apply_masks(both, rows, masks.view(2, -1))


def _indices(token_ids: bytes) -> Array:
    return np.frombuffer(token_ids, "<i4").astype(np.int64)
