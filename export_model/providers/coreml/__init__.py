"""onnxruntime's CoreML provider."""
