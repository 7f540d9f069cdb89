"""Mixed precision: a narrower float type wherever data flow and calibration show it to be safe."""
