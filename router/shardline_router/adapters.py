"""The LoRA adapters that requests can name."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from shardline_protos import wire_pb2 as wire


@dataclass(eq=False)
class LiveAdapter:
    """One that was loaded as the server ran. A group holds it in a slot while it is needed."""

    spec: wire.Adapter
    files: list[wire.WeightFile] = field(default_factory=list)  # once a group has loaded it
    error: str = ""  # why the last group to try could not

    @cached_property
    def digest(self) -> str:
        """Of all that its pages depend on. Ask only once it has files."""
        parts = self.spec.config_json, *(file.digest for file in self.files)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def encode(self) -> wire.Model:
        return wire.Model(adapters=[self.spec], files=self.files)


class Adapters:
    def __init__(self, fixed: list[wire.Adapter]) -> None:
        """`fixed` are those of --lora, which every group always holds."""
        self._fixed = fixed
        self.by_name: dict[str, int | LiveAdapter] = {
            each.name: number for number, each in enumerate(fixed, 1)
        }

    def __iter__(self) -> Iterator[wire.Adapter]:
        for each in self.by_name.values():
            yield each.spec if isinstance(each, LiveAdapter) else self._fixed[each - 1]

    def save(self, updates: wire.Updates) -> None:
        del updates.adapters[:], updates.unloaded[:], updates.fixed[:]
        updates.fixed.extend(self._fixed)
        kept = self.by_name.values()
        updates.adapters.extend(each.encode() for each in kept if isinstance(each, LiveAdapter))
        updates.unloaded.extend(each.name for n, each in enumerate(self._fixed, 1) if n not in kept)

    def restore(self, updates: wire.Updates) -> None:
        for name in updates.unloaded:
            self.by_name.pop(name, None)
        for each in updates.adapters:
            self.by_name[each.adapters[0].name] = LiveAdapter(each.adapters[0], each.files[:])
