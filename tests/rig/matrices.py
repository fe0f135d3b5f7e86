"""Whole weights, put into a backend's layout in one call."""

from shardline_kernels import Format


def pack(kernels, weights, scales=None, block=0):
    """`weights` is `[outputs, inputs]`, or a stack of those. FP8 ones come with their scales."""
    if weights.ndim == 2:
        weights, scales = weights[None], None if scales is None else scales[None]
    matrix = kernels.new_matrix(*weights.shape, Format(weights.dtype, block), weights.device)
    for index, rows in enumerate(weights):
        kernels.fill(matrix, index, 0, rows, None if scales is None else scales[index])
    return matrix
