"""Files for other runtimes: another opset, and the fused ops that opset 23 made standard."""
