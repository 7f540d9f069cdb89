"""The commands that work on an existing export or ONNX file."""
