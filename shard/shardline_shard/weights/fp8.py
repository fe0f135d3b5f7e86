"""FP8 checkpoints. Whatever their scales cover, the kernels get one for each row and block of it.

So projections that were scaled apart, such as q, k and v, are fused with no loss.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.weights.partitions import Partition, Slice

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8:
    # Activations are scaled token by token, if at all, and the cache is not scaled.
    ignorable: ClassVar = r".*\.(input|output|act|k|v|kv)_scale(_ub)?"

    block: tuple[int, int] | None = None  # outputs and inputs that share a scale

    def block_of(self, inputs: Partition) -> int:
        """A partition that starts within a stored block takes smaller ones, which start with it."""
        return math.gcd(self.block[1], inputs.start) if self.block else max(len(inputs), 1)

    def scales(self, name: str, stored: Tensor, piece: Slice) -> Tensor:
        outputs, inputs = piece.outputs, piece.inputs
        high, wide = self.block or (1 if stored.numel() > 1 else outputs.total, inputs.total)
        grid = [-(-outputs.total // high), -(-inputs.total // wide)]
        if stored.numel() != math.prod(grid) or (stored.ndim > 1 and list(stored.shape) != grid):
            raise StartError(f"{name} has shape {list(stored.shape)}; the config calls for {grid}")
        block = self.block_of(inputs)
        rows = torch.arange(outputs.start, outputs.stop) // high
        columns = torch.arange(inputs.start, inputs.stop, block) // wide
        return stored.reshape(grid).float()[rows[:, None], columns]


def quantization_of(config: dict[str, Any] | None) -> Fp8 | None:
    """Reads a `quantization_config`. Which tensors are FP8 is left to the files to say."""
    if not config:
        return None
    match config.get("quant_method"):
        case "fp8":
            _require(config, "activation_scheme", "dynamic", "static", None)
            _require(config, "fmt", "e4m3", None)
            return Fp8(_block(config.get("weight_block_size")))
        case "compressed-tensors":
            return _compressed_tensors(config)
        case other:
            raise StartError(
                f"quantization {other or config!r:.200} is not supported; "
                "fp8 and compressed-tensors FP8 are"
            )


def _compressed_tensors(config: dict[str, Any]) -> Fp8:
    _require(config, "format", "float-quantized", "naive-quantized")
    _require(config, "transform_config", None, {})
    _require(config.get("sparsity_config") or {}, "format", "dense", None)
    blocks = set()
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        _require(weights, "type", "float")
        _require(weights, "num_bits", 8)
        _require(weights, "symmetric", True, None)
        _require(weights, "strategy", "tensor", "channel", "block")
        blocks.add(_block(weights.get("block_structure")))
    if len(blocks) != 1:
        raise StartError("quantization_config.config_groups must have exactly one block_structure")
    return Fp8(*blocks)


def _block(given: Any) -> tuple[int, int] | None:
    match given:
        case None:
            return None
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise StartError(f"an FP8 block size of {given!r} is not supported; it must be two integers")


def _require(config: dict[str, Any], key: str, *supported: object) -> None:
    if config.get(key) not in supported:
        raise StartError(f"quantization with {key} {config.get(key)!r:.80} is not supported")
