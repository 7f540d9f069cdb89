"""The CUDA target: the passes that emit that provider's fused ops."""
