"""Readers of quantized files. Each gives rows in one of the kernels' few formats, unchanged."""
