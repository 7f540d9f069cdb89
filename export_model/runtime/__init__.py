"""onnxruntime: sessions, measurement and validation. Nothing here imports torch."""
