"""The CPU target: the passes that make a graph fast on onnxruntime's CPU provider."""
