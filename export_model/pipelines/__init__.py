"""diffusers pipelines whose components compute somewhere else: in onnxruntime, or one at a time."""
