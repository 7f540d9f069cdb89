"""What a graph is built for. A target chooses each layer's algorithm, and lists its passes."""
