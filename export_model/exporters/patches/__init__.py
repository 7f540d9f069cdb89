"""Model patches: traceable replacements for code that torch.export cannot follow."""
