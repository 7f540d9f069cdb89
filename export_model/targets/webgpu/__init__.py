"""The WebGPU target, for browsers and for GPUs of any maker."""
