"""Files for other runtimes: another opset, and the whole ops that opset 23 made standard."""
