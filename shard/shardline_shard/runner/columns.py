"""What the host tells a recording: columns of numbers, at addresses that never change."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline_shard.devices.interface import Array, Device


class Columns:
    def __init__(self, device: Device, length: int, **padding: np.number[Any]) -> None:
        """Each keyword makes a column of its type. Give the widest first, so that all align."""
        self._device = device
        self._blank = np.concatenate([np.full(length, x).view(np.uint8) for x in padding.values()])
        self._staged = self._blank.copy()
        self._sent = torch.empty(len(self._blank), dtype=torch.uint8, device=device.place)
        self._on_host, on_device, start = {}, {}, 0
        for name, x in padding.items():
            span = slice(start, start := start + length * x.itemsize)
            self._on_host[name] = self._staged[span].view(x.dtype)
            on_device[name] = self._sent[span].view(getattr(torch, x.dtype.name))
        self._first = cache(lambda count: {name: x[:count] for name, x in on_device.items()})

    def write(self, **columns: Array) -> None:
        """In one copy. Whatever is not given is padding."""
        self._staged[:] = self._blank
        for name, values in columns.items():
            self._on_host[name][: len(values)] = values
        self._device.write(self._sent, self._staged)

    def first(self, count: int) -> dict[str, Tensor]:
        return self._first(count)
