"""Mixed precision: fp16 wherever structure and measurement show it to be safe."""
