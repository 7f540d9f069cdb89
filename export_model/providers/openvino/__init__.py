"""OpenVINO's CPU device, through the `openvino` package and not through onnxruntime."""
