"""Reads a graph and changes nothing: shapes, arithmetic, value ranges, precision, provider fit."""
