"""What a layer is built from: where it runs, its weights, and room for its activations."""

from dataclasses import dataclass, field

import torch

from shardline_kernels import Kernels
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.layers.workspace import Workspace
from shardline_shard.weights.loader import WeightLoader


@dataclass
class Rank:
    """Where a layer runs."""

    index: int
    size: int
    kernels: Kernels
    place: torch.device
    dtype: torch.dtype  # of activations
    collective: Collective = field(default_factory=Alone)  # replaced in each epoch


@dataclass(frozen=True)
class Context:
    rank: Rank
    weights: WeightLoader
    workspace: Workspace
    sequence_tokens: int  # the most that a sequence may have
