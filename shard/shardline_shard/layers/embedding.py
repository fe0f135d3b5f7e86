"""A table of vectors, split by entry. Read by id it embeds; multiplied, it gives logits."""

from functools import cached_property

from torch import Tensor

from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import split_padded, whole


class Embedding:
    def __init__(self, rank: Rank, name: str, entries: int, width: int) -> None:
        self._rank, self._name, self.width = rank, name, width
        self.share = split_padded(entries, rank.index, rank.size)
        self._table = rank.matrix(rank.checkpoint.read(f"{name}.weight", self.share, whole(width)))
        self._padded = len(split_padded(entries, 0, rank.size))

    def __call__(self, ids: Tensor) -> Tensor:
        out = self.partial(ids)
        self._rank.collective.all_reduce(out)
        return out

    def partial(self, ids: Tensor) -> Tensor:
        """This rank's term of the sum: zero for the ids that it does not hold."""
        out = self._rank.buffer(self._name, self.width)[: len(ids)]
        self._rank.kernels.embed(ids, self._table, self.share.start, out)
        return out

    def own_logits(self, hidden: Tensor) -> Tensor:
        out = self._own[: len(hidden), : len(self.share)]
        self._rank.kernels.linear(hidden, self._table, None, out)
        return out

    def all_logits(self, hidden: Tensor) -> Tensor:
        own = self.own_logits(hidden)
        if self._rank.size == 1:
            return own
        out = self._all[: len(hidden)]
        self._rank.collective.all_gather(self._own[: len(hidden)], out)
        return out[:, : self.share.total]

    @cached_property
    def _own(self) -> Tensor:
        return self._rank.logit_buffer(self._padded)

    @cached_property
    def _all(self) -> Tensor:
        return self._rank.logit_buffer(self._padded * self._rank.size)
