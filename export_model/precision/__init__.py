"""Lowering a graph's precision. Each scheme has a folder; what lies beside them is shared."""
