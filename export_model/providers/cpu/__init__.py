"""onnxruntime's CPU provider, on x86 and on ARM."""
