"""The `shardline` command, with shards that log whether each step replayed a graph.

A step has replayed if no attention layer ran in Python while it was launched.
"""

import os
import re
from typing import NamedTuple


class Step(NamedTuple):
    decodes: int
    prompt_tokens: int
    python_layers: int


def steps_in(log):
    found = re.findall(r"Step\(decodes=(\d+), prompt_tokens=(\d+), python_layers=(\d+)\)", log)
    return [Step(*map(int, numbers)) for numbers in found]


def watch():
    """Shards are forked from this process, so they inherit it."""
    from shardline_shard.layers.attention import Attention
    from shardline_shard.runner.runner import Runner

    attend, launch, layers = Attention.__call__, Runner.launch, []

    def counted(layer, *operands):
        layers.append(layer)
        return attend(layer, *operands)

    def logged(runner, step, *masks):
        layers.clear()
        launched = launch(runner, step, *masks)
        decodes = step.counts[:].count(1)
        os.write(1, f"{Step(decodes, sum(step.counts) - decodes, len(layers))}\n".encode())
        return launched

    Attention.__call__, Runner.launch = counted, logged


if __name__ == "__main__":
    from shardline.cli import main

    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.rig.interpreter import interpret_without_a_gpu

        interpret_without_a_gpu()
    watch()
    main()
