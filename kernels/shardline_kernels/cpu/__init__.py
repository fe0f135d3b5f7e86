"""The tuned CPU backend. A token's results do not depend on its batch, its pages or the threads."""

from shardline_kernels.cpu._native import (
    instruction_set,
    instruction_sets,
    set_threads,
    ticks,
    use_instruction_set,
)
from shardline_kernels.cpu.matrices import (
    embed,
    fill,
    fill_integers,
    grouped_linear,
    linear,
    new_integer_matrix,
    new_matrix,
    quantize,
)
from shardline_kernels.cpu.ops import (
    activate,
    add,
    combine,
    commit,
    expand_chunks,
    group,
    layer_norm,
    new_cache,
    norm_heads,
    paged_attention,
    rms_norm,
    rotate_and_cache,
    sample,
    soft_cap,
    topk_softmax,
)
from shardline_kernels.cpu.recording import Recording
from shardline_kernels.cpu.shared_memory import SharedMemoryGroup
from shardline_kernels.logits import add_biases, apply_masks, penalize, score
from shardline_kernels.pages import copy_pages

__all__ = [
    "Recording",
    "SharedMemoryGroup",
    "activate",
    "add",
    "add_biases",
    "apply_masks",
    "combine",
    "commit",
    "copy_pages",
    "embed",
    "expand_chunks",
    "fill",
    "fill_integers",
    "group",
    "grouped_linear",
    "instruction_set",
    "instruction_sets",
    "layer_norm",
    "linear",
    "new_cache",
    "new_integer_matrix",
    "new_matrix",
    "norm_heads",
    "paged_attention",
    "penalize",
    "quantize",
    "rms_norm",
    "rotate_and_cache",
    "sample",
    "score",
    "set_threads",
    "soft_cap",
    "ticks",
    "topk_softmax",
    "use_instruction_set",
]
