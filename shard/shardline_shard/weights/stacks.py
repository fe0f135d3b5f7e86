"""Experts that are stored as one tensor for each layer, under the names that they have apart."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

View = Callable[[Tensor], Tensor]

_KINDS = {
    "": "weight",
    "_bias": "bias",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight",  # of MXFP4, like the next
    "_scales": "weight_scale",
}
_STACK = re.compile(rf"(.*experts)\.(gate_up|up|down)_proj({'|'.join(_KINDS)})")


@dataclass(frozen=True)
class Stacking:
    transposed: bool = False  # whether a matrix of floats is `[inputs, outputs]`
    interleaved: bool = False  # whether gate and up take turns, and do not stand end to end

    def views(self, name: str, shape: list[int]) -> Iterator[tuple[list[str], View]]:
        """For each projection that the tensor stacks: its experts' names, and the view of all."""
        if (match := _STACK.fullmatch(name)) and len(shape) > 1:
            experts, projections, kind = match.groups()
            parts = projections.split("_")
            for index, part in enumerate(parts):
                names = [f"{experts}.{n}.{part}_proj.{_KINDS[kind]}" for n in range(shape[0])]
                yield names, partial(self._part, kind, index, len(parts))

    def _part(self, kind: str, index: int, parts: int, stack: Tensor) -> Tensor:
        if kind == "_blocks":
            stack = stack.flatten(2)
        elif self.transposed and not kind:
            stack = stack.mT
        return stack[:, index::parts] if self.interleaved else stack.tensor_split(parts, 1)[index]
