"""onnxruntime's CUDA provider, and the passes that reach its fused kernels."""
