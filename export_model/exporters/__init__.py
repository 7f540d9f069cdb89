"""From a PyTorch module to an ONNX graph: torch.export capture and our own translations."""
