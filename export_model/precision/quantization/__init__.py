"""Post-training quantization to int8 and int4, with a config chosen for each layer.

`search.py` runs the steps. The algorithms know no runtime: `backends/` has all that does.
"""
