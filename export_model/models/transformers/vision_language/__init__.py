"""Vision-language models, as a vision graph, an embedding graph and a decoder."""
