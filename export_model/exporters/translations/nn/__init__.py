"""Translations of neural network layers and losses."""
