"""Post-training quantization to int8 and int4, with a config chosen for each layer."""
