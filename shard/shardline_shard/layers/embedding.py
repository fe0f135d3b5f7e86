"""A table of vectors, split by entry. Read by id it embeds; multiplied, it gives logits."""

from torch import Tensor

from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import split_padded, whole


class Embedding:
    def __init__(self, rank: Rank, name: str, entries: int, width: int) -> None:
        self._rank = rank
        self.share = split_padded(entries, rank.index, rank.size)
        self._table = rank.matrix(rank.checkpoint.read(f"{name}.weight", self.share, whole(width)))
        self._out = rank.buffer(name, width)
        self._padded = len(split_padded(entries, 0, rank.size))

    def __call__(self, ids: Tensor) -> Tensor:
        out = self._out[: len(ids)]
        self._rank.kernels.embed(ids, self._table, self.share.start, out)
        self._rank.collective.all_reduce(out)
        return out

    def own_logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's share."""
        out = self._rank.buffer("logits", self._padded)[: len(hidden), : len(self.share)]
        self._rank.kernels.linear(hidden, self._table, None, out)
        return out

    def all_logits(self, hidden: Tensor) -> Tensor:
        own, rank = self.own_logits(hidden), self._rank
        if rank.size == 1:
            return own
        out = rank.buffer("all logits", self._padded * rank.size)[: len(hidden)]
        rank.collective.all_gather(rank.buffer("logits", self._padded)[: len(hidden)], out)
        return out[:, : self.share.total]
