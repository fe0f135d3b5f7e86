"""What a layer is built from: where it runs, its weights, and room for its activations."""

from dataclasses import dataclass, field, replace

import torch

from shardline_kernels import Kernels, reference
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.layers.stage import Stage
from shardline_shard.layers.workspace import Workspace
from shardline_shard.weights.checkpoint import RandomWeights
from shardline_shard.weights.loader import Source, WeightLoader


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
    stage: Stage = field(default_factory=Stage)

    def only_if(self, needed: bool, module: str) -> "Context":
        """For a module that may be another stage's. It is then built with no memory or weights."""
        if needed:
            return self
        self.weights.skip(module)
        meta, dtype = torch.device("meta"), self.rank.dtype
        source = Source(RandomWeights(dtype, lambda _: None, meta))
        return Context(
            replace(self.rank, kernels=reference, place=meta),
            WeightLoader(source, reference, meta, self.weights.precision),
            Workspace(1, 1, dtype, meta),
            self.sequence_tokens,
        )
