"""The CPU. Activations are float32 between ops, so `--dtype` only says how weights are stored."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from shardline_kernels import cpu
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.cpu.forming import form_collective
from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices.host import HostDevice
from shardline_shard.devices.interface import Bucket, Replay
from shardline_shard.errors import StartError
from shardline_shard.precision import Precision
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)


class CpuDevice(HostDevice):
    kernels = cpu

    def __init__(self, settings: ShardSettings) -> None:
        super().__init__(settings)
        if settings.kv_cache_dtype == "fp8":
            raise StartError("--kv-cache-dtype fp8 needs a GPU; on CPU it is float32 or float16")
        if (name := settings.kernels) != "auto":
            if name not in cpu.instruction_sets():
                runs = ", ".join(cpu.instruction_sets())
                raise StartError(f"--kernels is {name}; this processor runs {runs}")
            cpu.use_instruction_set(name)

    def precision(self, stored: torch.dtype, integers: bool) -> Precision:
        settings = self._settings
        wanted, cache = settings.activation_dtype, settings.kv_cache_dtype
        if wanted == "int8" and not integers:
            log.warning("--activation-dtype int8 needs integer weights: add --quantization int8")
        for_floats = torch.bfloat16 if wanted == "bfloat16" else torch.float32
        for_integers = torch.int8 if wanted in ("auto", "int8") else for_floats
        if cache == "auto":
            exact = (for_integers if integers else for_floats) == torch.float32
            cache = "float32" if exact else "float16"
        matrices = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
        return Precision(matrices, torch.float32, getattr(torch, cache), for_floats, for_integers)

    def form(self, epoch: Epoch) -> Collective:
        return form_collective(epoch, self._settings, can_share_memory=True)

    def buckets(self, capacity: wire.Capacity) -> list[Bucket]:
        """One is enough, since a replay here skips the padding."""
        return [Bucket(capacity.step_tokens, capacity.rows, decode_only=False)]

    def record(self, forward: Callable[[], Tensor], tokens: int) -> Replay:
        returned: list[Tensor] = []
        run_kernels = cpu.Recording(lambda: returned.append(forward()), tokens)

        def replay(tokens: int) -> Tensor:
            run_kernels(tokens)
            return returned[0]

        return replay

    def use_threads(self, count: int) -> None:
        cpu.set_threads(count)

    def ticks(self) -> int:
        return cpu.ticks()
