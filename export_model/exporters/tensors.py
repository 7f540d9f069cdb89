"""The former place of `inference.tensors`."""

from export_model.inference.tensors import as_real, as_tensors

__all__ = ["as_real", "as_tensors"]
