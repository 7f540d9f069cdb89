"""onnxruntime's CoreML provider, and the passes that keep a graph in one piece on it."""
