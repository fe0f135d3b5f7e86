"""The ops that models are made of: `interface` names them, and each backend has them all."""

from shardline_kernels.interface import (
    REJECTED,
    Activation,
    Batch,
    Biases,
    Chunks,
    Draws,
    Format,
    Groups,
    Inputs,
    Kernels,
    Matrix,
    Penalties,
)

__all__ = [
    "REJECTED",
    "Activation",
    "Batch",
    "Biases",
    "Chunks",
    "Draws",
    "Format",
    "Groups",
    "Inputs",
    "Kernels",
    "Matrix",
    "Penalties",
]
