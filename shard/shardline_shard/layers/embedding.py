"""A model's two ends, each a table of vectors that is split by entry."""

from copy import copy

from torch import Tensor

from shardline_kernels import IntegerFormat
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.layers.lora import EmbeddingLora, Lora
from shardline_shard.layers.retrained import RetrainedEmbedding, RetrainedLinear
from shardline_shard.weights.partitions import MatrixRole, Slice, split_padded, whole
from shardline_shard.weights.retrained import Tie


class Embedding:
    def __init__(
        self,
        context: Context,
        name: str,
        entries: int,
        width: int,
        scale: float = 1,
        offset: int = 0,
        role: MatrixRole = "delicate",
        tie: Tie | None = None,
    ) -> None:
        """Id 0 stands at entry `offset`."""
        rank = self._rank = context.rank
        self._scale = scale
        self.partition = split_padded(entries, rank.index, rank.size)
        piece = Slice(name, self.partition, whole(width), role=role)
        self.table, self.tie = context.weights.matrix(piece), tie
        format = self.table.format
        if format.gathered if isinstance(format, IntegerFormat) else format.block:
            raise StartError(
                f"{name}.weight is FP8 or in act-order, which is not supported for an embedding"
            )
        self._first_id = self.partition.start - offset
        self._retrained = RetrainedEmbedding(context, piece, tie)
        self._lora = EmbeddingLora(context, Slice(name, whole(width), self.partition, role=role))
        self._out = context.workspace.private(width)

    def __call__(self, ids: Tensor) -> Tensor:
        out = self.partial(ids)
        self._rank.collective.all_reduce(out)
        return out

    def unscaled(self) -> "Embedding":
        """The same table, as it is stored."""
        (bare := copy(self))._scale = 1
        return bare

    def partial(self, ids: Tensor) -> Tensor:
        """This rank's term of the sum: zero for the ids that it does not hold."""
        out = self._out[: len(ids)]
        self._rank.kernels.embed(ids, self.table, self._first_id, out, self._scale)
        self._retrained(ids, self._first_id, self._scale, out)
        self._lora(ids, self._first_id, self._scale, out)
        return out


class Output:
    """From hidden states to logits."""

    def __init__(
        self,
        context: Context,
        name: str,
        entries: int,
        width: int,
        tied: Embedding | None = None,
        softcap: float | None = None,
        bias: Tensor | None = None,
    ) -> None:
        rank = self._rank = context.rank
        self._softcap, self._bias, self.width = softcap, bias, width
        self.is_split = rank.size > 1  # whether a rank's own logits are only some of them
        self.partition = split_padded(entries, rank.index, rank.size)
        piece = Slice(name, self.partition, whole(width), role="vocabulary")
        self._table = tied.table if tied else context.weights.matrix(piece)
        self.bytes = len(self.partition) * self._table.format.row_bytes(width)
        self._retrained = RetrainedLinear(context, piece, tie=tied.tie if tied else None)
        if self._retrained.weights and bias is not None:
            raise StartError(f"an adapter replaces {name}, which is not supported if it has a bias")
        self._lora = Lora(context, [piece], "output")
        padded = len(split_padded(self.partition.total, 0, rank.size))
        self._own = context.workspace.logits(padded)
        self._all = context.workspace.logits(padded * rank.size if rank.size > 1 else 0)

    def own_logits(self, hidden: Tensor) -> Tensor:
        out = self.last_logits(len(hidden), of_all_ranks=False)
        self._rank.kernels.linear(hidden, self._table, self._bias, out)
        self._retrained(hidden, out)
        self._lora(hidden, out)
        if self._softcap:
            self._rank.kernels.soft_cap(out, self._softcap)
        return out

    def all_logits(self, hidden: Tensor) -> Tensor:
        own = self.own_logits(hidden)
        if self._rank.size == 1:
            return own
        self._rank.collective.all_gather(self._own[: len(hidden)], self._all[: len(hidden)])
        return self.last_logits(len(hidden), of_all_ranks=True)

    def last_logits(self, rows: int, of_all_ranks: bool) -> Tensor:
        """What the last call of one of those returned."""
        if of_all_ranks and self._rank.size > 1:
            return self._all[:rows, : self.partition.total]
        return self._own[:rows, : len(self.partition)]


def ends(
    context: Context,
    names: tuple[str, str],
    entries: int,
    width: int,
    tied: bool,
    scale: float = 1,
    softcap: float | None = None,
) -> tuple[Embedding, Output]:
    """`names` are those of the tokens' table and of the head."""
    partition = split_padded(entries, context.rank.index, context.rank.size)
    tied = tied and context.weights.tie(*(Slice(name, partition, whole(width)) for name in names))
    stage = context.stage
    first = context.only_if(stage.embeds or (tied and stage.is_last), names[0])
    tie = Tie(*names) if tied else None
    tokens = Embedding(first, names[0], entries, width, scale, role="vocabulary", tie=tie)
    last = context.only_if(stage.is_last, names[1])
    return tokens, Output(last, names[1], entries, width, tokens if tied else None, softcap)
