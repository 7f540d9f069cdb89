"""Capturing a PyTorch module as an ONNX graph, with torch.export."""
