"""The ops that models are made of: `interface` names them, and each backend has them all."""

from shardline_kernels.integers import IntegerFormat, IntegerMatrix, IntegerRows
from shardline_kernels.interface import (
    REJECTED,
    Activation,
    Batch,
    Biases,
    Chunks,
    DeltaGates,
    Draws,
    Format,
    Groups,
    Inputs,
    Kernels,
    Matrix,
    Penalties,
    SigmoidRouting,
    Weight,
)

__all__ = [
    "REJECTED",
    "Activation",
    "Batch",
    "Biases",
    "Chunks",
    "DeltaGates",
    "Draws",
    "Format",
    "Groups",
    "Inputs",
    "IntegerFormat",
    "IntegerMatrix",
    "IntegerRows",
    "Kernels",
    "Matrix",
    "Penalties",
    "SigmoidRouting",
    "Weight",
]
