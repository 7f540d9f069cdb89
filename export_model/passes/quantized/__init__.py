"""Passes for a module that was quantized in PyTorch. They never change a scale."""
