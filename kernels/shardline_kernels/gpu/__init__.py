"""The ops as Triton kernels, and cuBLAS for matrix products.

No op waits for the device or reads a tensor on the host, and grids depend on shapes alone, so any
step can be captured in a CUDA graph. Whatever varies between steps is listed under
`do_not_specialize`, so a kernel compiles once for a model and never for a request.
"""

from shardline_kernels.gpu.activations import activate
from shardline_kernels.gpu.attention import attend
from shardline_kernels.gpu.cache import new_cache, rotate_and_cache
from shardline_kernels.gpu.matrices import embed, linear, pack
from shardline_kernels.gpu.norms import layer_norm, rms_norm
from shardline_kernels.gpu.sampling import sample

__all__ = [
    "activate",
    "attend",
    "embed",
    "layer_norm",
    "linear",
    "new_cache",
    "pack",
    "rms_norm",
    "rotate_and_cache",
    "sample",
]
