"""One folder for each runtime's way to compute quantized layers."""
