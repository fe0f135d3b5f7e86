"""The tuned CPU backend. A token's results do not depend on its batch, its pages or the threads."""

from shardline_kernels.cpu._native import (
    instruction_set,
    instruction_sets,
    pulse,
    set_threads,
    use_instruction_set,
)
from shardline_kernels.cpu.group import SharedMemoryGroup
from shardline_kernels.cpu.ops import (
    activate,
    attend,
    embed,
    layer_norm,
    linear,
    new_cache,
    pack,
    record,
    rms_norm,
    rotate_and_cache,
    sample,
)

__all__ = [
    "SharedMemoryGroup",
    "activate",
    "attend",
    "embed",
    "instruction_set",
    "instruction_sets",
    "layer_norm",
    "linear",
    "new_cache",
    "pack",
    "pulse",
    "record",
    "rms_norm",
    "rotate_and_cache",
    "sample",
    "set_threads",
    "use_instruction_set",
]
