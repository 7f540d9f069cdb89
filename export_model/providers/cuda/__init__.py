"""The CUDA provider: its session options, its table of kernels, and TF32."""
