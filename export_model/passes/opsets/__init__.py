"""Converting a graph to another opset, and using the fused ops that opset 23 made standard."""
