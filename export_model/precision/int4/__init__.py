"""4-bit weights. The search, and each form in 8 bits, are those of `int8`."""
