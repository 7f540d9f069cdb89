"""8-bit weights and arithmetic: the fastest form of each layer that the floor allows."""
