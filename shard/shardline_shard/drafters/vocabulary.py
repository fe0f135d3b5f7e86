"""A drafter's logits, laid out by its target's token ids.

Sampling noise, penalties and biases all go by those ids, and a draft is accepted far more often if
it was drawn under the same ones.
"""

import torch
from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Output
from shardline_shard.weights.partitions import whole


class Remapped(Output):
    def __init__(self, context: Context, own: Output, target_ids: Tensor, vocabulary: int) -> None:
        """`target_ids` has one for each of its first tokens. It never drafts any other."""
        self._output, self._target_ids = own, target_ids
        self.width, self.partition, self.is_split = own.width, whole(vocabulary), False
        self._all = context.workspace.logits(vocabulary)

    def all_logits(self, hidden: Tensor) -> Tensor:
        own = self._output.all_logits(hidden)[:, : len(self._target_ids)]
        return self._all[: len(hidden)].fill_(-torch.inf).index_copy_(1, self._target_ids, own)

    def last_logits(self, rows: int, of_all_ranks: bool) -> Tensor:
        return self._all[:rows]
