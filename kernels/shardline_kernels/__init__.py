"""The ops that models are made of: `interface` names them, and each backend has them all."""

from shardline_kernels.interface import (
    Activation,
    Batch,
    Biases,
    Chunks,
    Draws,
    Groups,
    Inputs,
    Kernels,
    Matrix,
    Penalties,
)

__all__ = [
    "Activation",
    "Batch",
    "Biases",
    "Chunks",
    "Draws",
    "Groups",
    "Inputs",
    "Kernels",
    "Matrix",
    "Penalties",
]
