"""Translations of ops that create, index and reshape tensors."""
