"""What a PEFT adapter has retrained outright: whole modules, and single rows of a table."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline_kernels import IntegerFormat
from shardline_shard.errors import StartError
from shardline_shard.weights.checkpoint import Checkpoint, Stored
from shardline_shard.weights.partitions import Slice, whole

# PEFT loads a copy with one of these names into the base model's own tensor.
_WRAPPED = "base_layer.", "token_adapter.base_layer."
_ROWS = ".token_adapter.trainable_tokens_delta"


class Tie(NamedTuple):
    """The names of an embedding and a head that are one matrix in the base model."""

    table: str
    head: str


class Retrained:
    def __init__(self, checkpoint: Stored, config: dict[str, Any], title: str) -> None:
        self._checkpoint, self._title = checkpoint, title
        self._modules = config.get("modules_to_save") or []
        self._tokens = config.get("trainable_token_indices")
        if not _is_list_of(str, self._modules):
            raise StartError(
                f"{title} has modules_to_save {self._modules!r:.80}; it must be a list of names"
            )
        if self._tokens and not any(name.endswith(_ROWS) for name in checkpoint.names):
            raise StartError(f"{title} has trainable_token_indices, but no tensor for them")

    def copy_of(self, module: str, kind: str = "weight", tie: Tie | None = None) -> str | None:
        """The name of its own version of a module's weight or bias, if it has one."""
        names = [f"{module}.{wrapper}{kind}" for wrapper in ("", *_WRAPPED)]
        found = next(filter(self._checkpoint.has, names), None)
        if not found and f".{module}".endswith(tuple(f".{each}" for each in self._modules)):
            raise StartError(f"{self._title} has no tensor {names[0]}, but modules_to_save has it")
        shared = (f"{each}.{wrapper}{kind}" for each in tie or () for wrapper in _WRAPPED)
        return found or next(filter(self._checkpoint.has, shared), None)

    def float_type(self, piece: Slice, base: Checkpoint, tie: Tie | None) -> torch.dtype | None:
        """One that holds its version of a matrix, or None if that is the base model's."""
        if self._rows_of(piece.name, tie):
            return torch.float32
        if not (copy := self.copy_of(piece.name, tie=tie)):
            return None
        # PEFT also saves a table that was only adapted or resized, in case training changed it.
        is_spare = not self._modules and all(
            _is_unchanged(part, base, self._read(copy, part)) for part in piece.in_parts()
        )
        return None if is_spare else self._read(copy, piece).dtype

    def matrix(self, piece: Slice, base: Checkpoint, tie: Tie | None, dtype: torch.dtype) -> Tensor:
        copy = self.copy_of(piece.name, tie=tie)
        values = (self._read(copy, piece) if copy else base.floats(piece)).to(dtype, copy=True)
        if name := self._rows_of(piece.name, tie):
            places = torch.tensor(self._token_ids(name, tie)) - piece.outputs.start
            rows = self._checkpoint.read(name, whole(len(places)), piece.inputs)
            own = (places >= 0) & (places < len(values))
            values[places[own]] = rows[own].to(values)
        if not values.isfinite().all():  # Zero times these would spoil other requests' tokens.
            raise StartError(f"{self._title} has values of {piece.name} that are not finite")
        return values

    def _read(self, copy: str, piece: Slice) -> Tensor:
        if piece.transposed:
            return self._checkpoint.read(copy, piece.inputs, piece.outputs).T
        outputs = piece.outputs
        if piece.role == "vocabulary":  # It may have appended tokens.
            outputs = replace(
                outputs, total=max([outputs.total, *self._checkpoint.shape(copy)[:1]])
            )
        return self._checkpoint.read(copy, outputs, piece.inputs)

    def _rows_of(self, module: str, tie: Tie | None) -> str | None:
        """A tied head takes the embedding's, unless it has its own."""
        names = module + _ROWS, (tie.table if tie else module) + _ROWS
        return next(filter(self._checkpoint.has, names), None)

    def _token_ids(self, rows: str, tie: Tie | None) -> list[int]:
        token_ids: Any = self._tokens
        if isinstance(token_ids, dict):
            names = filter(self._checkpoint.has, [rows, tie.table + _ROWS] if tie else [rows])
            modules = [self._checkpoint.names[name].removesuffix(_ROWS) for name in names]
            lists = (
                ids for each in modules for end, ids in token_ids.items() if each.endswith(end)
            )
            token_ids = next(lists, None)
        if not (
            token_ids and _is_list_of(int, token_ids) and all(0 <= n < 2**31 for n in token_ids)
        ):
            raise StartError(
                f"{self._title} has trainable_token_indices {self._tokens!r:.80}; it must list the "
                f"token ids of {rows}"
            )
        return list(token_ids)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _is_unchanged(piece: Slice, base: Checkpoint, copy: Tensor) -> bool:
    if base.made_up:
        return True
    format, ours, theirs = base.format(piece), base.floats(piece).cpu(), copy.float()
    if isinstance(format, IntegerFormat):
        error = (ours - theirs).norm(dim=1)
        return bool((error <= theirs.norm(dim=1) * 2 / format.zero + 1e-5).all())
    return torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7)  # It may be in another 16-bit type.
