"""Reads shares of tensors, and refuses a checkpoint that does not match its config."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.weights.files import fingerprint
from shardline_shard.weights.shares import Share

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint(Protocol):
    fingerprint: str

    def read(self, name: str, *shares: Share) -> Tensor:
        """One share for each dimension. The result may be a view of a file: copy what is kept."""

    def check_all_read(self, ignorable: str) -> None: ...


class Safetensors:
    def __init__(self, paths: list[Path], prefix: str, on_progress: Callable[[float], None]):
        """`prefix` is dropped from names: checkpoints of one family come with and without it."""
        self._on_progress = on_progress
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _open(path) as file:
                names = file.keys()
            self._places |= {name.removeprefix(prefix): (path, name) for name in names}
        self._unread = set(self._places)
        self.fingerprint = fingerprint(paths)

    def read(self, name: str, *shares: Share) -> Tensor:
        if name not in self._places:
            raise StartError(f"the checkpoint has no tensor {name}, which its config calls for")
        path, stored_name = self._places[name]
        # Opened afresh each time, or every page read would stay mapped until the load ends.
        with _open(path) as file:
            stored, expected = file.get_slice(stored_name), [share.total for share in shares]
            if stored.get_shape() != expected:
                raise StartError(
                    f"{stored_name} in {path} has shape {stored.get_shape()}; "
                    f"the config calls for {expected}"
                )
            tensor: Tensor = file.get_tensor(stored_name)  # mapped, and read only where touched
        if tensor.dtype not in _FLOATS:
            raise StartError(f"{stored_name} in {path} is {tensor.dtype}, which is not supported")
        self._unread.discard(name)
        self._on_progress(1 - len(self._unread) / len(self._places))
        return tensor[tuple(slice(share.start, share.stop) for share in shares)]

    def check_all_read(self, ignorable: str) -> None:
        if extra := sorted(name for name in self._unread if not re.fullmatch(ignorable, name)):
            raise StartError(
                f"the checkpoint has {len(extra)} tensors that its config has no use for, "
                f"such as {', '.join(extra[:3])}"
            )


class RandomWeights:
    """The same numbers at every start, so that a restarted shard carries on as it was."""

    fingerprint = "random"

    def __init__(
        self, dtype: torch.dtype, place: torch.device, on_progress: Callable[[float], None]
    ) -> None:
        self._dtype, self._place = dtype, place
        self._on_progress = on_progress

    def read(self, name: str, *shares: Share) -> Tensor:
        self._on_progress(0)
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(f"{name}{shares}".encode()))
        tensor = torch.empty(
            [len(share) for share in shares], dtype=self._dtype, device=self._place
        )
        return tensor.uniform_(-0.05, 0.05, generator=generator)

    def check_all_read(self, ignorable: str) -> None:
        """There is nothing but what was asked for."""


class Tally:
    """Counts what a model asks for, and gives it shapes with no data."""

    fingerprint = ""

    def __init__(self) -> None:
        self.elements = 0

    def read(self, name: str, *shares: Share) -> Tensor:
        tensor = torch.empty([len(share) for share in shares], device="meta")
        self.elements += tensor.numel()
        return tensor

    def check_all_read(self, ignorable: str) -> None:
        """There is nothing but what was asked for."""


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StartError(
            f"the weight file {path} is truncated or damaged ({error}); fetch it again"
        ) from None
    except OSError as error:
        raise StartError(f"cannot read the weight file {path}: {error}") from None
