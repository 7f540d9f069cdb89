"""How far an output is from its reference."""
