"""Picks the reader for a model's weights, from its config and the settings."""

import re
from collections.abc import Callable
from types import SimpleNamespace

import torch

from shardline_kernels import Kernels
from shardline_protos import wire_pb2 as wire
from shardline_shard.errors import StartError
from shardline_shard.settings import Quantization
from shardline_shard.weights.checkpoint import Checkpoint, RandomWeights, Stored
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.partitions import Slice
from shardline_shard.weights.quantized import ggml
from shardline_shard.weights.quantized.columns import Columns
from shardline_shard.weights.quantized.config import encodings_of
from shardline_shard.weights.quantized.encoding import AnyFormat, IntegerEncoding
from shardline_shard.weights.quantizing import Method, Quantizing


class Readers:
    """Refuses what it can before any file is fetched."""

    def __init__(
        self, spec: wire.Model, config: SimpleNamespace, method: Quantization | None
    ) -> None:
        stated = getattr(config, "quantization_config", None) or {}
        self._config, self._is_gguf = config, bool(spec.gguf_files)
        self._ggml_type = stated.get("type") if self._is_gguf else None
        self._encodings = [] if self._is_gguf else encodings_of(stated)
        self.integers = bool(self._ggml_type or method in ("int4", "int8")) or any(
            isinstance(each, IntegerEncoding) for each in self._encodings
        )
        self._method = _to_apply(method, stated.get("quant_method"), self.integers)

    def made_up(self, dtype: torch.dtype, kernels: Kernels, place: torch.device) -> Checkpoint:
        return self._as_asked(RandomWeights(dtype, self._typical, place), kernels, place)

    def stored(
        self,
        files: list[WeightFile],
        prefix: str,
        arrange: Callable[[Stored, SimpleNamespace], None],
        kernels: Kernels,
        place: torch.device,
    ) -> Checkpoint:
        if not self._is_gguf:
            arrange(stored := Stored(files, prefix, self._encodings), self._config)
            return self._as_asked(stored, kernels, place)
        from shardline_shard.weights.gguf import Gguf  # Its library takes time and memory.

        return self._as_asked(Gguf(files, self._config), kernels, place)

    def _as_asked(self, plain: Checkpoint, kernels: Kernels, place: torch.device) -> Checkpoint:
        return Quantizing(plain, self._method, kernels, place) if self._method else plain

    def _typical(self, piece: Slice) -> AnyFormat | None:
        if self._ggml_type:
            format = Columns(ggml.TYPES[self._ggml_type][0], piece.inputs).format
            return None if piece.role == "delicate" else format
        # Published models keep what lies outside their numbered layers in 16 bits.
        in_layer = piece.role == "projection" and re.search(r"\.\d+\.", piece.name)
        return self._encodings[0].typical(piece) if self._encodings and in_layer else None


def _to_apply(asked: Quantization | None, stored: str | None, integers: bool) -> Method | None:
    if not asked or asked == stored or (stored and asked == "fp8" and not integers):
        return None
    if stored:
        raise StartError(
            f"--quantization is {asked}, and the checkpoint is already quantized ({stored}); leave "
            "the flag out"
        )
    if asked not in ("int8", "int4", "fp8"):
        raise StartError(
            f"--quantization is {asked}, and the checkpoint is not quantized; int8, int4 and fp8 "
            "can be made as it loads"
        )
    return asked
