"""The part of a model that one stage of a pipeline holds."""

from typing import NamedTuple

from shardline_shard.errors import StartError


class Stage(NamedTuple):
    number: int = 0
    stages: int = 1
    layers: slice = slice(None)
    embeds: bool = True  # whether it needs the tokens' table

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.number == self.stages - 1


def divide(layers: int, stages: int, output_cost: float, last_start: int) -> list[slice]:
    """Gives stages equal work, where the output costs as much as so many layers. The last must
    start by `last_start`."""
    if last_start < stages - 1:
        raise StartError(
            f"--pipeline-parallel-size is {stages}, and the model's {layers} layers make at most "
            f"{last_start + 1} stages"
        )
    each = min((layers + output_cost) / stages, last_start / (stages - 1))
    starts = [int(each * number + 0.5) for number in range(stages)]
    return [*map(slice, starts, [*starts[1:], layers])]
