"""4-bit weights, rounded so that their errors make up for each other."""
