"""Dynamic quantization on onnxruntime's integer kernels."""
