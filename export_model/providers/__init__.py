"""onnxruntime's execution providers: where a graph runs, and how each one's kernels round."""
