"""Named arrays, their axes, and the checks on their sizes and values. It needs no ONNX."""
