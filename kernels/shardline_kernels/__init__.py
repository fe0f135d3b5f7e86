"""The ops that models are made of: `interface` names them, and each backend has them all."""

from shardline_kernels.interface import (
    Activation,
    Biases,
    Chunks,
    Draws,
    Groups,
    Inputs,
    Kernels,
    Matrix,
    Penalties,
    Placement,
)

__all__ = [
    "Activation",
    "Biases",
    "Chunks",
    "Draws",
    "Groups",
    "Inputs",
    "Kernels",
    "Matrix",
    "Penalties",
    "Placement",
]
