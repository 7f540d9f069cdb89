"""diffusers and transformers pipelines whose models run in onnxruntime."""
