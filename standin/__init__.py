"""The GPU path over a stand-in for the CUDA driver. See docs/gpu-standin.md."""
