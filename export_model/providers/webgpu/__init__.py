"""The WebGPU provider: its plugin, its table of kernels, and how those round in fp16."""
