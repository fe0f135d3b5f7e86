"""The GPU's kernels in Triton's interpreter: very slow, but with no GPU and no C++ extension."""

import os

import torch

from shardline_shard.collectives.cpu.forming import form_collective
from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices.host import HostDevice
from shardline_shard.precision import Precision, uniform
from shardline_shard.settings import ShardSettings


class InterpreterDevice(HostDevice):
    volatile = True

    def __init__(self, settings: ShardSettings) -> None:
        super().__init__(settings)
        os.environ["TRITON_INTERPRET"] = "1"  # read as the kernels are defined
        from shardline_kernels import gpu

        self.kernels = gpu

    def precision(self, stored: torch.dtype, integers: bool) -> Precision:
        return uniform(torch.float32, self._settings)  # Its bfloat16 arithmetic is wrong.

    def form(self, epoch: Epoch) -> Collective:
        return form_collective(epoch, self._settings, can_share_memory=False)
