"""All that differs between a CPU and a GPU. Models and the runner are the same on both."""

import torch

from shardline_shard.devices.interface import Device
from shardline_shard.devices.interpreter import InterpreterDevice
from shardline_shard.errors import StartError
from shardline_shard.settings import ShardSettings


def open_device(settings: ShardSettings) -> Device:
    if settings.device != "cpu" and torch.cuda.is_available():
        from shardline_shard.devices.cuda import CudaDevice  # imports Triton

        return CudaDevice(settings)
    if settings.device == "cuda":
        cause = "sees no GPU" if torch.version.cuda else "is a build without CUDA"
        raise StartError(f"--device is cuda, but torch {cause}; `shardline doctor` says more")
    if settings.kernels == "triton":
        return InterpreterDevice(settings)
    from shardline_shard.devices.cpu import CpuDevice  # needs the C++ extension

    return CpuDevice(settings)
