"""Routers, which choose each token's experts. Every rank has the whole router."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from shardline_kernels import SigmoidRouting
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear
from shardline_shard.weights.partitions import whole


class Choice(NamedTuple):
    """Each token takes so many `active` experts, out of `total`."""

    total: int
    active: int


class Router(ABC):
    def __init__(
        self, context: Context, name: str, hidden: int, count: int, active: int, bias: bool = False
    ) -> None:
        if not 0 < active <= count:
            raise StartError(f"num_experts_per_tok is {active}, and there are {count} experts")
        self.choice, self._kernels = Choice(count, active), context.rank.kernels
        parts = [(name, whole(count))]
        self._logits = ColumnLinear(context, parts, hidden, bias, role="delicate", scores=True)
        self._choices, self._weights = context.workspace.choices(active)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's choices, and their weights."""
        choices, weights = self._choices[: len(x)], self._weights[: len(x)]
        self._choose(self._logits(x)[0], choices, weights)
        return choices, weights

    @abstractmethod
    def _choose(self, logits: Tensor, choices: Tensor, weights: Tensor) -> None: ...


class SoftmaxRouter(Router):
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        count: int,
        active: int,
        normalize: bool = True,
        bias: bool = False,
    ) -> None:
        super().__init__(context, name, hidden, count, active, bias)
        self._normalize = normalize

    def _choose(self, logits: Tensor, choices: Tensor, weights: Tensor) -> None:
        self._kernels.topk_softmax(logits, self._normalize, choices, weights)


class SigmoidRouter(Router):
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        count: int,
        active: int,
        rule: SigmoidRouting,
    ) -> None:
        super().__init__(context, name, hidden, count, active)
        size, spare = divmod(count, max(rule.groups, 1))
        if (
            spare
            or not 0 < rule.kept <= rule.groups
            or rule.kept * size < active
            or size < 2 <= count
        ):
            raise StartError(
                f"n_group is {rule.groups} and topk_group is {rule.kept}, which cannot give "
                f"{active} of {count} experts"
            )
        self._rule = rule

    def _choose(self, logits: Tensor, choices: Tensor, weights: Tensor) -> None:
        self._kernels.topk_sigmoid(logits, self._rule, choices, weights)
