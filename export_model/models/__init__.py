"""Loading each family of models, naming its inputs and axes, and making its samples."""
