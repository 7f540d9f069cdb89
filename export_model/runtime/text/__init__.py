"""From text to results without transformers: embeddings, labels and generated text."""
