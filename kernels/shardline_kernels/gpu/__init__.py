"""The ops as Triton kernels, and cuBLAS for plain matmuls.

No op waits for the device or reads a tensor on the host, and grids depend on shapes alone, so any
step can be captured in a CUDA graph. Whatever varies between steps is listed under
`do_not_specialize`, so a kernel compiles once for a model and never for a request.
"""

from shardline_kernels.gpu.activations import activate, clamped_swiglu, soft_cap
from shardline_kernels.gpu.adjustments import add_biases, apply_masks, penalize
from shardline_kernels.gpu.attention import latent_attention, paged_attention
from shardline_kernels.gpu.cache import cache_latents, new_cache, rotate_and_cache
from shardline_kernels.gpu.delta_net import causal_conv, gated_delta_rule
from shardline_kernels.gpu.integers import fill_integers, new_integer_matrix
from shardline_kernels.gpu.logprobs import score
from shardline_kernels.gpu.matrices import embed, fill, grouped_linear, linear, new_matrix
from shardline_kernels.gpu.norms import add, layer_norm, norm_heads, rms_norm
from shardline_kernels.gpu.pages import copy_pages
from shardline_kernels.gpu.rope import rotate
from shardline_kernels.gpu.routing import combine, group, topk_sigmoid, topk_softmax
from shardline_kernels.gpu.rows import commit, expand_chunks
from shardline_kernels.gpu.sampling import sample
from shardline_kernels.integers import quantize

__all__ = [
    "activate",
    "add",
    "add_biases",
    "apply_masks",
    "cache_latents",
    "causal_conv",
    "clamped_swiglu",
    "combine",
    "commit",
    "copy_pages",
    "embed",
    "expand_chunks",
    "fill",
    "fill_integers",
    "gated_delta_rule",
    "group",
    "grouped_linear",
    "latent_attention",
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
    "rotate",
    "rotate_and_cache",
    "sample",
    "score",
    "soft_cap",
    "topk_sigmoid",
    "topk_softmax",
]
