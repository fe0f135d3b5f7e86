"""FP8 checkpoints. Whatever their scales cover, the kernels get one for each row and block of it.

So projections that were scaled apart, such as q, k and v, are fused with no loss.
"""

import math
from dataclasses import dataclass

import torch

from shardline_kernels import Format
from shardline_shard.errors import StartError
from shardline_shard.weights.partitions import Slice, whole
from shardline_shard.weights.quantized.encoding import Encoding, Rows, Tensors

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8(Encoding):
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale

    def typical(self, piece: Slice) -> Format:
        """A partition that starts within a stored block takes smaller ones, which start with it."""
        inputs = piece.inputs
        block = math.gcd(self.block[1], inputs.start) if self.block else max(len(inputs), 1)
        return Format(FP8, block)

    def holds(self, tensors: Tensors, name: str) -> bool:
        return tensors.dtype(f"{name}.weight") == FP8

    def format(self, tensors: Tensors, piece: Slice) -> Format:
        return self.typical(piece)

    def rows(self, tensors: Tensors, piece: Slice) -> Rows:
        name, outputs, inputs = f"{piece.name}.weight", piece.outputs, piece.inputs
        values = tensors.read(name, outputs, inputs, dtypes=(FP8,))
        # Despite its name, weight_scale_inv multiplies too.
        name += "_scale_inv" if tensors.dtype(f"{name}_scale_inv") else "_scale"
        stored = tensors.read(name, *map(whole, tensors.shape(name)))
        high, wide = self.block or (1 if stored.numel() > 1 else outputs.total, inputs.total)
        grid = [-(-outputs.total // high), -(-inputs.total // wide)]
        if stored.numel() != math.prod(grid) or (stored.ndim > 1 and list(stored.shape) != grid):
            raise StartError(f"{name} has shape {list(stored.shape)}; the config calls for {grid}")
        rows = torch.arange(outputs.start, outputs.stop) // high
        columns = torch.arange(inputs.start, inputs.stop, self.typical(piece).block) // wide
        return Rows(values, stored.reshape(grid).float()[rows[:, None], columns])
