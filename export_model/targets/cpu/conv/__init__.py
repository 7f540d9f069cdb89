"""Fast algorithms for 3x3 convolutions, and the choice among them."""
