"""onnxruntime's WebGPU provider: browsers, and GPUs of any maker."""
