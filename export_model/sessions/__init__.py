"""onnxruntime's sessions: on a provider with no silent fallback, or on any CPU as a reference."""
