"""Translations of elementwise math, reductions and linear algebra."""
