"""What the devices that compute in the host's own memory have in common."""

from collections.abc import Callable

import torch

from shardline_shard import host
from shardline_shard.devices.interface import Device
from shardline_shard.errors import StartError, gibibytes
from shardline_shard.settings import ShardSettings


class HostDevice(Device):
    place = torch.device("cpu")
    step_tokens, rows, cache_tokens = 256, 128, 65_536

    def __init__(self, settings: ShardSettings) -> None:
        self._settings = settings

    def prepare(self, weight_bytes: int, dtype: torch.dtype, width: int, ranks: int) -> None:
        if weight_bytes > (free := host.free_memory()):
            raise self.lacks_room("the weights", weight_bytes, free)

    def cache_room(self, warm_up: Callable[[], None]) -> int:
        # Pages are committed only when first written, so free memory does not show other claims.
        sharers = 1 if self._settings.kv_cache_tokens else 2 * self._settings.tp
        return host.free_memory() // sharers

    def lacks_room(self, what: str, needed: int, available: int) -> Exception:
        return StartError(
            f"rank {self._settings.rank} needs {gibibytes(needed)} for {what}, and has "
            f"{gibibytes(available)}; give it more memory, or spread more ranks (--tp) over hosts"
        )
