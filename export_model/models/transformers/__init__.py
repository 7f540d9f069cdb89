"""transformers' models, with their tokenizers and processors."""
