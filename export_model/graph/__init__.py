"""Small tools on onnx-ir that the analyses and passes share."""
