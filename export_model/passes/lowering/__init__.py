"""Lowering composite ops, and fusing patterns, to ops that a runtime has."""
