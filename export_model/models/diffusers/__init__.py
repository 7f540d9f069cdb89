"""diffusers' models and pipelines."""
