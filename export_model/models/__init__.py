"""One small module for each family of models: load it, name its inputs and axes, make samples."""
