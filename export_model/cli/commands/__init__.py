"""One module for each command that works on an existing export or ONNX file."""
