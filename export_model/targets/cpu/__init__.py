"""onnxruntime's CPU provider, and the passes that make a graph fast on it."""
