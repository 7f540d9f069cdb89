"""Finding the input shapes and values at which an export is correct."""
