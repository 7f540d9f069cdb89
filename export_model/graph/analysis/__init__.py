"""Reads a graph and changes nothing: sizes, arithmetic, and copies that report on their tensors."""
