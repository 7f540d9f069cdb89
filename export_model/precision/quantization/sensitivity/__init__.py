"""Sensitivity analysis: how much error each config of each layer causes at the outputs."""
