"""Analyses of a graph, and the nodes that are added to a copy of it to measure its tensors."""
