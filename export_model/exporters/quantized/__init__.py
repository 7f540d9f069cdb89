"""Modules that were trained for quantization, or converted to PyTorch's quantized kernels."""
